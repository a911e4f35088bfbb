"""The main loops in which a warpgroup multiplies a ring's stages, with Hopper's `wgmma`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.tensor_cores.gluon import GluonWriter, product_layout
from lockstep.compiler.codegen.cuda.tensor_cores.products import tf32_halves
from lockstep.compiler.codegen.cuda.tensor_cores.ring import Cursor, Ring
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import GROUP_ROWS, Tile
from lockstep.compiler.codegen.cuda.tensor_cores.writer import type_name
from lockstep.compiler.schedule.products import Product

# The constants of a consumer's function: its team, and its warpgroup's number in that.
TEAM, GROUP = "team", "group"


@dataclass(frozen=True, kw_only=True)
class Sums:
    """The variable for one of a warpgroup's strips, in the panel that starts at `offset`."""

    name: str
    strip: int
    offset: int
    width: int


class Warpgroup:
    """A consumer's share of one tile. It calls `hand_over` once its last product has started."""

    def __init__(
        self,
        writer: GluonWriter,
        ring: Ring,
        tile: Tile,
        product: Product,
        hand_over: Callable[[], None],
    ) -> None:
        self._writer, self._ring, self._tile, self._product = writer, ring, tile, product
        self._hand_over = hand_over
        self.sums = [
            Sums(name=writer.let(self._zeros(width), "sums"), strip=x, offset=offset, width=width)
            for x in range(tile.strips)
            for offset, width in tile.panels.items()
        ]

    def multiply(self, cursor: Cursor) -> None:
        if self._product.has_partial_sums:
            self._add_steps(cursor, self._three_products)
        elif self._product.has_rough_sums:
            self._add_steps(cursor, self._one_product)
        else:
            self._accumulate(cursor)

    def _accumulate(self, cursor: Cursor) -> None:
        """The sums stay in the tensor cores, and a step starts before the one before it ends."""
        writer, ring, stage = self._writer, self._ring, cursor.stage
        names = ", ".join(x.name for x in self.sums)
        with ring.each_step(cursor) as step:
            started = [
                self._start(self._left(stage, x), ring.right(stage, offset=x.offset), x.name)
                for x in self.sums
            ]
            writer.line(f"{names} = {_waited(', '.join(started), all_but=len(started))}")
            ring.release(ring.before(stage), f"{step} > 0")
        self._hand_over()
        writer.line(f"{names} = {_waited(names)}")
        ring.release(ring.before(stage))

    def _add_steps(self, cursor: Cursor, products: Callable[[str, Sums], str]) -> None:
        """Each step is summed apart. Other warpgroups keep the tensor cores busy in between."""
        (sums,) = self.sums
        with self._ring.each_step(cursor):
            step = products(cursor.stage, sums)
            self._ring.release(cursor.stage)
            self._writer.line(f"{sums.name} = {sums.name} + {step}")
        self._hand_over()

    def _one_product(self, stage: str, sums: Sums) -> str:
        started = self._start(self._left(stage, sums), self._ring.right(stage))
        return self._writer.let(_waited(started), "products")

    def _three_products(self, stage: str, sums: Sums) -> str:
        """The smallest come first. The left halves take turns in the same registers."""
        let, (upper, lower) = self._writer.let, (self._ring.right(stage, x) for x in range(2))
        layout = f"tl.DotOperandLayout(0, {self._layout(sums.width)}, 1)"
        loading = f"{self._left(stage, sums)}.load({layout})"
        _, low = tf32_halves(self._writer, let(loading, "left"))
        small = let(_waited(f"{self._start(low, upper)}, {low}") + "[0]", "products")
        high, _ = tf32_halves(self._writer, let(loading, "left"))
        started = self._start(high, upper, self._start(high, lower, small))
        return let(_waited(f"{started}, {high}") + "[0]", "products")

    def _left(self, stage: str, sums: Sums) -> str:
        return self._ring.left(stage, f"{GROUP} * {self._tile.strips} + {sums.strip}")

    def _start(self, left: str, right: str, addend: str | None = None) -> str:
        addend = addend or f"{self._zeros(self._tile.columns)}, use_acc=False"
        product = f"hopper.warpgroup_mma({left}, {right}, {addend}, is_async=True)"
        return self._writer.let(product, "started")

    def _zeros(self, width: int) -> str:
        dtype = type_name(self._product.accumulator)
        return f"tl.full({[GROUP_ROWS, width]}, 0, {dtype}, {self._layout(width)})"

    def _layout(self, width: int) -> str:
        return product_layout(width, self._product.left.itemsize)


def _waited(values: str, all_but: int = 0) -> str:
    """The `values`, once the products have ended. Until then their registers are kept."""
    return f"hopper.warpgroup_mma_wait({all_but}, deps=[{values}])"
