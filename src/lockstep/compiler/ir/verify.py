"""Checks the invariants of primitives, so that a wrong rewrite is caught before it runs.

Symbolic extents that must agree are left to the conditions that lowering has stated.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.scalar_ops import REDUCTIONS
from lockstep.compiler.ir.sizes import Shape, Size, indices_of, loop_indices
from lockstep.compiler.ir.traversal import postorder
from lockstep.dtypes import DType
from lockstep.errors import CompilerError


def verify_primitives(primitives: Iterable[prim.Primitive], available: Container[Tensor]) -> None:
    """Raises at the first broken invariant. The `available` tensors are defined beforehand."""
    defined: set[Tensor] = set()
    for primitive in primitives:
        for tensor in primitive.inputs:
            known = tensor.data is not None or tensor in defined or tensor in available
            _expect(known, primitive, f"reads {tensor} before it is defined")
        for tensor in primitive.outputs:
            is_new = tensor.data is None and tensor not in defined and tensor not in available
            _expect(is_new, primitive, f"defines {tensor} a second time")
            defined.add(tensor)
        if isinstance(primitive, prim.Compute):
            _verify_compute(primitive)
        else:
            _verify_control(primitive)


def _verify_compute(step: prim.Compute) -> None:
    output = step.output
    match step:
        case prim.Map():
            _verify_body(step, step.body, loop_indices(output.shape))
        case prim.Reduce():
            _expect(step.operation in REDUCTIONS, step, f"reduces by {step.operation}")
            _verify_body(step, step.body, loop_indices(output.shape) + step.over)
        case prim.MatMul():
            _verify_product(step, step.left.shape, step.right.shape, output.shape)
            _verify_types(step, step.left, step.right)
        case prim.BlockMatMul():
            (columns, depth), rows = step.weights.shape, step.left.shape[:-1]
            width = output.shape[-1] if step.chosen else columns
            fits = _may_be_equal(step.left.shape[-1], depth) and output.shape == (*rows, width)
            _expect(fits, step, "has a wrong shape")
            _verify_types(step, step.left)
        case prim.Conv():
            _verify_convolution(step)
        case prim.Attention():
            _verify_product(step, step.query.shape, step.key.shape, step.scores_shape)
            _verify_product(step, step.scores_shape, step.value.shape, output.shape)
            _verify_types(step, step.query, step.key, step.value)
            _verify_body(step, step.score, loop_indices(step.scores_shape))
        case prim.Recurrence():
            _expect(output.dtype is DType.FLOAT32, step, "is not in float32")
            _verify_types(step, *step.inputs)
        case prim.Eliminate():
            shape = step.matrices.shape
            fits = output.shape == (shape if step.inverts else shape[:1])
            _expect(fits and shape[1:] == (shape[-1],) * 2, step, "has a wrong shape")
            _expect(output.dtype is step.matrices.dtype is DType.FLOAT64, step, "is not in float64")
        case prim.Walk():
            _expect(output.dtype.is_signed, step, f"has states of type {output.dtype}")
            _verify_body(step, step.start, loop_indices(output.shape))
            _verify_body(step, step.step, (*loop_indices(output.shape), step.state))
        case prim.Scan():
            _expect(step.operation in REDUCTIONS, step, f"reduces by {step.operation}")
            _expect(0 <= step.axis < output.rank, step, f"has no axis {step.axis}")
            _expect(step.source.shape == output.shape, step, "has a wrong shape")
            _verify_types(step, step.source)
        case prim.Sort():
            _verify_keys(step, step.keys)
        case prim.Suppress():
            _verify_keys(step, step.keys)
            fits = (output.rank, step.boxes.rank, step.overlap.rank) == (3, 3, 0)
            _expect(fits and step.boxes.shape[-1] in (4, 5), step, "has a wrong shape")
            _expect(step.boxes.dtype is step.overlap.dtype, step, "mixes types")
        case prim.Compact():
            is_own = step.holds.indices.issubset(loop_indices([step.length], "r"))
            _expect(is_own, step, "uses a loop variable that it does not have")
            types = output.dtype, step.counts.dtype, step.holds.dtype
            _expect(types == (DType.INT64, DType.INT64, DType.BOOL), step, "mixes types")
        case prim.Scatter():
            _verify_scatter(step)


def _verify_body(step: prim.Compute, body: Expr, variables: Shape) -> None:
    _expect(body.indices.issubset(variables), step, "uses a loop variable that it does not have")
    _expect(body.dtype is step.output.dtype.computed, step, f"computes {body.dtype}")
    foreign = ex.Fold if isinstance(step, prim.Attention) else (ex.Fold, ex.Accumulator)
    is_plain = not any(isinstance(node, foreign) for node in postorder([body]))
    _expect(is_plain, step, "uses a value that only a kernel has")


def _verify_types(step: prim.Compute, *operands: Tensor) -> None:
    computed = step.output.dtype.computed
    _expect(all(x.dtype.computed is computed for x in operands), step, "mixes types")


def _may_be_equal(left: Size, right: Size) -> bool:
    return left == right or not (isinstance(left, int) and isinstance(right, int))


def _verify_product(step: prim.Compute, left: Shape, right: Shape, result: Shape) -> None:
    _expect(len(left) == len(right) == len(result) >= 2, step, "mixes ranks")
    _expect(result[-2:] == (left[-2], right[-1]), step, "has a wrong shape")
    _expect(_may_be_equal(left[-1], right[-2]), step, "multiplies rows and columns of two lengths")
    leading = zip(left[:-2] + right[:-2], result[:-2] * 2, strict=True)
    _expect(all(n == 1 or _may_be_equal(n, m) for n, m in leading), step, "cannot broadcast")


def _verify_convolution(step: prim.Conv) -> None:
    tensors, settings = (step.image, step.weights, step.output), (step.strides, step.dilations)
    ranks = {*(x.rank for x in tensors), *(len(x) + 2 for x in (*settings, step.pads))}
    _expect(len(ranks) == 1, step, "mixes ranks")
    _verify_types(step, step.image, step.weights)
    filters, channels = step.weights.shape[:2]
    fits = step.output.shape[:2] == (step.image.shape[0], filters) and _may_be_equal(
        step.image.shape[1], channels * step.groups
    )
    _expect(fits and filters % step.groups == 0, step, "has a wrong shape")


def _verify_keys(step: prim.Compute, keys: Tensor) -> None:
    output = step.output
    are_signed = keys.dtype in (DType.INT32, DType.INT64)
    _expect(are_signed and output.dtype is DType.INT64, step, "mixes types")
    same_rows = keys.rank == output.rank and keys.shape[:-1] == output.shape[:-1]
    _expect(same_rows and output.rank > 0, step, "has a wrong shape")


def _verify_scatter(step: prim.Scatter) -> None:
    variables, shape = loop_indices(step.extents, "r"), step.output.shape
    _expect(step.operation in (None, *REDUCTIONS), step, f"combines by {step.operation}")
    _expect(step.base.shape == shape and len(step.at) == len(shape), step, "has a wrong shape")
    _verify_types(step, step.base)
    _verify_body(step, step.value, variables)
    used = step.guard.indices.union(*map(indices_of, step.at))
    _expect(used.issubset(variables), step, "uses a loop variable that it does not have")
    _expect(step.guard.dtype is DType.BOOL, step, f"has a guard of type {step.guard.dtype}")


def _verify_control(step: prim.Primitive) -> None:
    for graph in prim.subgraphs(step):
        # What a subgraph captures is among the step's inputs, which are checked already.
        verify_primitives(graph.primitives, {*graph.inputs, *graph.captured()})
    match step:
        case prim.Condition():
            is_plain = not any(isinstance(node, ex.Load) for node in postorder([step.holds]))
            is_about_sizes = is_plain and not step.holds.indices
            _expect(is_about_sizes and step.holds.dtype is DType.BOOL, step, "is not about sizes")
        case prim.ReadBack():
            _expect(step.source.dtype is DType.INT64, step, f"reads {step.source.dtype}")
            fits = _may_be_equal(step.source.size, len(step.symbols))
            _expect(fits, step, "binds a wrong number of symbols")
        case prim.If():
            _expect(step.condition.dtype is DType.BOOL, step, "has a condition that is no bool")
            for branch in step.branches:
                _verify_handover(step, branch.outputs, step.results)
        case prim.Loop():
            carried, outputs = len(step.initial), step.body.outputs[step.condition is not None :]
            _expect(step.trips.dtype is DType.INT64, step, f"counts in {step.trips.dtype}")
            _verify_handover(step, step.initial, step.body.inputs)
            _verify_handover(step, outputs[:carried], step.body.inputs)
            _verify_handover(step, outputs, step.results)


def _verify_handover(step: prim.Barrier, given: Sequence[Tensor], taken: Sequence[Tensor]) -> None:
    """Checks the types that pass to or from a subgraph. One that must fail passes nothing."""
    fits = not given or [x.dtype for x in given] == [x.dtype for x in taken]
    _expect(fits, step, f"passes {list(given)} as {list(taken)}, whose types differ")


def _expect(holds: bool, step: prim.Primitive, problem: str) -> None:
    if not holds:
        raise CompilerError(f"the {type(step).__name__} for {step.outputs} {problem}")
