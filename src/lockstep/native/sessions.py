"""The runs that the C library hands to an `InferenceSession`."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

from lockstep.api.binding import IOBinding
from lockstep.api.session import InferenceSession
from lockstep.api.values import OrtValue
from lockstep.native import interface as c
from lockstep.native.description import inputs_in_order
from lockstep.native.options import HostRunOptions
from lockstep.native.replays import LentRecording, is_replayable
from lockstep.native.values import is_viewable, new_value, read, shape_of, write
from lockstep.runtime.lending import lend, only_segment

_MOST_KEPT_BINDINGS = 8


def _serial_of(address: int) -> int:
    """0 for no value."""
    return address and int(c.Value.from_address(address).serial)


@dataclass(frozen=True, slots=True)
class _Bound:
    """A kept binding. The `pending` outputs are not written straight into a caller's buffer.

    `serials` are those of the values that are bound as inputs, or 0 where it took a copy.
    """

    binding: IOBinding
    pending: list[int]
    serials: list[int]


class HostedSession:
    """A session that the C library holds. Many threads may call `run` at once."""

    def __init__(self, host: c.Host, session: InferenceSession) -> None:
        self._host, self.session, signature = host, session, session._runner.signature
        self._variants, self._outputs = session._runner.variants, signature.outputs
        positions = {port.name: position for position, port in enumerate(signature.inputs)}
        self._input_names = [port.name for port in inputs_in_order(signature)]
        self._input_order = [positions[name] for name in self._input_names]
        self._is_replayable = is_replayable(self._variants.recent[0])
        # By their outputs, and which inputs they have. They own none of the caller's memory.
        self._bindings: dict[tuple[int, ...], _Bound] = {}
        self._last_shapes: list[Any] | None = None

    def run(self, request: c.Request) -> None:
        count = len(self._outputs)
        inputs, buffers = request.inputs[: len(self._input_names)], request.outputs[:count]
        places = request.places[:count]
        options = HostRunOptions(request.options) if request.options else None
        may_lend = self._is_replayable and request.is_plain
        repeats, varies = self._compare_shapes(inputs) if may_lend else (False, False)
        # Only a run without a binding leaves a Replay to lend, which is worth copying outputs once.
        is_to_be_recorded = repeats and not request.is_entangled
        if (any(buffers) or max(places) > c.HOST) and not is_to_be_recorded:
            self._run_bound(request, inputs, buffers, places, options)
        else:
            results = self.session.run(None, self._feed(inputs), options)
            self._deliver(request, {i: x for i, x in enumerate(results) if places[i] != c.NOWHERE})
        if may_lend:
            self._lend(request, for_any_size=varies or bool(request.is_entangled))

    def _compare_shapes(self, inputs: list[int]) -> tuple[bool, bool]:
        """Whether they are those of the last run, and whether they are not. A first is neither."""
        shapes = [x and shape_of(c.Value.from_address(x)) for x in inputs]
        last, self._last_shapes = self._last_shapes, shapes
        return last == shapes, last not in (None, shapes)

    def _feed(self, inputs: list[int]) -> dict[str, Any]:
        named = zip(self._input_names, inputs, strict=True)
        return {name: read(c.Value.from_address(address)) for name, address in named if address}

    def _run_bound(
        self,
        request: c.Request,
        inputs: list[int],
        buffers: list[int],
        places: list[int],
        options: HostRunOptions | None,
    ) -> None:
        """A binding that is used again replays, which on a GPU launches a graph."""
        key = (request.binding, *places, *map(_serial_of, buffers), *map(bool, inputs))
        bound = self._bindings.pop(key, None) or self._bind_outputs(buffers, places)
        self._bind_inputs(bound, inputs)
        self.session.run_with_iobinding(bound.binding, options)
        results = bound.binding._results
        self._deliver(request, {i: results[self._outputs[i].name] for i in bound.pending})
        # It would write to the outputs that it has allocated again, as only an I/O binding may.
        if request.binding or not bound.pending:
            self._bindings[key] = bound
            for oldest in list(self._bindings)[:-_MOST_KEPT_BINDINGS]:
                self._bindings.pop(oldest, None)

    def _bind_inputs(self, bound: _Bound, inputs: list[int]) -> None:
        for number, address in enumerate(inputs):
            if _serial_of(address) != bound.serials[number]:
                value = c.Value.from_address(address)
                bound.binding.bind_cpu_input(self._input_names[number], read(value))
                bound.serials[number] = value.serial if is_viewable(value) else 0

    def _bind_outputs(self, buffers: list[int], places: list[int]) -> _Bound:
        binding, pending = self.session.io_binding(), []
        for position, (address, place) in enumerate(zip(buffers, places, strict=True)):
            name = self._outputs[position].name
            if address and is_viewable(buffer := c.Value.from_address(address)):
                binding.bind_ortvalue_output(name, OrtValue(read(buffer)))
            elif place != c.NOWHERE:
                binding.bind_output(name, "cpu" if place == c.HOST else "cuda", max(place, 0))
                pending.append(position)
        return _Bound(binding=binding, pending=pending, serials=[0] * len(self._input_names))

    def _deliver(self, request: c.Request, results: dict[int, Any]) -> None:
        for position, result in results.items():
            port = self._outputs[position]
            if buffer := request.outputs[position]:
                write(self._host, c.Value.from_address(buffer), result, f"Output {port.name!r}")
            else:
                request.outputs[position] = new_value(self._host, result, port.type)

    def _lend(self, request: c.Request, *, for_any_size: bool) -> None:
        variant = self._variants.recent[0]
        # A plan for all sizes would keep runs from a faster variant for some.
        may_plan = only_segment(variant.program) is not None and variant is self._variants.leader
        if variant.replayable.natively and (
            loan := lend(variant, for_any_size=for_any_size and may_plan)
        ):
            lent = LentRecording(self._host, loan, self._input_order)
            request.recording = ctypes.addressof(lent.recording)
