"""Lists of input shapes, and the range of them that an engine is built for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lockstep.errors import InvalidArgument
from lockstep.program.signature import Port, Signature

Shape = tuple[int, ...]

_ENTRY = re.compile(r"\s*(.+?)\s*:\s*([0-9]+(?:\s*x\s*[0-9]+)*|scalar|)\s*(?:,\s*|\Z)", re.I)


def parse_shapes(text: str) -> dict[str, Shape]:
    """Reads shapes such as `x:1x3x224x224,rate:scalar`. A name may hold colons."""
    shapes: dict[str, Shape] = {}
    position = 0
    while position < len(text) or not shapes:
        entry = _ENTRY.match(text, position)
        # A colon and then a comma in a name are rather an entry that could not be read.
        if entry is None or re.search(":.*,", entry[1]):
            raise InvalidArgument(
                f"Cannot read the shapes {text!r} from {text[position:]!r} on. Write them as "
                "NAME:1x3x224x224,OTHER:scalar."
            )
        if entry[1] in shapes:
            raise InvalidArgument(f"The shape of {entry[1]!r} is given twice. Keep one.")
        shapes[entry[1]] = tuple(map(int, re.findall("[0-9]+", entry[2])))
        position = entry.end()
    return shapes


def spell_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def spell_shapes(shapes: Mapping[str, Shape]) -> str:
    return ",".join(f"{name}:{spell_shape(shape)}" for name, shape in shapes.items())


@dataclass(frozen=True)
class ShapeRange:
    """The smallest, optimal and largest shapes of the same inputs, which may be none."""

    smallest: Mapping[str, Shape] = field(default_factory=dict)
    optimal: Mapping[str, Shape] = field(default_factory=dict)
    largest: Mapping[str, Shape] = field(default_factory=dict)

    @staticmethod
    def of(
        smallest: Mapping[str, Shape] | None,
        optimal: Mapping[str, Shape] | None,
        largest: Mapping[str, Shape] | None,
    ) -> ShapeRange:
        """A checked range. An input with an optimal shape alone has that for all three."""
        low, best, high = (
            {k: tuple(v) for k, v in (x or {}).items()} for x in (smallest, optimal, largest)
        )
        for name in low | high:
            if not (name in low and name in best and name in high):
                raise InvalidArgument(
                    f"Input {name!r} needs a min, an opt and a max shape, or an opt shape alone."
                )
            shapes = low[name], best[name], high[name]
            is_ordered = all(0 <= a <= b <= c for a, b, c in zip(*shapes, strict=False))
            if not is_ordered or len(set(map(len, shapes))) > 1:
                raise InvalidArgument(
                    f"The min, opt and max shapes of input {name!r} are {list(map(list, shapes))}. "
                    "Give them one rank, and min <= opt <= max on every axis."
                )
        return ShapeRange(best | low, best, best | high)

    def __str__(self) -> str:
        low, high = spell_shapes(self.smallest), spell_shapes(self.largest)
        return low if low == high else f"{low} to {high}"

    def corners(self) -> list[Mapping[str, Shape]]:
        """The distinct ones of the three sets of shapes, the optimal first."""
        three = [self.optimal, self.smallest, self.largest]
        return [x for position, x in enumerate(three) if x not in three[:position]]

    def fixed_extents(self, signature: Signature) -> tuple[tuple[int, int, int], ...]:
        """The input's position, the axis and the extent of each free dimension with one size."""
        names = [port.name for port in signature.inputs]
        if unknown := [name for name in self.optimal if name not in names]:
            raise InvalidArgument(f"The model has no input {unknown}. It has {names}.")
        fixed = []
        for position, port in enumerate(signature.inputs):
            if port.name not in self.optimal:
                continue
            low, high = (_fitting(port, x[port.name]) for x in (self.smallest, self.largest))
            for axis, declared in enumerate(port.type.shape or ()):
                if low[axis] == high[axis] and not isinstance(declared, int):
                    fixed.append((position, axis, low[axis]))
        # An input that need not be fed may have no extents to compare.
        return tuple(x for x in fixed if not signature.inputs[x[0]].has_default)


def _fitting(port: Port, shape: Shape) -> Shape:
    declared = shape if port.type.shape is None else port.type.shape
    pairs = zip(declared, shape, strict=False)
    if port.type.kind != "tensor":
        raise InvalidArgument(f"Input {port.name!r} is a {port.type}, which has no shape.")
    if len(declared) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise InvalidArgument(
            f"Input {port.name!r} is declared as {list(declared)}, so it cannot have the shape "
            f"{list(shape)}."
        )
    return shape
