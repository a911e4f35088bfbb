"""Checks on attribute values."""

from __future__ import annotations

from collections.abc import Collection

from lockstep.compiler.lowering.builder import Builder


def require_choice(b: Builder, attribute: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise b.invalid(f"{attribute} is {value!r}, which is none of {list(choices)}")


def require_known(b: Builder, attributes: Collection[str], *known: str) -> None:
    """Refuses unknown attributes among a lowering's `**keywords`, which its signature cannot."""
    if unknown := sorted(set(attributes).difference(known)):
        raise b.invalid(f"its attributes {unknown} do not exist in opset {b.opset}")
