"""The stages of a Replay that call host functions, and that turn strings into handles and back.

A run keeps its tensors in a dictionary, by their numbers. Strings and containers are there in the
form that their maker gave them. If a reader needs the other form, that has a key of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from lockstep.dtypes import DType
from lockstep.host import ObjectTable
from lockstep.program import steps
from lockstep.runtime.execution import Execution

HostStage: TypeAlias = Callable[[dict[int, Any]], None]

# The key of the run's table of objects. Those of the other forms count down from it.
_OBJECTS = -2


class HostStages:
    """Makes a Replay's host stages in order, and knows which forms each tensor has by then.

    `constants` are what each run starts with. `arguments` are the tensors that host functions read.
    """

    def __init__(self, execution: Execution) -> None:
        self._execution, program = execution, execution.program
        inputs = {x.value: x.dtype for x in program.inputs if x is not None}
        self._types, self._contents = dict(inputs), set(inputs)
        self.arguments: set[int] = set()
        for step in program.body.steps:
            if isinstance(step, steps.HostCall):
                self._types |= {x.value: x.dtype for x in step.results}
                self._contents.update(x.value for x in step.results)
                self.arguments.update(step.arguments)
            elif isinstance(step, steps.Segment):
                self._types |= {x.value: x.dtype for x in step.outputs}
        read = self.arguments.union(program.body.outputs)
        self.constants = {
            number: execution.objects_of_model.decode(x.host, x.dtype)
            for number, x in execution.constants.items()
            if number in read and x.host is not None
        }
        self._converted: set[int] = set()

    def key_for_kernels(self, number: int) -> int:
        return _OBJECTS - 1 - number if self._is_held(number, as_content=True) else number

    def key_for_host(self, number: int) -> int:
        return _OBJECTS - 1 - number if self._is_held(number, as_content=False) else number

    def _is_held(self, number: int, *, as_content: bool) -> bool:
        is_handle = number in self._types and self._types[number].is_handle
        return is_handle and (number in self._contents) == as_content

    def before_kernels(self, numbers: Iterable[int]) -> Iterator[HostStage]:
        for number in numbers:
            yield from self._conversion(
                number, self.key_for_kernels(number), ObjectTable.handles_of
            )

    def before_returning(self, results: tuple[int, ...]) -> Iterator[HostStage]:
        """The caller owns each result, so it gets copies of constants."""
        yield from self._before_reading(results)
        constants = [number for number in results if number in self.constants]

        def copy_constants(tensors: dict[int, Any]) -> None:
            for number in constants:
                tensors[number] = tensors[number].copy()

        if constants:
            yield copy_constants

    def _before_reading(self, numbers: tuple[int, ...]) -> Iterator[HostStage]:
        """Nothing that kernels have written reaches the host with a fault unreported."""
        is_converted = [self.key_for_host(number) != number for number in numbers]
        if (faults := self._execution.faults) is not None and (self.arguments or any(is_converted)):
            yield lambda _: faults.check()
        for number in numbers:
            yield from self._conversion(number, self.key_for_host(number), ObjectTable.decode)

    def _conversion(
        self, number: int, key: int, convert: Callable[[ObjectTable, Any, DType], Any]
    ) -> Iterator[HostStage]:
        if key == number or number in self._converted:
            return
        is_first, dtype = not self._converted, self._types[number]
        fresh_objects = self._execution.objects_of_model.fresh
        self._converted.add(number)

        def stage(tensors: dict[int, Any]) -> None:
            if is_first:
                tensors[_OBJECTS] = fresh_objects()
            tensors[key] = convert(tensors[_OBJECTS], tensors[number], dtype)

        yield stage

    def call(self, step: steps.HostCall) -> Iterator[HostStage]:
        yield from self._before_reading(step.arguments)
        caller = self._execution.caller_for(step, copied=self._execution.program.body.outputs)
        keys = list(map(self.key_for_host, step.arguments))

        def stage(tensors: dict[int, Any]) -> None:
            caller.call(map(tensors.__getitem__, keys), tensors)

        yield stage
