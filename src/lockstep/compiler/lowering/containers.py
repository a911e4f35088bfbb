"""What lowering knows about the tensors inside a sequence or an optional."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lockstep.compiler.ir.expressions import Tensor
from lockstep.dtypes import DType
from lockstep.program.signature import ValueType


@dataclass(frozen=True)
class Container:
    """What is known of the elements of a sequence, of an optional's content, or of a map's values.

    `shape` has the extents that all elements share, and is None if their rank is not known. A
    container that `is_vacant` has no elements, and `items` are the elements where lowering knows
    each, and the rows of a `stack` are its elements if it has one. A `declared_rank` comes from an
    annotation, so it is only a guess.
    """

    is_sequence: bool
    dtype: DType
    shape: tuple[int | None, ...] | None = None
    is_vacant: bool = False
    items: tuple[Tensor, ...] | None = None
    declared_rank: int | None = None
    stack: Tensor | None = None

    @staticmethod
    def stacked(stack: Tensor) -> Container:
        shape = tuple(extent if isinstance(extent, int) else None for extent in stack.shape[1:])
        return Container(True, stack.dtype, shape, stack=stack)

    def without_elements(self) -> Container:
        """What still holds when its elements are no longer known."""
        return replace(self, items=None, stack=None)

    @staticmethod
    def declared(value_type: ValueType) -> Container:
        if value_type.kind == "optional" and value_type.element:
            value_type = value_type.element
        is_sequence = value_type.kind == "seq"
        element = value_type.element or value_type
        rank = None if element.shape is None else len(element.shape)
        return Container(is_sequence, element.stored, declared_rank=rank)

    @staticmethod
    def of(items: Iterable[Tensor], dtype: DType, *, is_sequence: bool = True) -> Container:
        items = tuple(items)
        result = Container(is_sequence, dtype, is_vacant=True)
        for item in items:
            shape = tuple(extent if isinstance(extent, int) else None for extent in item.shape)
            result = result.join(Container(is_sequence, dtype, shape))
        return replace(result, items=items)

    def join(self, other: Container) -> Container:
        """What holds for the elements of both."""
        if self.is_vacant or other.is_vacant:
            return (self if other.is_vacant else other).without_elements()
        shape = None
        if None not in (ranks := {self._rank, other._rank}) and len(ranks) == 1:
            pairs = zip(self.shape or (), other.shape or (), strict=True)
            shape = tuple(mine if mine == theirs else None for mine, theirs in pairs)
        return replace(self.without_elements(), shape=shape)

    @property
    def _rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)


class Containers(dict[Tensor, Container]):
    """The description of each handle. One without any is a sequence of maps, as from ZipMap."""

    def __missing__(self, handle: Tensor) -> Container:
        return Container(True, DType.OBJECT, ())
