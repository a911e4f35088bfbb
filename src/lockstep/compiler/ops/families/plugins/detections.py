"""Non-maximum suppression with a fixed number of results, which reads nothing back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.ir.traversal import guarded
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared.sorting import key_type, require_sortable, sort_key
from lockstep.dtypes import DType

# The coordinate of an image's box for a class: `(image, box, label, coordinate)`.
Boxes = Callable[[Size, Size, Size, Size], Expr]
NONE = -1


@dataclass(frozen=True)
class Detections:
    """The boxes chosen in each image.

    `picks` is `[images, most]`, best first. It has `box * classes + label`, and then `NONE`.
    """

    b: Builder
    picks: Tensor
    classes: Size

    def count(self, *unit_axes: int) -> Tensor:
        def one(at: Shape, rank: Shape) -> Expr:
            return ex.cast(self.picks[at[0], *rank] >= 0, DType.INT32)

        images, most = self.picks.shape
        return self.b.reduce("add", DType.INT32, (images, *unit_axes), [most], one)

    def column(
        self, dtype: DType, value: Callable[..., Operand], *more_axes: int, padding: int = 0
    ) -> Tensor:
        """`value(image, box, label, ...)` for each detection."""
        classes = sizes.maximum(self.classes, 1)

        def body(image: Size, rank: Size, *at: Size) -> Expr:
            pick = self.picks[image, rank]
            place = sizes.maximum(ex.to_size(pick), 0)
            own = ex.scalar(value(image, place // classes, place % classes, *at), dtype)
            return ex.select(pick >= 0, guarded(own, pick >= 0), padding)

        return self.b.map(dtype, (*self.picks.shape, *more_axes), body)


def descending_key(score: Expr, counts: Expr) -> Expr:
    """A sort key that puts the best score first, and one that does not count last."""
    return ex.select(counts, ~sort_key(score), key_type(score.dtype).limits[1])


def is_candidate(key: Expr) -> Expr:
    return key < key.dtype.limits[1]


def best(b: Builder, keys: Tensor, most: Size) -> Tensor:
    """The positions of the smallest keys along the last axis."""
    *rows, length = keys.shape
    require_sortable(b, length)
    return b.compute(prim.Sort(b.tensor(DType.INT64, (*rows, sizes.minimum(most, length))), keys))


def suppress(b: Builder, keys: Tensor, boxes: Tensor, overlap: float, most: Size) -> Tensor:
    """Non-maximum suppression, as the primitive `Suppress` defines it."""
    kept = b.tensor(DType.INT64, (*keys.shape[:2], sizes.minimum(most, keys.shape[2])))
    return b.compute(prim.Suppress(kept, keys, boxes, b.constant(overlap, boxes.dtype)))


def merged(b: Builder, picks: Tensor, key: Callable[[Size, Size, Size], Expr], most: int) -> Tensor:
    """The `most` best of all classes' `picks`, by the `key` at a pick's image, class and rank."""
    images, *each = picks.shape
    length = sizes.product(each)
    dtype = key(*sizes.loop_indices(picks.shape)).dtype

    def flat_key(image: Size, place: Size) -> Expr:
        at = image, *sizes.unflatten_index(place, tuple(each))
        return ex.select(picks[at] >= 0, guarded(key(*at), picks[at] >= 0), dtype.limits[1])

    order = best(b, b.map(dtype, (images, length), flat_key), most)

    def pick(image: Size, rank: Size) -> Expr:
        place = ex.to_size(order[image, rank])
        exists = ex.less(rank, order.shape[1])
        own = picks[image, *sizes.unflatten_index(place, tuple(each))]
        return ex.select(exists, guarded(own, exists), NONE)

    return b.map(DType.INT64, (images, most), pick)


def in_order(coordinate: Callable[[Size], Expr], wanted: Size) -> Expr:
    """A box's coordinate, once the two lower ones come first."""
    one, other = coordinate(wanted % 2), coordinate(wanted % 2 + 2)
    return ex.select(ex.less(wanted, 2), ex.apply("min", one, other), ex.apply("max", one, other))


def require_floats(*tensors: Tensor) -> None:
    if not all(x.dtype.is_float and x.dtype.computed is tensors[0].dtype.computed for x in tensors):
        raise ex.TypeMismatch("boxes and scores must be floats of one type")


def require_limits(b: Builder, overlap: float, **counts: int) -> None:
    if not 0 <= overlap <= 1:
        raise b.invalid(f"its threshold for the overlap is {overlap:g}, but must be from 0 to 1")
    for name, count in counts.items():
        if not 0 < count <= prim.MOST_SORTED:
            raise b.invalid(f"{name} is {count}, but must be from 1 to {prim.MOST_SORTED:,}")
