"""`IOBinding`: where a session's inputs are, and where its outputs go."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from lockstep.api.devices import OrtDevice, gpu_number
from lockstep.api.options import SessionOptions
from lockstep.api.values import OrtValue, writable
from lockstep.errors import InvalidArgument
from lockstep.models.feeds import accept, arrange_feed, host_feed
from lockstep.models.interchange import at_pointer
from lockstep.models.runner import Runner
from lockstep.program.memory import address_of
from lockstep.program.signature import Port
from lockstep.runtime.bound import BoundRun, Destination, NewMemory
from lockstep.runtime.control import Control
from lockstep.runtime.cuda.card import open_card
from lockstep.runtime.tensors import GpuTensor, Tensor, dtype_of


class _Session(Protocol):
    """What a binding needs of an `InferenceSession`."""

    _runner: Runner
    _settings: SessionOptions


class IOBinding:
    """The memory that each run reads and writes. One thread at a time may use a binding."""

    def __init__(self, session: _Session) -> None:
        signature = session._runner.signature
        self._input_ports = {port.name: port for port in signature.inputs}
        self._output_ports = {port.name: port for port in signature.outputs}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Destination] = {}
        self._results: dict[str, Any] = {}
        self._positions = {name: position for position, name in enumerate(self._input_ports)}
        # The inputs that have been bound to something else since the last run.
        self._changed: set[str] = set()
        self._last: tuple[Runner, BoundRun] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Binds an input to whatever `run` takes as a feed."""
        port = _port("input", name, self._input_ports)
        accepted = accept(name, port.type, arr_on_cpu)
        given = arr_on_cpu.content if isinstance(arr_on_cpu, OrtValue) else arr_on_cpu
        # An array that had to be copied is copied again for each run, as it may have changed.
        bound = np.asarray(given).view() if isinstance(given, np.ndarray) else accepted
        before, self._inputs[name] = self._inputs.get(name), bound
        if not _is_same_memory(before, bound):
            self._changed.add(name)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str | OrtDevice,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds an input to memory that the caller keeps alive.

        `element_type` is a NumPy type or ONNX's number.
        """
        gpu = gpu_number(device_type, device_id)
        self.bind_cpu_input(
            name, at_pointer(f"Input {name!r}", gpu, element_type, shape, buffer_ptr)
        )

    def bind_output(
        self,
        name: str,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to a buffer, or to a device, where runs allocate it and reuse it."""
        gpu = gpu_number(device_type, device_id)
        if buffer_ptr is None:
            _port("output", name, self._output_ports)
            self._bind_destination(name, NewMemory(gpu))
        elif element_type is None or shape is None:
            raise InvalidArgument(
                f"Output {name!r} has a pointer: give element_type and shape too."
            )
        else:
            subject = f"Output {name!r}"
            self._bind_buffer(name, at_pointer(subject, gpu, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_buffer(name, ortvalue.tensor)

    def _bind_buffer(self, name: str, tensor: Tensor) -> None:
        declared = _port("output", name, self._output_ports).type
        if declared.kind != "tensor" or declared.dtype not in (None, dtype_of(tensor)):
            raise InvalidArgument(
                f"Output {name!r} is a {declared}, but its buffer has the type {dtype_of(tensor)}."
            )
        self._bind_destination(name, writable(tensor, f"The buffer of output {name!r}"))

    def _bind_destination(self, name: str, destination: Destination) -> None:
        if _is_same_memory(self._outputs.get(name), destination):
            self._outputs[name] = destination
            self._results |= {name: destination} if name in self._results else {}
            return
        self._outputs[name], self._last = destination, None
        self._results.pop(name, None)

    def clear_binding_inputs(self) -> None:
        self._inputs, self._last = {}, None

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results, self._last = {}, {}, None

    def synchronize_inputs(self) -> None:
        """Waits for all streams of the GPUs that hold bound memory."""
        bound = (*self._inputs.values(), *self._outputs.values())
        for gpu in {x.gpu for x in bound if isinstance(x, GpuTensor) and x.nbytes}:
            open_card(gpu).synchronize()

    def synchronize_outputs(self) -> None:
        """Does nothing, as outputs are complete when a run returns."""

    def get_outputs(self) -> list[OrtValue]:
        """The last run's outputs, in the order in which they were bound."""
        values = []
        for name, destination in self._outputs.items():
            content = self._results.get(name, destination)
            if isinstance(content, NewMemory):
                raise InvalidArgument(f"Output {name!r} has no value. Call run_with_iobinding.")
            values.append(OrtValue(content, self._output_ports[name].type))
        return values

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            x.numpy() if x.device_name() == "cuda" else copy.deepcopy(x.content)
            for x in self.get_outputs()
        ]

    def _run(self, session: _Session, control: Control | None) -> None:
        if self._changed and session._settings.verify:
            self._last = None
        runner, last = session._runner, self._last if self._results else None
        if last is not None and last[0] is runner and self._replay(last[1], control):
            return
        feeds, names = arrange_feed(runner.signature, self._inputs), runner.output_names
        if not self._outputs or not self._outputs.keys() <= set(names):
            raise InvalidArgument(
                f"The bound outputs are {list(self._outputs)}. Bind at least one, out of {names}."
            )
        if self._last is None or self._last[0] is not runner:
            if session._settings.verify:
                # The check needs the inputs and outputs on the host, and before any is overwritten.
                runner.run(host_feed(self._inputs), control or Control())
            # A model may list an output twice. Its one binding serves the first.
            unused = dict(self._outputs)
            destinations = [unused.pop(name, None) for name in names]
            self._last = runner, BoundRun(names, destinations)
        given = [self._inputs.get(port.name) for port in runner.signature.inputs]
        is_stable = all(x is y for x, y in zip(feeds, given, strict=True))
        run = functools.partial(
            self._last[1].run, feeds=feeds, control=control, is_stable=is_stable
        )
        self._results, self._changed = {}, set()
        results = zip(names[::-1], runner.variants.attempt(run)[::-1], strict=True)
        self._results = {name: result for name, result in results if name in self._outputs}

    def _replay(self, run: BoundRun, control: Control | None) -> bool:
        changed = {}
        for name in self._changed:
            given = changed[self._positions[name]] = self._inputs[name]
            if accept(name, self._input_ports[name].type, given) is not given:
                return False
        # Whatever ends it early, the recording is not used again.
        results, self._results = self._results, {}
        if not run.replay(control, changed):
            return False
        self._results = results
        self._changed.clear()
        return True


def _is_same_memory(first: object, second: object) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        layouts = [(address_of(x), x.shape, x.strides, x.dtype) for x in (first, second)]
        return layouts[0] == layouts[1]
    return isinstance(first, GpuTensor) and first is second


def _port(side: str, name: str, ports: dict[str, Port]) -> Port:
    if name not in ports:
        raise InvalidArgument(f"The model has no {side} {name!r}. It has {list(ports)}.")
    return ports[name]
