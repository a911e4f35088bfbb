"""The runs that the C library hands to an `InferenceSession`."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

from lockstep.api.binding import IOBinding
from lockstep.api.options import RunOptions
from lockstep.api.session import InferenceSession
from lockstep.api.values import OrtValue
from lockstep.native import interface as c
from lockstep.native.description import inputs_in_order
from lockstep.native.options import HostRunOptions
from lockstep.native.replays import is_replayable, lend_replay
from lockstep.native.values import is_viewable, new_value, read, write

_MOST_KEPT_BINDINGS = 8
# A value's first field.
_serial_at = ctypes.c_int64.from_address


@dataclass(frozen=True, slots=True)
class _Run:
    """`buffers` are the caller's for outputs. `places` has those that are wanted, by position."""

    feed: dict[str, Any]
    buffers: dict[int, Any]
    places: dict[int, int]
    options: RunOptions | None


class HostedSession:
    """Many threads may call `run` at once."""

    def __init__(self, host: c.Host, session: InferenceSession) -> None:
        self._host, self.session, signature = host, session, session._runner.signature
        self._variants, self._outputs = session._runner.variants, signature.outputs
        positions = {port.name: position for position, port in enumerate(signature.inputs)}
        self._input_names = [port.name for port in inputs_in_order(signature)]
        self._input_order = [positions[name] for name in self._input_names]
        self._is_replayable = is_replayable(self._variants.recent[0])
        # Those of the last run, by their values' serial numbers. A view owns no memory.
        self._views: dict[int, Any] = {}
        self._bindings: dict[tuple[int, ...], IOBinding] = {}
        self._last_shapes: object = None

    def run(self, request: c.Request) -> None:
        inputs = request.inputs[: len(self._input_names)]
        outputs, places = (
            request.outputs[: len(self._outputs)],
            request.places[: len(self._outputs)],
        )
        views: dict[int, Any] = {}
        named = zip(self._input_names, inputs, strict=True)
        feed = {name: self._read(address, views) for name, address in named if address}
        run = _Run(
            feed=feed,
            buffers={i: self._read(address, views) for i, address in enumerate(outputs) if address},
            places={i: place for i, place in enumerate(places) if place != c.NOWHERE},
            options=HostRunOptions(c.RunOptions.from_address(request.options))
            if request.options
            else None,
        )
        self._views, may_replay = views, self._is_replayable and request.suits_replay
        serials = tuple([_serial_at(x).value if x else 0 for x in (*inputs, *outputs)])
        # A copy of a value cannot stand for it in a binding.
        copied = {x for x in serials if x and x not in views}
        has_destinations = run.buffers or max(places) > c.HOST
        if has_destinations and not (may_replay and self._repeats(feed)):
            is_lasting = not copied and (request.binding or len(run.buffers) == len(run.places))
            key = (request.binding, *serials) if is_lasting else None
            direct = {i for i in run.buffers if serials[len(inputs) + i] not in copied}
            results = self._run_bound(run, direct, key)
        else:
            all_results = self.session.run(None, feed, run.options)
            results = {position: all_results[position] for position in run.places}
        self._deliver(request, results)
        if may_replay and self._variants.recent[0].can_replay:
            request.recording = lend_replay(self._host, self._variants.recent[0], self._input_order)

    def _read(self, address: int, views: dict[int, Any]) -> Any:
        serial = _serial_at(address).value
        if (view := self._views.get(serial)) is None:
            view = read(value := c.Value.from_address(address))
            if not is_viewable(value):
                return view
        views[serial] = view
        return view

    def _repeats(self, feed: dict[str, Any]) -> bool:
        """Only a run without a binding is recorded for C. That is worth copying its outputs."""
        last, self._last_shapes = self._last_shapes, [tensor.shape for tensor in feed.values()]
        return last == self._last_shapes

    def _run_bound(
        self, run: _Run, direct: set[int], key: tuple[int, ...] | None
    ) -> dict[int, Any]:
        """The results that are not in their buffers yet. A binding with a `key` is used again."""
        binding = (key and self._bindings.pop(key, None)) or self._bind(run, direct)
        self.session.run_with_iobinding(binding, run.options)
        results = {
            i: binding._results[self._outputs[i].name] for i in run.places if i not in direct
        }
        if key is not None:
            self._bindings[key] = binding
            for oldest in list(self._bindings)[:-_MOST_KEPT_BINDINGS]:
                self._bindings.pop(oldest, None)
        return results

    def _bind(self, run: _Run, direct: set[int]) -> IOBinding:
        binding = self.session.io_binding()
        for name, value in run.feed.items():
            binding.bind_cpu_input(name, value)
        for position, place in run.places.items():
            name = self._outputs[position].name
            if position in direct:
                binding.bind_ortvalue_output(name, OrtValue(run.buffers[position]))
            else:
                binding.bind_output(name, "cpu" if place == c.HOST else "cuda", max(place, 0))
        return binding

    def _deliver(self, request: c.Request, results: dict[int, Any]) -> None:
        outputs = request.outputs
        for position, result in results.items():
            port = self._outputs[position]
            if buffer := outputs[position]:
                write(self._host, c.Value.from_address(buffer), result, f"Output {port.name!r}")
            else:
                outputs[position] = new_value(self._host, result, port.type)
