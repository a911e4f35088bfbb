"""How many elements of an axis a kernel takes at a time, and the loop that does so."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lockstep.compiler.codegen.cpu.accesses import staging, target_of
from lockstep.compiler.codegen.cpu.masks import has_slow_masks
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer, is_contiguous
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.byte_tables import code_looked_up
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import cost_of, postorder
from lockstep.compiler.schedule.kernels import LoopKernel

FEWEST_LANES = 4
# A masked tail of several registers costs little after so many whole steps.
_STEPS_BEFORE_A_WIDE_TAIL = 4
# A stream of fewer vectors than this is too short for a prefetcher to notice.
_SHORTEST_STREAM = 4
# An expression of more nodes than this is evaluated for so many registers at once.
_LONG_CHAIN, _CHAINS = 30, 4
# A longer one, such as several roundings in a row, is for a quarter of all registers.
_LONGEST_FOR_FEW_CHAINS = 48
# Beside so few instructions, those on a loop's index count.
_CHEAP = 4


def lanes_for(axis: Index, native: int, roots: Sequence[Expr], registers: int = 1) -> int:
    """The lanes for evaluating `roots` along an axis, where a register has `native` lanes.

    A vector of up to so many `registers` is as many independent chains of instructions, which
    hide each other's latency. One of half a register may turn a gather into a plain load.
    """
    extent = sizes.high(axis.extent)
    if extent < FEWEST_LANES:
        return 1
    fitting = min(native, 1 << (extent - 1).bit_length())
    wide = [count * native for count in (4, 2) if count <= registers]
    for lanes in (*[x for x in wide if _fills(axis, x, native)], fitting, fitting // 2):
        if lanes >= FEWEST_LANES and is_plain(roots, axis, lanes):
            return lanes
    return fitting


def _fills(axis: Index, lanes: int, native: int) -> bool:
    if sizes.modulo(axis.extent, lanes) == 0:
        return True
    if isinstance(axis.extent, int):
        return axis.extent >= _STEPS_BEFORE_A_WIDE_TAIL * lanes
    return lanes == 2 * native


def is_plain(roots: Sequence[Expr], axis: Index, lanes: int) -> bool:
    """Whether no lane needs an address or an index of its own."""
    return all(
        is_contiguous(node.at[0], axis, lanes) if isinstance(node, ex.Load) else False
        for node in postorder(roots)
        if any(axis in sizes.indices_of(size) for size in node.sizes)
        and code_looked_up(node) is None
    )


def tail_mask(scope: Renderer, first: Value, stop: Value, lanes: int) -> Value:
    function = scope.function
    left = function.convert("trunc", function.minimum(stop - first, lanes), llvm.I32)
    return llvm.vector_of(llvm.I32, range(lanes)) < function.splat(left, lanes)


def for_each_vector(
    scope: Renderer,
    index: Index,
    lanes: int,
    body: Callable[[Renderer, Value], None],
    span: tuple[Value, Value] | None = None,
    *,
    streams: bool = False,
) -> None:
    """Emits `body(scope, first index)` over the axis, or a span that starts at a whole vector.

    With mask registers, one loop serves the tail too, which halves the code. But masked accesses do
    not train every processor's prefetcher, so a body that `streams` through memory gets both loops.
    """
    function, longest = scope.function, sizes.high(index.extent)
    is_stream = streams and longest >= _SHORTEST_STREAM * lanes
    start, stop = span or (scope.size(0), scope.size(index.extent))

    def emit(begin: Value, end: Value, *, masked: bool) -> None:
        with function.loop(begin, end, lanes) as first:
            mask = tail_mask(scope, first, stop, lanes) if masked else None
            body(scope.across(Lanes(index, first, lanes, mask)), first)

    if sizes.modulo(index.extent, lanes) == 0:
        emit(start, stop, masked=False)
    elif longest < lanes or (target_of(scope).has_mask_registers and not is_stream):
        emit(start, stop, masked=True)
    else:
        whole = stop & -lanes
        emit(start, whole, masked=False)
        emit(whole, stop, masked=True)


def for_each_overlapping_vector(
    scope: Renderer,
    kernel: LoopKernel,
    lanes: int,
    body: Callable[[Renderer, Value], None],
    span: tuple[Value, Value] | None,
) -> None:
    """Likewise over a kernel's last row. Where masks are slow, the last vector moves back instead.

    Some results are then stored twice, perhaps by two threads, with the same bits.
    """
    function, axis, extent = scope.function, kernel.rows[-1], kernel.rows[-1].extent
    if isinstance(extent, int) and FEWEST_LANES <= extent < lanes:
        whole = 1 << extent.bit_length() - 1
    else:
        whole = lanes
    is_ragged = sizes.modulo(extent, lanes) != 0 and sizes.high(extent) >= whole
    if not (is_ragged and has_slow_masks(target_of(scope)) and _starts_anywhere(kernel)):
        for_each_vector(scope, axis, lanes, body, span, streams=True)
        return
    start, stop = span or (scope.size(0), scope.size(extent))
    if sizes.high(extent) > _SHORTEST_STREAM * whole and cost_of(kernel.value) <= _CHEAP:
        # Only the last vector pays for the test.
        with function.loop(start, end := stop & -whole, whole) as first:
            body(scope.across(Lanes(axis, first, whole)), first)
        start = end
    with function.when(stop >= whole), function.loop(start, stop, whole) as position:
        first = function.minimum(position, stop - whole)
        body(scope.across(Lanes(axis, first, whole)), first)
    if sizes.low(extent) < whole:
        with function.when(stop < whole), function.loop(start, stop, whole) as first:
            mask = tail_mask(scope, first, stop, whole)
            body(staging(scope).across(Lanes(axis, first, whole, mask)), first)


def _starts_anywhere(kernel: LoopKernel) -> bool:
    """Whether no index relies on a vector's start, as a quotient would, and no result is read."""
    axis, nodes = kernel.rows[-1], postorder(kernel.expressions())
    offsets = [x.at[0] for x in nodes if isinstance(x, ex.Load)]
    are_affine = all(sizes.stride_along(offset, axis) is not None for offset in offsets)
    return are_affine and all(x.tensor is not kernel.output for x in kernel.reads())


def for_each_whole_vector(
    scope: Renderer, index: Index, lanes: int, body: Callable[[Renderer, Value], None]
) -> None:
    """Likewise over a fixed axis, with ever shorter vectors in the place of a masked one."""
    done, extent = 0, sizes.high(index.extent)
    while done < extent:
        if (stop := extent // lanes * lanes) > done:
            with scope.function.loop(done, stop, lanes) as first:
                body(scope.across(Lanes(index, first, lanes)), first)
        done, lanes = stop, lanes // 2


def store_in_turns(
    scope: Renderer,
    place: ex.Load,
    value: Expr,
    count: Value,
    scope_at: Callable[[Value], Renderer],
    registers: int | None,
) -> None:
    """Stores `value` in each of `count` scopes, in which it takes so many `registers`.

    The processor looks too few instructions ahead to overlap long chains, such as a sigmoid's.
    So several scopes take turns, and past the end the last one is repeated. Code that is not worth
    that much has no `registers`.
    """
    function, target, chain = scope.function, target_of(scope), postorder([value])
    chains = _CHAINS if len(chain) <= _LONGEST_FOR_FEW_CHAINS else target.vector_registers // 4
    together = -(-chains // registers) if registers and len(chain) > _LONG_CHAIN else 1
    with function.loop(0, count, together) as first:
        others = [first + step for step in range(1, together)]
        numbers = [first, *[function.minimum(x, count - 1) for x in others]]
        scopes = list(map(scope_at, numbers))
        for node in chain if others else ():
            for turn in scopes:
                turn.value(node)
        for turn in scopes:
            turn.store(place, turn.value(value))
