"""The primitives that every operator is lowered to, and the graph that holds them.

Bodies are written over the canonical loop variables: `loop_indices(output.shape)` for the
output's axes, and `loop_indices(extents, "r")` for further ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lockstep.compiler.ir.block_matrix import BlockMatrix
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Index, Shape, Size, Symbol, Symbolic, loop_indices
from lockstep.compiler.ir.traversal import tensors_in, values_in

# The keys in a row of a `Sort` or a `Suppress`, whose kernels count positions in 32 bits.
MOST_SORTED = (1 << 31) - 1
COMPACTED_CHUNK = 1024
# The rows of the state of a `Recurrence`, which a warp holds in its registers.
DEEPEST_STATE = 1024


@dataclass(frozen=True, eq=False)
class Primitive:
    """One step of a graph. `origins` are the positions of its nodes in `Model.labels`."""

    origins: frozenset[int] = field(default=frozenset(), kw_only=True)

    @property
    def operands(self) -> list[Tensor]:
        """The tensors that it reads and that are fields of its own."""
        return [x for x in self._members() if isinstance(x, Tensor)]

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        """Its operands, then the tensors that its expressions load and its subgraphs capture."""
        loaded = tensors_in(*[x for x in self._members() if isinstance(x, Expr)])
        return self.operands + loaded + [x for graph in subgraphs(self) for x in graph.captured()]

    @property
    def outputs(self) -> list[Tensor]:
        return []

    @functools.cached_property
    def expressions(self) -> list[Expr]:
        """All that it and its subgraphs evaluate, with the sizes as expressions."""
        own = [x.extent if isinstance(x, Index) else x for x in self._members()]
        extents = [x for x in own if isinstance(x, Symbolic)]
        extents += [n for x in self.outputs for n in x.shape if isinstance(n, Symbolic)]
        inner = [x for graph in subgraphs(self) for y in graph.primitives for x in y.expressions]
        return [*(x for x in own if isinstance(x, Expr)), *values_in(extents), *inner]

    def _members(self) -> Iterator[object]:
        for name in self.__dataclass_fields__:
            if name not in ("output", "results", "reuses"):
                value = getattr(self, name)
                yield from value if isinstance(value, tuple) else [value]


@dataclass(frozen=True, eq=False)
class Compute(Primitive):
    """A primitive that becomes generated code. It defines one tensor."""

    output: Tensor

    @property
    def outputs(self) -> list[Tensor]:
        return [self.output]


@dataclass(frozen=True, eq=False)
class Map(Compute):
    """An elementwise computation or a view: `output[i] = body(i)`."""

    body: Expr


@dataclass(frozen=True, eq=False)
class Reduce(Compute):
    """`output[i]` is `body(i, r)` combined by `operation` over all `r` within `extents`.

    Narrow modes store the result of one that `is_convolution` as they store that of a `Conv`.
    """

    operation: str
    extents: Shape
    body: Expr
    is_convolution: bool = False

    @property
    def over(self) -> Shape:
        return loop_indices(self.extents, "r")


@dataclass(frozen=True, eq=False)
class MatMul(Compute):
    """A batched matrix product, of `[..., M, K]` and `[..., K, N]`.

    Ranks are equal, and a leading axis of 1 is broadcast.
    """

    left: Tensor
    right: Tensor


@dataclass(frozen=True, eq=False)
class BlockMatMul(Compute):
    """`[..., K]` times the transpose of block-quantized weights `[N, K]`.

    If it `quantizes_left`, each block of `left` is first rounded as `with_quantized_blocks` does.
    With `chosen`, the weights are a stack of matrices, and that has one's number for each position
    along the first axis.
    """

    left: Tensor
    weights: BlockMatrix
    quantizes_left: bool = False
    chosen: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Conv(Compute):
    """A convolution of `[N, C, ...]` with weights `[M, C / groups, ...]` of fixed shape.

    `pads` pixels of `fill` precede each spatial axis, and as many follow as the output needs.
    """

    image: Tensor
    weights: Tensor
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape
    groups: int
    fill: int = 0


@dataclass(frozen=True, eq=False)
class Attention(Compute):
    """`softmax(score(query @ key)) @ value`, with operands shaped as those of `MatMul`.

    `score` is a body over `scores_shape`, in which an `Accumulator` stands for the product.
    If it `clears_nan`, zeros take the place of weights that are NaN. If it `allows_empty_rows`,
    a row whose scores are all minus infinity has weights of zero, and any other NaN stays.
    A `sink` is one more score of each row, whose value is zero. Outside a row's `span` of keys the
    scores are minus infinity and the values need not be read, and past the last span must not be.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    score: Expr
    clears_nan: bool = False
    allows_empty_rows: bool = False
    sink: Expr | None = None
    span: tuple[Expr, Expr] | None = None

    @property
    def scores_shape(self) -> Shape:
        return (*self.output.shape[:-1], self.key.shape[-1])


@dataclass(frozen=True, eq=False)
class Recurrence(Compute):
    """Linear attention in float32, for each batch and head along the two leading axes.

    A state `[K, C]` starts as `initial`. For each token, its rows are scaled by `decay[T, K]`, and
    it gains the outer product of `key[T, K]` and `value[T, C]`. With a `rate[T]` it follows the
    delta rule: `rate * (value - key @ state)` takes the value's place. The output's rows are the
    last state, and then `query[T, Q, K] @ state` after each token.
    """

    initial: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor | None
    rate: Tensor | None


@dataclass(frozen=True, eq=False)
class Eliminate(Compute):
    """Gaussian elimination with partial pivoting, of float64 `matrices` `[N, order, order]`.

    The output is their inverses if it `inverts`, and else their determinants.
    """

    matrices: Tensor
    inverts: bool


@dataclass(frozen=True, eq=False)
class Walk(Compute):
    """A fixed-point iteration: `state = step(i, state)` from `start(i)` on gives `output[i]`.

    Every state must be within the extent of `state`, and every walk must end, as in a tree.
    """

    start: Expr
    state: Index
    step: Expr


@dataclass(frozen=True, eq=False)
class Scan(Compute):
    """The running combination of `source` along `axis`, each element included."""

    operation: str
    source: Tensor
    axis: int


@dataclass(frozen=True, eq=False)
class Sort(Compute):
    """An argsort: the positions of the smallest int32 or int64 `keys` along the last axis, rising.

    Equal keys keep their order. The output's last extent says how many are wanted.
    """

    keys: Tensor


@dataclass(frozen=True, eq=False)
class Compact(Compute):
    """Stream compaction: the positions `r` below `length` at which `holds(r)`, in ascending order.

    `counts` has their number up to the end of each `COMPACTED_CHUNK`.
    """

    length: Size
    holds: Expr
    counts: Tensor


@dataclass(frozen=True, eq=False)
class Suppress(Compute):
    """Non-maximum suppression. The positions of the boxes that each class keeps, then -1.

    `keys` is `[images, classes, N]` and orders the boxes as those of a `Sort` do. A box with the
    largest integer as its key is no candidate. `boxes` is `[images, N, 4]`, with the two lower
    coordinates first. A fifth number, if there is one, stands for the box's area. A box is kept
    unless its intersection over union with one that was kept before exceeds the scalar `overlap`.
    """

    keys: Tensor
    boxes: Tensor
    overlap: Tensor


@dataclass(frozen=True, eq=False)
class Scatter(Compute):
    """A copy of `base` in which, for each `r` in row-major order, `value(r)` is put `at(r)`.

    It is combined with what is there by `operation`, or replaces it if that is None. Updates
    for which `guard(r)` is false are left out. If it `is_injective`, no two have the same target.
    Where the output is given the memory of `reuses`, the rest of that may stand for the base.
    """

    base: Tensor
    extents: Shape
    at: Shape
    value: Expr
    guard: Expr
    operation: str | None
    is_injective: bool = False
    reuses: Tensor | None = None

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        return [self.base, *tensors_in(self.value, self.guard, *values_in(self.at))]


@dataclass(frozen=True, eq=False)
class Condition(Primitive):
    """A predicate on sizes that the primitives after it rely on.

    With a `message` it is a check: if it fails, the run raises the message, with `values` in its
    braces. Without one it is a guard: if it fails, the run needs another variant.
    """

    holds: Expr
    message: str | None = None
    values: Shape = ()


@dataclass(frozen=True, eq=False)
class Barrier(Primitive):
    """A step that the host takes between two runs of kernels.

    Its results bind every extent of theirs that is listed in `binds`.
    """

    results: tuple[Tensor, ...]
    binds: frozenset[Symbol]

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.results)


@dataclass(frozen=True, eq=False)
class ReadBack(Barrier):
    """Binds one symbol to each element of a small int64 tensor."""

    source: Tensor
    symbols: tuple[Symbol, ...]


@dataclass(frozen=True, eq=False)
class Host(Barrier):
    """A function of `lockstep.host`. Its attributes are plain JSON values."""

    function: str
    arguments: tuple[Tensor, ...]
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class If(Barrier):
    """Runs one of two graphs, which have no inputs and may read any tensor before them."""

    condition: Tensor
    branches: tuple[Graph, Graph]


@dataclass(frozen=True, eq=False)
class Loop(Barrier):
    """Runs `body` while `iteration` is below the int64 scalar `trips` and the condition holds.

    The body's inputs are the carried values, and bind the extents in `varying` at each step. Its
    outputs are the next condition (if there is a first `condition`), the next carried values,
    and values to stack. The results are the last carried values, then the stacks.
    """

    trips: Tensor
    condition: Tensor | None
    initial: tuple[Tensor, ...]
    iteration: Symbol
    varying: frozenset[Symbol]
    body: Graph


@dataclass(frozen=True, eq=False)
class Graph:
    """Primitives in an order that can be run. Constants need no primitive."""

    inputs: tuple[Tensor, ...]
    primitives: tuple[Primitive, ...]
    outputs: tuple[Tensor, ...]

    def captured(self) -> list[Tensor]:
        """The tensors that are read here and defined elsewhere, constants included."""
        defined = {*self.inputs, *(x for step in self.primitives for x in step.outputs)}
        read = [*(x for step in self.primitives for x in step.inputs), *self.outputs]
        return [tensor for tensor in dict.fromkeys(read) if tensor not in defined]


def subgraphs(primitive: Primitive) -> tuple[Graph, ...]:
    if isinstance(primitive, If):
        return primitive.branches
    return (primitive.body,) if isinstance(primitive, Loop) else ()


def with_subgraphs(primitive: Primitive, change: Callable[[Graph], Graph]) -> Primitive:
    if isinstance(primitive, If):
        first, second = map(change, primitive.branches)
        return replace(primitive, branches=(first, second))
    if isinstance(primitive, Loop):
        return replace(primitive, body=change(primitive.body))
    return primitive


def all_primitives(graph: Graph) -> Iterator[Primitive]:
    """A graph's primitives, with those of its subgraphs."""
    for primitive in graph.primitives:
        yield primitive
        for inner in subgraphs(primitive):
            yield from all_primitives(inner)


def _decides_sizes(primitive: Primitive) -> bool:
    inner = (step for graph in subgraphs(primitive) for step in all_primitives(graph))
    binds = isinstance(primitive, Barrier) and bool(primitive.binds)
    states = isinstance(primitive, Condition | ReadBack)
    return binds or states or any(isinstance(step, Condition) for step in inner)


def live_primitives(primitives: Iterable[Primitive], outputs: Iterable[Tensor]) -> list[Primitive]:
    """Dead code elimination. Conditions stay, and so does whatever binds a symbol."""
    needed, kept = set(outputs), []
    for primitive in reversed(list(primitives)):
        if _decides_sizes(primitive) or not needed.isdisjoint(primitive.outputs):
            kept.append(primitive)
            needed.update(primitive.inputs)
    return kept[::-1]
