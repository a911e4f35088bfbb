"""Products: the ways in which hardware multiplies and adds, and the choice among them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.context import Context
from lockstep.compiler.schedule.formats import Contents, Format, plain
from lockstep.dtypes import DType
from lockstep.program.target import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class Product:
    """A row of a target's table. `instruction` names its emitter among those of its `unit`."""

    name: str
    left: Format
    right: Format
    accumulator: DType
    instruction: str
    unit: Literal["vectors", "amx", "tensor cores"] = "vectors"
    # The target has one of the features that it `needs`, and none that it is `useless_with`.
    needs: tuple[str, ...] = ()
    useless_with: tuple[str, ...] = ()
    # In this precision it may round its operands. In any other, its formats must hold them.
    precision: str | None = None
    shortest_sum: int = 0
    depth_multiple: int = 1
    # The name by which the Ledger may refuse it.
    rule: str | None = None
    # The tensor cores' time in that of a float16 product, and whether each step is summed apart.
    effort: float = 1
    has_partial_sums: bool = False
    # Whether its instruction adds with fewer bits than float32 has, which `fp32` does not allow.
    has_rough_sums: bool = False
    # Whether the weights that could saturate its instruction follow their panel, in lists.
    has_lists: bool = False

    def runs_on(self, target: Target) -> bool:
        is_present = not self.needs or any(map(target.has, self.needs))
        return is_present and not any(map(target.has, self.useless_with))


@dataclass(frozen=True, kw_only=True)
class Site:
    """A kernel that needs a product. Attention has two operands on the `right`.

    A sum has up to so many `terms`, of which runs of `depth` lie side by side on the left.
    """

    left: Contents
    right: tuple[Contents, ...]
    terms: int
    depth: Size = 1
    precision: str
    origins: frozenset[int]


@functools.cache
def multiply_add(dtype: DType) -> Product:
    """The product that every target has, for every type."""
    return Product(
        name=str(dtype), left=plain(dtype), right=plain(dtype), accumulator=dtype, instruction="fma"
    )


def first_fit(table: Iterable[Product], site: Site, context: Context) -> Product:
    weights = [x.values for x in site.right if x.values is not None]
    for product in table:
        growth = sum(max(x.size * product.right.itemsize - x.nbytes, 0) for x in weights)
        is_possible = product.runs_on(context.target) and context.has_room_for(growth)
        if not (is_possible and _fits(product, site)):
            continue
        if product.rule is None or context.ledger.allow(product.rule, site.origins):
            context.spent_memory += growth
            return product
    return multiply_add(site.left.dtype.computed)


def _fits(product: Product, site: Site) -> bool:
    if product.accumulator is not site.left.dtype.computed or site.terms < product.shortest_sum:
        return False
    if product.has_rough_sums and site.precision == "fp32":
        return False
    if sizes.modulo(site.depth, product.depth_multiple) != 0:
        return False
    return product.precision == site.precision or (
        product.left.holds(site.left) and all(map(product.right.holds, site.right))
    )
