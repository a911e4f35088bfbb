"""The host function that hands a segment's kernels to the driver."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Source
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, POINTER, Function, Operand, Value
from lockstep.compiler.codegen.runtime.support import count_of, record_at, slot_value
from lockstep.program import abi
from lockstep.program.abi import RESERVED_SHARED_BYTES, Call, Launcher, Matrix, MatrixShape, Node

# The driver's numbers, and the words of its `CUlaunchAttribute`.
_CLUSTER_SHAPE, _EARLY_START, _ATTRIBUTE_WORDS = 4, 6, 9
_NO_INTERLEAVE, _FETCH_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_UPPER_ONE = 1 << 32
# Shared memory is dealt out in multiples of this. With more blocks than these each, all evens out.
_GRAIN, _LARGEST_SPREAD_SHARE = 128, 4


@functools.cache
def cuda_launcher() -> Source:
    """Launches each kernel that has thread blocks, or describes it as a node of a CUDA graph."""
    module = llvm.Module()
    function = module.function(abi.CUDA_LAUNCH, I64, [POINTER])
    (launcher,) = function.arguments
    calls, last_group = function.load(POINTER, launcher, Launcher.CALLS), function.variable(-1)
    nodes, nodes_address = (function.load(x, launcher, Launcher.NODES) for x in (POINTER, I64))
    with function.loop(0, function.load(I64, launcher, Launcher.CALL_COUNT)) as number:
        call = record_at(function, calls, number, Call.WORDS)
        blocks = count_of(function, call)
        with function.when(blocks > 0):
            matrices = function.load(POINTER, call, Call.MATRICES)
            with function.loop(0, function.load(I64, call, Call.MATRIX_COUNT)) as which:
                _encode(function, launcher, record_at(function, matrices, which, Matrix.WORDS))
            early = _starts_early(function, call, last_group)
            geometry = _geometry(function, launcher, call, blocks, early)
            with function.when(nodes_address.equals(0)):
                _launch(function, launcher, call, geometry, early)
            with function.when(nodes_address.differs_from(0)):
                _describe(
                    function, record_at(function, nodes, number, Node.WORDS), call, geometry, early
                )
    return Source("host", abi.CUDA_LAUNCH, str(module))


def _starts_early(function: Function, call: Value, last_group: llvm.Variable) -> Value:
    """Whether a kernel may start before the one ahead of it ends.

    A follower relies on the wait of its group's first kernel, which may have had no blocks.
    """
    waits, follows, group = (
        function.load(I64, call, field) for field in (Call.WAITS, Call.FOLLOWS, Call.GROUP)
    )
    is_led = group.equals(last_group.get())
    is_safe = follows.equals(0) | is_led
    last_group.set(group)
    return waits.differs_from(0) & is_safe


def _geometry(
    function: Function, launcher: Value, call: Value, blocks: Value, early: Value
) -> list[Operand]:
    """Seven 32-bit numbers in four words: the grid's extents, the block's, the shared memory."""
    return [
        blocks + _UPPER_ONE,
        function.load(I64, call, Call.THREADS) * _UPPER_ONE + 1,
        _UPPER_ONE + 1,
        _shared_memory(function, launcher, call, blocks, early),
    ]


def _describe(
    function: Function, node: Value, call: Value, geometry: Sequence[Operand], early: Value
) -> None:
    function.store(function.load(I64, call, Call.FUNCTION), node, Node.FUNCTION)
    _fill(function, function.offset(node, I64, Node.GEOMETRY), *geometry)
    function.store(function.load(I64, call, Call.ARGUMENTS), node, Node.ARGUMENTS)
    function.store(function.convert("zext", early, I64), node, Node.STARTS_EARLY)


def _launch(
    function: Function, launcher: Value, call: Value, geometry: Sequence[Operand], early: Value
) -> None:
    attributes, count = function.stack(I64, 2 * _ATTRIBUTE_WORDS), function.variable(0)

    def add_attribute(*words: Operand) -> None:
        _fill(function, record_at(function, attributes, count.get(), _ATTRIBUTE_WORDS), *words)
        count.set(count.get() + 1)

    with function.when(early):
        add_attribute(_EARLY_START, 1)
    cluster = function.load(I64, call, Call.CLUSTER)
    with function.when(cluster > 1):
        add_attribute(_CLUSTER_SHAPE, cluster + _UPPER_ONE, 1)
    stream = function.load(I64, launcher, Launcher.STREAM)
    configuration = _record(function, *geometry, stream, attributes, count.get())
    kernel, arguments = (function.load(POINTER, call, x) for x in (Call.FUNCTION, Call.ARGUMENTS))
    launch = function.load(POINTER, launcher, Launcher.DRIVER_LAUNCH)
    _call_driver(function, launch, configuration, kernel, arguments, Value(POINTER, "null"))


def _shared_memory(
    function: Function, launcher: Value, call: Value, blocks: Value, early: Value
) -> Value:
    """The shared memory to ask for, padded so that a tensor-core kernel's blocks spread evenly.

    Blocks that start early would otherwise crowd onto those that are free first, and take up to
    twice as long.
    """
    needed = function.load(I64, call, Call.SHARED_MEMORY)
    share = function.ceil_divide(blocks, function.load(I64, launcher, Launcher.MULTIPROCESSORS))
    whole = function.load(I64, launcher, Launcher.SHARED_MEMORY) + RESERVED_SHARED_BYTES
    too_much = whole // (share + 1) - (RESERVED_SHARED_BYTES - _GRAIN)
    is_crowding = early & (share <= _LARGEST_SPREAD_SHARE)
    spreads = is_crowding & (needed > 0)
    return function.select(spreads, function.maximum(needed, too_much), needed)


def _encode(function: Function, launcher: Value, matrix: Value) -> None:
    def number(field: int) -> Value:
        return function.convert("trunc", function.load(I64, matrix, field), I32)

    shape = function.load(POINTER, matrix, Matrix.SHAPE)
    _call_driver(
        function,
        function.load(POINTER, launcher, Launcher.DRIVER_ENCODE),
        function.load(POINTER, matrix, Matrix.MAP),
        number(Matrix.TYPE),
        llvm.constant(I32, 2),
        slot_value(function, matrix, Matrix.ADDRESS),
        function.offset(shape, I64, MatrixShape.COLUMNS),
        function.offset(shape, I64, MatrixShape.ROW_BYTES),
        function.offset(matrix, I64, Matrix.BOX),
        _record(function, _UPPER_ONE + 1),  # Every element is taken, along both axes.
        llvm.constant(I32, _NO_INTERLEAVE),
        number(Matrix.SWIZZLE),
        llvm.constant(I32, _FETCH_128_BYTES),
        llvm.constant(I32, _FILL_WITH_ZEROS),
    )


def _record(function: Function, *words: Operand) -> Value:
    record = function.stack(I64, len(words))
    _fill(function, record, *words)
    return record


def _fill(function: Function, record: Value, *words: Operand) -> None:
    for position, word in enumerate(words):
        function.store(word, record, position)


def _call_driver(function: Function, callee: Value, *arguments: Value) -> None:
    status = function.call(I32, callee, *arguments)
    with function.when(status.differs_from(0)):
        function.finish(function.convert("zext", status, I64))
