"""Chooses the extents that a list of input shapes leaves open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lockstep.errors import InvalidArgument
from lockstep.program.shapes import Shape
from lockstep.program.signature import Port

_TOKENS, _SAMPLES, _PIXELS = 128, 512, 224


def complete_shapes(ports: Sequence[Port], given: Mapping[str, Shape]) -> dict[str, Shape]:
    """A shape for each port. A dimension's name has the same extent wherever it is left open."""
    named: dict[str, int] = {}
    for port in ports:
        for name, extent in zip(port.type.shape or (), given.get(port.name, ()), strict=False):
            if isinstance(name, str) and name != "?":
                named.setdefault(name, extent)
    shapes = dict(given)
    # Sums come last, when their terms are known.
    for port in sorted(ports, key=lambda port: any(map(_is_sum, port.type.shape or ()))):
        if port.name in given:
            continue
        if port.type.shape is None:
            raise InvalidArgument(
                f"The model does not declare the rank of input {port.name!r}. Give its shape."
            )
        shapes[port.name] = tuple(
            _extent(port, port.type.shape, axis, named) for axis in range(len(port.type.shape))
        )
    return shapes


def _is_sum(dimension: int | str | None) -> bool:
    return isinstance(dimension, str) and ("+" in dimension or "total" in dimension.lower())


def _extent(
    port: Port, declared: Sequence[int | str | None], axis: int, named: dict[str, int]
) -> int:
    dimension = declared[axis]
    if isinstance(dimension, int):
        return dimension
    if dimension is None or dimension == "?":
        return _usual_extent(port, declared, axis, "")
    if dimension not in named:
        total = _past_and_new_tokens(named) if _is_sum(dimension) else 0
        named[dimension] = total or _usual_extent(port, declared, axis, dimension.lower())
    return named[dimension]


def _past_and_new_tokens(named: Mapping[str, int]) -> int:
    """The length of a decoder's attention mask."""
    terms = {name.lower(): extent for name, extent in named.items() if not _is_sum(name)}
    past = next((terms[name] for name in terms if "past" in name), 0)
    return past + next((terms[name] for name in terms if "seq" in name and "past" not in name), 0)


def _usual_extent(port: Port, declared: Sequence[int | str | None], axis: int, name: str) -> int:
    if "past" in name:
        return 0
    if "seq" in name:
        return _TOKENS
    if "batch" in name or axis == 0 or (not name and "state" in port.name.lower()):
        return 1
    if len(declared) == 4:
        is_channel = "channel" in name or (axis == 1 and declared[3] not in (1, 3))
        return 3 if is_channel else _PIXELS
    return _SAMPLES if len(declared) == 2 and port.type.stored.is_float else _TOKENS
