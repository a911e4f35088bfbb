"""Shape inference for a model's outputs, which reports only what holds in every variant."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from lockstep.compiler.frontend.model import Model, Node
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.primitives import Condition, all_primitives
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.assumptions import Fork, Undecided, symbols_in
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.walk import Context, Lowered, Walk
from lockstep.dtypes import DType
from lockstep.errors import LockstepError
from lockstep.program.signature import Port, Signature, dimension_symbol, rank_symbol

Dimensions: TypeAlias = "tuple[int | str | None, ...]"


def inferred_signature(model: Model, lowered: Lowered, hints: Mapping[str, int]) -> Signature:
    """The model's signature, with the declared types and shapes of its outputs completed.

    A size in `lowered` may rest on a guard. If that variant shows something new, it is confirmed
    by a second lowering that assumes nothing.
    """
    signature = model.signature
    if lowered.graph.outputs:
        completed = _completed(signature, lowered.graph.outputs)
        if completed == signature or (not hints and _covers_every_run(lowered)):
            return completed
    return _completed(signature, _GuardlessWalk(model).outputs())


def _covers_every_run(lowered: Lowered) -> bool:
    steps = all_primitives(lowered.graph)
    has_guard = any(isinstance(step, Condition) and step.message is None for step in steps)
    return not has_guard and all(tensor is not None for tensor in lowered.inputs)


def _completed(signature: Signature, outputs: Sequence[Tensor | None]) -> Signature:
    names: dict[Size, str] = {
        sizes.extent_symbol(dimension_symbol(position, axis)): name
        for position, port in enumerate(signature.inputs)
        for axis, name in enumerate(port.type.shape or ())
        if isinstance(name, str)
    }

    def complete(port: Port, tensor: Tensor | None) -> Port:
        if tensor is None or port.type.kind != "tensor" or tensor.dtype is DType.OBJECT:
            return port
        inferred = tuple(x if isinstance(x, int) else names.get(x) for x in tensor.shape)
        shape, dtype = _merged(port.type.shape, inferred), port.type.dtype or tensor.dtype
        return replace(port, type=replace(port.type, dtype=dtype, shape=shape))

    ports = zip(signature.outputs, outputs, strict=True)
    return replace(signature, outputs=tuple(complete(port, tensor) for port, tensor in ports))


def _merged(declared: Dimensions | None, inferred: Dimensions) -> Dimensions:
    """A declared shape, completed by the inferred one.

    A number beats a name, and a declared name an input's. A disproved declaration is dropped.
    """
    if declared is None or len(declared) != len(inferred):
        return inferred
    pairs = list(zip(declared, inferred, strict=True))
    if any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in pairs):
        return inferred
    return tuple(y if isinstance(y, int) or x is None else x for x, y in pairs)


class _GuardlessBuilder(Builder):
    """A builder that assumes nothing: it lowers a choice both ways, or gives up on it.

    `is_partial` says that a branch did that.
    """

    is_partial = False

    def varies(self, *values: Operand) -> bool:
        return any(symbols_in(ex.scalar(value)) for value in values)

    def assume(self, usual: Expr) -> bool:
        if self._settled(usual) is None and self.forkable is self.scope:
            raise Fork(usual)
        return self.guard(usual)

    def guard(self, usual: Expr) -> bool:
        if (settled := self._settled(usual)) is None:
            raise Undecided
        return settled

    def with_shallow_shape(self, x: Tensor) -> Tensor:
        """`x`, with a symbol for each extent that is no polynomial, since none is ever reported."""
        renamed = self.scope.renamed
        for extent in x.shape:
            is_plain = all(isinstance(atom, sizes.Symbol) for atom in sizes.atoms_of(extent))
            if not is_plain and extent not in renamed:
                renamed[extent] = self.symbol(role="d")
        shape = tuple(renamed.get(extent, extent) for extent in x.shape)
        return super().with_shallow_shape(x if shape == x.shape else self.tensor(x.dtype, shape))

    def fail(self, reason: Exception) -> None:
        # Behind a check that always fails, nothing is left to find out.
        last = self.scope.primitives[-1] if self.scope.primitives else None
        is_dead_end = isinstance(last, Condition) and last.holds is ex.FALSE
        self.is_partial |= isinstance(reason, Undecided) and not is_dead_end
        super().fail(reason)


class _GuardlessWalk(Walk):
    """A walk in which a value that needs a guard is unknown, as is all that depends on it."""

    builder: _GuardlessBuilder

    def __init__(self, model: Model) -> None:
        super().__init__(model, {})
        # An input with a default counts as fed, since a run may replace the default.
        ranks = {
            rank_symbol(position): len(port.type.shape)
            for position, port in enumerate(model.body.inputs)
            if port.has_default and port.type.shape is not None
        }
        self.builder = _GuardlessBuilder(model.labels, ranks)

    def outputs(self) -> list[Tensor | None]:
        body = self._model.body
        context = Context(ChainMap(), self._model.opsets, {}, depth=1)
        names = context.names
        names.update({name: self.builder.constant(x) for name, x in body.initializers.items()})
        for position, port in enumerate(body.inputs):
            is_ranked = port.type.kind != "tensor" or port.type.shape is not None
            names[port.name] = self._input(position, port, {}) if is_ranked else None
        for node in body.nodes:
            names.update(
                zip(filter(None, node.outputs), self._results(node, context), strict=False)
            )
        return [names.get(port.name) for port in body.outputs]

    def _results(self, node: Node, context: Context) -> Sequence[Tensor]:
        read = [*filter(None, node.inputs), *(x for body in node.bodies for x in body.captured)]
        if any(context.names.get(name) is None for name in read):
            return ()
        self.builder.is_partial = False
        try:
            results = self._node(node, context)
        except (LockstepError, Undecided, RecursionError):
            return ()
        return () if self.builder.is_partial else results
