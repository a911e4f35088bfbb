"""The native code that every Program carries: reading records, and repeating a segment."""

from __future__ import annotations

import functools

from lockstep.compiler.codegen.built import Source
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I8, I64, POINTER, Function, Operand, Value
from lockstep.program import abi
from lockstep.program.abi import Call, Carried, Repeater, Stack


def record_at(function: Function, records: Value, number: Operand, words: int) -> Value:
    return function.offset(records, I64, number * words)


def slot_value(function: Function, record: Value, field: int) -> Value:
    """The value in the slot that a field points to."""
    return function.load(I64, function.load(POINTER, record, field))


def count_of(function: Function, call: Value) -> Value:
    """The tasks or thread blocks of a `Call`. A copy onto itself has none."""
    count = function.variable(slot_value(function, call, Call.COUNT))
    with function.when(function.load(I64, call, Call.SOURCE).differs_from(0)):
        source, target = (slot_value(function, call, x) for x in (Call.SOURCE, Call.TARGET))
        count.set(function.select(source.equals(target), 0, count.get()))
    return count.get()


@functools.cache
def repeater() -> Source:
    module = llvm.Module()
    function = module.function(abi.REPEAT, I64, [POINTER])
    (loop,) = function.arguments

    def word(field: int) -> Value:
        return function.load(I64, loop, field)

    def pointer(field: int) -> Value:
        return function.load(POINTER, loop, field)

    with function.loop(word(Repeater.ITERATION), word(Repeater.STOP)) as iteration:
        function.store(iteration, pointer(Repeater.ITERATION_SLOT))
        failed_check = function.call(I64, pointer(Repeater.PLAN), pointer(Repeater.TABLE))
        with function.when(failed_check.differs_from(0)):
            function.finish(failed_check)
        status = function.call(I64, pointer(Repeater.LAUNCH), pointer(Repeater.LAUNCHER))
        with function.when(status.differs_from(0)):
            function.finish(0 - status)
        with function.loop(0, word(Repeater.CARRIED_COUNT)) as number:
            _rotate(function, record_at(function, pointer(Repeater.CARRIED), number, Carried.WORDS))
        with function.loop(0, word(Repeater.STACK_COUNT)) as number:
            stack = record_at(function, pointer(Repeater.STACKS), number, Stack.WORDS)
            address = slot_value(function, stack, Stack.OUTPUT_SLOT)
            advanced = address + function.load(I64, stack, Stack.STRIDE)
            function.store(advanced, function.load(POINTER, stack, Stack.OUTPUT_SLOT))
        function.store(iteration + 1, loop, Repeater.ITERATION)
        with function.when(word(Repeater.CONDITION).differs_from(0)):
            ended = function.load(I8, pointer(Repeater.CONDITION)).equals(0)
            with function.when(ended):
                function.finish(0)
    return Source("host", abi.REPEAT, str(module))


def _rotate(function: Function, carried: Value) -> None:
    """Makes a carried output the next input. Two buffers alternate, sparing the initial value."""
    written = slot_value(function, carried, Carried.OUTPUT_SLOT)
    spare = function.load(I64, carried, Carried.SPARE)
    function.store(written, function.load(POINTER, carried, Carried.INPUT_SLOT))
    function.store(spare, function.load(POINTER, carried, Carried.OUTPUT_SLOT))
    function.store(written, carried, Carried.SPARE)
