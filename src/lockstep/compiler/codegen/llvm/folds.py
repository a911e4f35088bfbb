"""The running value of a fold, shared by both devices."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

from lockstep.compiler.codegen.legalize import combine
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import loads_in, substitute, transform
from lockstep.compiler.schedule.kernels import volume
from lockstep.dtypes import DType

# A float32 sum that may be longer than this is kept in float64, or its error would grow with it.
_LONGEST_FLOAT32_SUM = 4096
_MOST_UNROLLED_TAPS = 9


class Running:
    """Combines at most `length` values of type `dtype`, in `lanes` independent lanes."""

    def __init__(
        self, scope: Renderer, operation: str, dtype: DType, length: Size, lanes: int
    ) -> None:
        self._scope, self._operation, self._result_type = scope, operation, llvm.type_of(dtype)
        self._own_type = dtype
        is_long = sizes.high(length) > _LONGEST_FLOAT32_SUM
        widens = is_long and dtype is DType.FLOAT32 and operation in ("add", "mul")
        self.dtype = DType.FLOAT64 if widens else dtype
        type = llvm.type_of(self.dtype).times(lanes)
        self.neutral = llvm.constant(type, neutral_element(operation, dtype))
        self.total = scope.function.variable(self.neutral)

    def include(self, scope: Renderer, body: Expr, mask: Value | None = None) -> None:
        function, lanes, before = scope.function, self.neutral.type.lanes, self.total.get()

        def widened(value: Expr) -> Value:
            return function.convert("fpext", function.splat(scope.value(value), lanes), before.type)

        if self._operation == "add" and isinstance(body, ex.Apply) and body.name == "mul":
            after = function.multiply_add(
                widened(body.operands[0]), widened(body.operands[1]), before
            )
        else:
            # An extreme tests its first operand for NaN, which then need not wait for the total.
            after = self.merge(widened(body), before)
        self.total.set(after if mask is None else function.select(mask, after, before))

    def include_all(self, values: Sequence[Value]) -> None:
        """Includes a few values, which are combined in their own type before they are widened."""
        function, before = self._scope.function, self.total.get()
        few = functools.reduce(functools.partial(self._combine, self._own_type), values)
        self.total.set(self.merge(before, function.convert("fpext", few, before.type)))

    def _combine(self, dtype: DType, left: Value, right: Value) -> Value:
        return self._scope.combine(self._operation, left, right, dtype)

    def merge(self, left: Value, right: Value) -> Value:
        return self._combine(self.dtype, left, right)

    def result(self, total: Value | None = None) -> Value:
        total = self.total.get() if total is None else total
        return self._scope.function.convert("fptrunc", total, self._result_type)


def running_fold(scope: Renderer, node: ex.Fold, lanes: int) -> Running:
    """Starts a fold, after the folds inside it, which do not depend on its loops."""
    scope.hoist(node.body, only_folds=True)
    length = sizes.product(index.extent for index in node.over)
    return Running(scope, node.operation, node.dtype, length, lanes)


@contextlib.contextmanager
def loop_nest(scope: Renderer, axes: Sequence[Index]) -> Iterator[Renderer]:
    with contextlib.ExitStack() as loops:
        for axis in axes:
            index = loops.enter_context(scope.function.loop(0, scope.size(axis.extent)))
            scope = scope.at([(axis, index)])
        yield scope


@contextlib.contextmanager
def each_set_bit(function: llvm.Function, bits: Value) -> Iterator[Value]:
    """Loops over their numbers, from the lowest on."""
    left = function.variable(bits)
    with function.forever() as done:
        function.leave_if(left.get().equals(0), done)
        yield function.intrinsic("cttz", left.get(), llvm.constant(llvm.I1, 1))
        left.set(left.get() & (left.get() - 1))


def unflatten(scope: Renderer, position: Value, extents: Sequence[Size]) -> list[Value]:
    """The indices at a row-major position that exists.

    The divisions are in the position's type. On the GPU, one of 64 bits has a branch.
    """
    function, indices = scope.function, []
    for extent in reversed(extents[1:]):
        divisor = function.convert("trunc", scope.size(extent), position.type)
        quotient = position // divisor
        indices.append(position - quotient * divisor)
        position = quotient
    indices = [position, *reversed(indices)] if extents else []
    return [function.convert("zext", index, llvm.I64) for index in indices]


def at_position(scope: Renderer, axes: Sequence[Index], position: Value) -> Renderer:
    indices = unflatten(scope, position, [axis.extent for axis in axes])
    return scope.at(zip(axes, indices, strict=True))


def fold_in_each_lane(
    scope: Renderer, node: ex.Fold, most_unrolled: int = _MOST_UNROLLED_TAPS
) -> Value:
    """A serial fold, of which every lane or every GPU thread has its own."""
    looped, written_out = _split_for_unrolling(node.over, most_unrolled)
    if not written_out and has_computed_indices(node):
        return _fold_with_computed_indices(scope, node)
    running = running_fold(scope, node, scope.width_of(node))
    with loop_nest(scope, looped) as outer:
        for tap in itertools.product(*[range(sizes.high(axis.extent)) for axis in written_out]):
            running.include(outer.at(zip(written_out, tap, strict=True)), node.body)
    return running.result()


def unrolled(root: Expr, most_terms: int) -> Expr:
    """`root` with its short folds written out, which then compute as `Running` does."""

    def write_out(node: Expr) -> Expr:
        if not isinstance(node, ex.Fold) or _split_for_unrolling(node.over, most_terms)[0]:
            return node
        total: Expr = ex.const(neutral_element(node.operation, node.dtype), node.dtype)
        for tap in itertools.product(*[range(sizes.high(axis.extent)) for axis in node.over]):
            match substitute(node.body, dict(zip(node.over, tap, strict=True))):
                case ex.Apply(name="mul", operands=factors) if (
                    node.operation == "add" and node.dtype.is_float
                ):
                    total = ex.apply("fma", *factors, total)
                case term:
                    total = combine(node.operation, term, total)
        return total

    return transform(root, write_out)


def has_computed_indices(node: ex.Fold) -> bool:
    return any(load.computed for load in loads_in(node.body))


def limits_from_data(node: ex.Fold) -> dict[Index, Size]:
    """For the loops of a ragged fold, the step from which data makes every term neutral."""
    match node.body:
        case ex.Apply(name="select", operands=(condition, _, ex.Const() as other)) if (
            other is ex.const(neutral_element(node.operation, node.dtype), node.dtype)
        ):
            pending = [condition]
        case _:
            return {}
    limits: dict[Index, Size] = {}
    while pending:
        match pending.pop():
            case ex.Apply(name="and", operands=both):
                pending += both
            case ex.Apply(name="lt", operands=(step, end)) as test if step.dtype is DType.INT64:
                loops = test.indices.intersection(node.over)
                if len(loops) == 1 and loads_in(test) and not test.may_fault:
                    (loop,) = loops
                    limit = ex.to_size(end) - ex.to_size(step) + loop
                    if loop not in sizes.indices_of(limit) and sizes.fits(limit, 64):
                        limits[loop] = limit
    return limits


def _fold_with_computed_indices(scope: Renderer, node: ex.Fold) -> Value:
    """A serial fold with indices from data, which are hoisted out of every loop they can leave.

    A ragged loop ends where its longest lane does.
    """
    limits = limits_from_data(node)
    function, running = scope.function, running_fold(scope, node, scope.width_of(node))
    with contextlib.ExitStack() as loops:
        loops.enter_context(function.when(scope.size(volume(node.over)) > 0))
        for axis in node.over:
            scope = scope.at([])
            scope.hoist(node.body)
            end = function.reduce_lanes(scope.size(limits.get(axis, axis.extent)), function.maximum)
            step = loops.enter_context(
                function.loop(0, function.minimum(end, scope.size(axis.extent)))
            )
            scope = scope.at([(axis, step)])
        running.include(scope, node.body)
    return running.result()


def _split_for_unrolling(
    axes: Sequence[Index], most: int
) -> tuple[Sequence[Index], Sequence[Index]]:
    for cut in range(len(axes)):
        taps = volume(tuple(axes[cut:]))
        # Beside an empty axis, the others may be of any length.
        if isinstance(taps, int) and 0 < taps <= most:
            return axes[:cut], axes[cut:]
    return axes, ()
