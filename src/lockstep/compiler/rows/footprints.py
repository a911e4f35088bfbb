"""The footprint of a primitive: what one point of its loop nest may depend on."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, loop_indices
from lockstep.compiler.ir.traversal import values_in


@dataclass(frozen=True)
class Footprint:
    """What one element of a primitive's result reads.

    The result at the loop variables `at` is a function of `reads`, for all values of `over`. Where
    the position along an axis matters by itself, that variable is among the reads.
    """

    at: Shape
    reads: tuple[Expr, ...]
    over: Shape = ()


def footprint_of(step: prim.Compute) -> Footprint | None:
    """What a primitive reads. None for a kind that the analysis does not know."""
    at = loop_indices(step.output.shape)
    match step:
        case prim.Map():
            return Footprint(at=at, reads=(step.body,))
        case prim.Reduce():
            return Footprint(at=at, reads=(step.body,), over=step.over)
        case prim.MatMul():
            *leading, row, column = at
            (depth,) = loop_indices(step.left.shape[-1:], "r")
            reads = step.left[*leading, row, depth], step.right[*leading, depth, column]
            return Footprint(at=at, reads=reads, over=(depth,))
        case prim.BlockMatMul(chosen=None):
            return _along(step.left, at, step.left.rank - 1)
        case prim.Conv():
            pixel = loop_indices(step.image.shape[1:], "r")
            weight = loop_indices(step.weights.shape, "w")
            loads = step.image[at[0], *pixel], step.weights[weight]
            positions = values_in((*at[1:], *step.pads))
            return Footprint(at=at, reads=(*loads, *positions), over=pixel + weight)
        case prim.Recurrence():
            inner = [loop_indices(x.shape[2:], f"r{i}_") for i, x in enumerate(step.inputs)]
            whole = [x[*at[:2], *own] for x, own in zip(step.inputs, inner, strict=True)]
            return Footprint(at=at, reads=(*whole, *values_in(at[2:])), over=sum(inner, ()))
        case prim.Eliminate():
            entry = loop_indices(step.matrices.shape[1:], "r")
            used = step.matrices[at[0], *entry], *values_in(at[1:])
            return Footprint(at=at, reads=used, over=entry)
        case prim.Walk():
            return Footprint(at=at, reads=(step.start, step.step), over=(step.state,))
        case prim.Scan():
            return _along(step.source, at, step.axis)
        case prim.Sort():
            return _along(step.keys, at, step.keys.rank - 1)
        case prim.Compact():
            over = loop_indices([step.length], "r")
            return Footprint(at=at, reads=(step.holds, *values_in(at)), over=over)
        case prim.Suppress():
            image, label, _ = at
            box, coordinate = loop_indices(step.boxes.shape[1:], "r")
            used = (
                step.keys[image, label, box],
                step.boxes[image, box, coordinate],
                step.overlap[()],
            )
            return Footprint(at=at, reads=(*used, *values_in(at[2:])), over=(box, coordinate))
        case prim.Scatter():
            # Its loops run over the updates, and a store has to stay in its row just as a load.
            target = ex.load(step.base, step.at, step.guard)
            update = loop_indices(step.extents, "r")
            return Footprint(at=update, reads=(target, step.value, step.guard))
    return None


def _along(source: Tensor, at: Shape, axis: int) -> Footprint:
    """The footprint of a primitive that works along an axis.

    Each element depends on a whole line of `source`, and on its own place in that.
    """
    (place,) = loop_indices([source.shape[axis]], "r")
    line = source[*at[:axis], place, *at[axis + 1 :]]
    return Footprint(at=at, reads=(line, *values_in([at[axis]])), over=(place,))
