"""Separates a kernel from its buffers and sizes, so that equal kernels compile once."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Atom, Computed, Index, Monomial, Operation, Size, Symbol
from lockstep.compiler.ir.traversal import postorder
from lockstep.compiler.schedule.addressing import flat_buffer
from lockstep.compiler.schedule.kernels import Kernel, map_axes, map_expressions

_parameter_buffer = functools.cache(flat_buffer)


@dataclass(frozen=True)
class Template:
    """A kernel whose only tensors are `buffers` and whose only symbols are `sizes`.

    `weights` are constant buffers that are worth fetching ahead, each with its number of elements.
    The `unaligned` buffers may start anywhere.
    """

    kernel: Kernel
    buffers: tuple[Tensor, ...]
    sizes: tuple[Symbol, ...]
    precision: str
    weights: tuple[tuple[Tensor, int], ...]
    unaligned: tuple[Tensor, ...]


@dataclass(frozen=True)
class Instance:
    """A template with the values of its parameters.

    One that only `copies` a buffer is skipped in a run that gives its output the same address.
    """

    template: Template
    buffers: tuple[Tensor, ...]
    sizes: tuple[Size, ...]
    origins: frozenset[int]
    copies: Tensor | None = None
    chosen: Size = 1

    @property
    def output(self) -> Tensor:
        return self.buffers[self.template.buffers.index(self.template.kernel.output)]

    @property
    def outputs(self) -> set[Tensor]:
        return {self.buffers[self.template.buffers.index(x)] for x in self.template.kernel.outputs}

    def size_of(self, size: Size) -> Size:
        """A size of the template, in the segment's own symbols."""
        return sizes.substitute(size, dict(zip(self.template.sizes, self.sizes, strict=True)))


def parameterize(
    kernel: Kernel, precision: str, constants: Mapping[Tensor, int], unaligned: Collection[Tensor]
) -> Instance:
    """Splits a kernel into a template and its arguments.

    Of the `constants`, tables that data picks a few rows from are no `weights`.
    """
    names = _Parameters()
    general = map_expressions(map_axes(replace(kernel, chosen=1), names.index), names.expression)
    streamed = {x.tensor for x in kernel.reads() if not x.computed} if constants else set()
    weights = tuple(
        (parameter, constants[buffer])
        for buffer, parameter in names.buffers.items()
        if buffer in constants and buffer in streamed
    )
    template = Template(
        kernel=general,
        buffers=tuple(names.buffers.values()),
        sizes=tuple(names.sizes.values()),
        precision=precision,
        weights=weights,
        unaligned=tuple(x for buffer, x in names.buffers.items() if buffer in unaligned),
    )
    arguments = tuple(names.buffers), tuple(names.sizes)
    return Instance(template, *arguments, kernel.origins, chosen=kernel.chosen)


class _Parameters:
    """Names each buffer, stride and extent. Constant factors stay, as they show alignment."""

    def __init__(self) -> None:
        self.buffers: dict[Tensor, Tensor] = {}
        self.sizes: dict[Size, Symbol] = {}
        self._expressions: dict[Expr, Expr] = {}

    def index(self, index: Index) -> Index:
        return Index(index.name, self._invariant(index.extent, is_extent=True))

    def expression(self, root: Expr) -> Expr:
        for node in postorder([root], skip=self._expressions.__contains__):
            self._expressions[node] = self._node(node)
        return self._expressions[root]

    def _node(self, node: Expr) -> Expr:
        operands = tuple(self._expressions[operand] for operand in node.operands)
        own = tuple(map(self._size, node.sizes))
        match node:
            case ex.Load():
                name = f"buffer{len(self.buffers)}"
                buffer = self.buffers.setdefault(
                    node.tensor, _parameter_buffer(name, node.tensor.dtype)
                )
                return ex.Load(buffer, own, operands[0])
            case ex.Fold():
                return ex.Fold(node.operation, tuple(map(self.index, node.over)), operands[0])
            case ex.Checked():
                return ex.Checked(operands[0], own[0], operands[1], own[1])
            case ex.SizeValue():
                return ex.scalar(own[0], node.dtype)
            case ex.Apply():
                return ex.Apply(node.name, node.dtype, operands)
        return node

    def _size(self, size: Size) -> Size:
        factors: dict[Monomial, list[tuple[Monomial, int]]] = defaultdict(list)
        for monomial, coefficient in sizes.terms_of(size):
            varying = tuple(atom for atom in monomial if _varies(atom))
            factors[varying].append((tuple(x for x in monomial if x not in varying), coefficient))
        ordered = sorted(
            factors, key=lambda varying: [getattr(atom, "name", "") for atom in varying]
        )
        return sizes.total(
            self._invariant(sizes.from_terms(factors[varying]))
            * sizes.product(map(self._atom, varying))
            for varying in ordered
        )

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Index):
            return self.index(atom)
        if isinstance(atom, Computed):
            return Computed(self.expression(atom.value), atom.low)
        assert isinstance(atom, Operation)
        return Operation(atom.name, self._size(atom.left), self._size(atom.right))

    def _invariant(self, size: Size, *, is_extent: bool = False) -> Size:
        if isinstance(size, int):
            return size
        factor = sizes.content(size) * (-1 if size.terms[0][1] < 0 and not is_extent else 1)
        value = sizes.from_terms((monomial, number // factor) for monomial, number in size.terms)
        if value not in self.sizes:
            lowest = 0 if is_extent or sizes.low(value) >= 0 else sizes.INT64_MIN
            self.sizes[value] = Symbol(f"size{len(self.sizes)}", lowest, sizes.INT64_MAX)
        return self.sizes[value] * factor


def _varies(atom: Atom) -> bool:
    """Whether only the kernel can evaluate this, because it needs a loop variable or memory."""
    computed = [leaf.value for leaf in atom.leaves if isinstance(leaf, Computed)]
    of_kernel = ex.Load | ex.Checked | ex.Accumulator
    return bool(atom.indices) or any(isinstance(node, of_kernel) for node in postorder(computed))
