"""Renders sizes and legalized expressions over the tiles of a Triton function."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

from lockstep.compiler.codegen.cuda.tensor_cores.writer import (
    Writer,
    instruction,
    packing,
    stored,
    type_name,
)
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Size, Symbolic
from lockstep.compiler.ir.traversal import postorder
from lockstep.dtypes import DType
from lockstep.program.abi import Fault

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "//", "rem": "%", "shl": "<<", "shr": ">>"}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FORMS = {
    **{name: f"{{}} {sign} {{}}" for name, sign in _INFIX.items()},
    "not": "~{}",
    "neg": "-{}",
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "ceil")},
    **{name: f"libdevice.{name}({{}})" for name in ("rint", "trunc")},
    "fma": "tl.fma({}, {}, {})",
    "select": "tl.where({}, {}, {})",
    "unless_nan": "tl.where({0} == {0}, {0}, {1})",
    "round_half": "{}.to(tl.float16).to(tl.float32)",
    "rough_exp2": instruction("ex2.approx.ftz.f32"),
    "rough_inverse": instruction("rcp.approx.ftz.f32"),
    "byte_range": "tl.minimum(tl.maximum({}, 0.0), 255.0)",
    # The assembler makes two instructions of this.
    "nearest_byte": packing(
        ".reg .s32 whole<5>;",
        *(f"cvt.rni.s32.f32 whole{x}, ${x};" for x in range(1, 5)),
        "cvt.pack.sat.u8.s32.b32 whole0, whole4, whole3, 0;",
        "cvt.pack.sat.u8.s32.b32 $0, whole2, whole1, whole0;",
    ),
    "nearest_e4m3": packing(
        ".reg .b16 low, high;",
        "cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;",
        "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;",
        "mov.b32 $0, {{low, high}};",
    ),
}
# Triton's own `/` and `sqrt` are approximate in float32, and its negation loses the sign of zero.
_FLOAT_FORMS = {
    DType.FLOAT32: {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})", "neg": "{} * -1.0"},
    DType.FLOAT64: {"div": "{} / {}", "sqrt": "tl.sqrt({})", "neg": "{} * -1.0"},
}


class Scope:
    """Values for some loop variables, each a scalar or shaped to broadcast over a 2-D tile."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._values: dict[Expr | Symbolic, str] = {}
        # The loads that are under way, in the type that they are stored in.
        self._loaded: dict[Expr, str] = {}
        self._bound: tuple[Index, ...] = ()
        # For a variable that spans a tile: which of its values exist, or None if all do.
        self._masks: dict[Index, str | None] = {}

    def _inner(self) -> Scope:
        scope = copy.copy(self)
        scope._values, scope._masks = dict(self._values), dict(self._masks)
        scope._loaded = dict(self._loaded)
        return scope

    def at(self, axes: Sequence[Index], position: str) -> Scope:
        """An inner scope for the loop variables at a row-major int32 position."""
        scope = self._inner()
        for axis, index in zip(
            axes, self.unflatten(position, [x.extent for x in axes]), strict=True
        ):
            scope._values[axis] = self.writer.let(f"tl.cast({index}, tl.int64)", axis.name + "_")
        scope._bound = (*self._bound, *axes)
        return scope

    def over(
        self, axes: Sequence[Index], first: str | int, count: int, shaping: str, side: int = 0
    ) -> Scope:
        """An inner scope for `count` positions from `first` on, along one side of the tile.

        If they are only part of a longer `side`, they may all lie past the end.
        """
        places = self.writer.arange(count, shaping)
        positions = self.writer.let(f"({first} + {places}){shaping}", "positions")
        # This may be inside a loop, whose variables an outer scope must not remember.
        inner, extent, mask = self._inner(), sizes.product(axis.extent for axis in axes), None
        if sizes.modulo(extent, side or count) != 0:
            mask = self.writer.let(f"{positions} < {inner.narrow(extent)}", "exists")
        scope = inner.at(axes, positions)
        scope._masks.update(dict.fromkeys(axes, mask))
        return scope

    def up_to(self, axis: Index, end: str) -> Scope:
        """An inner scope in which a variable that spans the tile exists only below `end`."""
        scope = self._inner()
        scope._masks[axis] = self.writer.let(f"{self._values[axis]} < {end}", "exists")
        return scope

    def knowing(self, node: Expr, value: str) -> Scope:
        scope = self._inner()
        scope._values[node] = value
        return scope

    def given(self, sums: str) -> Scope:
        return self.knowing(ex.Accumulator(self.writer.accumulator), sums)

    def unflatten(self, position: str, extents: Sequence[Size]) -> list[str]:
        indices = []
        for extent in map(self.narrow, reversed(extents[1:])):
            indices.append(self.writer.let(f"{position} % {extent}"))
            position = self.writer.let(f"{position} // {extent}")
        return [position, *reversed(indices)] if extents else []

    def existing(self, indices: frozenset[Index]) -> list[str]:
        """The masks of the variables among `indices`."""
        return list(
            dict.fromkeys(mask for index, mask in self._masks.items() if mask and index in indices)
        )

    # Sizes

    def narrow(self, size: Size) -> str:
        """A size that the launch geometry keeps within 32 bits."""
        return str(size) if isinstance(size, int) else f"{self.size(size)}.to(tl.int32)"

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        if isinstance(size, sizes.Symbol):
            return size.name
        if isinstance(size, sizes.Computed):
            return self.value(size.value)
        if size not in self._values:
            self._values[size] = self.writer.let(self._size(size), "index")
        return self._values[size]

    def _size(self, size: Symbolic) -> str:
        if isinstance(size, sizes.Operation):
            return self._operation(size)
        assert isinstance(size, sizes.Sum), f"{size} is not bound"

        # Terms are added from the outermost variable inwards, so that sums can leave the loops.
        def depth(term: tuple[sizes.Monomial, int]) -> int:
            return max((self._bound.index(x) for atom in term[0] for x in atom.indices), default=-1)

        products = [
            [*map(self.size, atoms), *([str(factor)] if factor != 1 or not atoms else [])]
            for atoms, factor in sorted(size.terms, key=depth)
        ]
        return " + ".join(map(" * ".join, products))

    def _operation(self, size: sizes.Operation) -> str:
        left, right = self.size(size.left), self.size(size.right)
        if size.name in ("min", "max"):
            return f"tl.{size.name}imum({left}, {right})"
        if sizes.low(size.right) < 1:
            right = self.writer.let(f"tl.maximum({right}, 1)")
        if sizes.low(size.left) >= 0:
            return f"{left} {size.name} {right}"
        # Triton rounds quotients towards zero.
        quotient = f"tl.where({left} < 0, {left} - {right} + 1, {left}) // {right}"
        return quotient if size.name == "//" else f"{left} - {quotient} * {right}"

    # Expressions

    def value(self, root: Expr) -> str:
        for node in postorder([root], self._values.__contains__):
            if node not in self._values:
                self._values[node] = self.writer.let(self._node(node))
        return self._values[root]

    def load_ahead(self, root: Expr, along: Sequence[Index]) -> None:
        """Starts those loads of `root` that move `along` these axes, ahead of their use."""
        for node in postorder([root], self._values.__contains__):
            if isinstance(node, ex.Load) and _needs_no_data(node) and node.indices & set(along):
                self._loaded[node] = self.load(node)

    def _node(self, node: Expr) -> str:
        match node:
            case ex.Const():
                return _constant(node)
            case ex.SizeValue():
                return f"{self.size(node.size)}.to({type_name(node.dtype)})"
            case ex.Load():
                raw = self._loaded.get(node) or self.load(node)
                if node.tensor in self.writer.retyped:
                    return f"{raw}.to(tl.uint8, bitcast=True)"
                return (
                    f"{raw} != 0"
                    if node.dtype is DType.BOOL
                    else f"{raw}.to({type_name(node.dtype)})"
                )
            case ex.Checked():
                return self._checked(node)
        assert isinstance(node, ex.Apply), f"{node} is not bound"
        operands = [self._values[operand] for operand in node.operands]
        if node.name in ("cast", "bitcast"):
            return f"{operands[0]}.to({type_name(node.dtype)}, bitcast={node.name == 'bitcast'})"
        return (_FORMS | _FLOAT_FORMS.get(node.dtype, {}))[node.name].format(*operands)

    def _access(
        self, load: ex.Load, shape: Sequence[int] | None, summed: Sequence[Index] = ()
    ) -> tuple[str, str | None]:
        """The addresses and the mask of a load or a store."""
        masks = self.existing(load.indices.union(summed)) + (
            [] if load.guard is ex.TRUE else [self.value(load.guard)]
        )
        mask = self.writer.let(" & ".join(masks), "mask") if masks else None
        # What is the same for the whole tile comes last, so that the rest can leave the loops.
        terms = sizes.terms_of(load.at[0])
        spread = sizes.from_terms(x for x in terms if any(self._spans(atom) for atom in x[0]))
        parts = [self.size(x) for x in (spread, load.at[0] - spread) if x != 0]
        address = " + ".join([load.tensor.name, *parts])
        if shape is not None:
            address = self.writer.broadcast(address, shape)
        elif mask and not load.guard.indices <= sizes.indices_of(load.at[0]):
            address += f" + tl.where({mask}, 0, 0)"  # Gives the addresses the mask's shape.
        return address, mask

    def _spans(self, atom: sizes.Atom) -> bool:
        return not atom.indices.isdisjoint(self._masks)

    def load(
        self, load: ex.Load, shape: Sequence[int] | None = None, summed: Sequence[Index] = ()
    ) -> str:
        """The elements in the type that they are stored in.

        Past the end of a `summed` variable they are zero, even if the address does not depend on
        it, as with an axis of one element.
        """
        address, mask = self._access(load, shape, summed)
        other = 0.0 if load.tensor in self.writer.retyped else 0
        return self.writer.let(
            f"tl.load({address}{f', mask={mask}, other={other}' if mask else ''})", "loaded"
        )

    def store(self, place: ex.Load, value: Expr, shape: Sequence[int]) -> None:
        """Masked along every side. An axis of one element is not in the address, but is padded."""
        result = f"{self.value(value)}.to({type_name(stored(place.tensor.dtype))})"
        address, mask = self._access(place, shape, tuple(self._masks))
        self.writer.line(f"tl.store({address}, {result}, mask={mask})")

    def _checked(self, node: ex.Checked) -> str:
        let, given, extent = self.writer.let, self._values[node.value], self.size(node.extent)
        outside = let(f"({given} < -{extent}) | ({given} >= {extent})", "outside")
        faulty = let(
            " & ".join([outside, self._values[node.guard], *self.existing(frozenset(self._masks))]),
            "faulty",
        )
        zeros = let(f"tl.where({faulty}, 0, 0).to(tl.int64)")
        record = let(f"{self.size(node.site)}.to(tl.pointer_type(tl.int64)) + {zeros}", "record")
        self.writer.line(f"tl.store({record} + {Fault.INDEX:d}, {zeros} + {given}, mask={faulty})")
        self.writer.line(
            f"tl.store({record} + {Fault.EXTENT_PLUS_ONE:d}, {zeros} + {extent} + 1, mask={faulty})"
        )
        return f"tl.where({outside}, 0, tl.where({given} < 0, {given} + {extent}, {given}))"


def _needs_no_data(load: ex.Load) -> bool:
    return not any(isinstance(x, ex.Load | ex.Accumulator) for x in postorder(load.children))


def _constant(node: ex.Const) -> str:
    name = type_name(node.dtype)
    if node.dtype.is_float and not (math.isfinite(node.value) and node.value):
        bits = node.array.view(f"i{node.dtype.itemsize}").item()
        return f"tl.full((), {bits}, tl.int{node.dtype.bits}).to({name}, bitcast=True)"
    return f"tl.full((), {node.value + 0!r}, {name})"
