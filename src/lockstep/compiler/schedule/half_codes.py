"""Stores codes as the float16 values that a product reads, which spares a copy."""

from __future__ import annotations

from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.schedule.kernels import LoopKernel, variables
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType


def stored_as_halves(operand: Tensor, drafts: Drafts, origins: frozenset[int]) -> Tensor | None:
    """If the operand is bytes less a constant. Their other readers then add that back."""
    at, definition = loop_indices(operand.shape), drafts.definitions.get(operand)
    value, zero = definition and definition.value, 0
    match value:
        case ex.Apply(name="sub", operands=(minuend, ex.Const() as shift)):
            value, zero = minuend, shift.value
    match value:
        case ex.Apply(name="cast", operands=(ex.Load(tensor=codes, dtype=DType.UINT8) as load,)):
            producer = drafts.definitions.get(codes)
        case _:
            return None
    if producer is None or codes.shape != operand.shape or load is not codes[at]:
        return None

    def restored(halves: Tensor) -> Expr:
        return ex.cast(halves[at] + zero, DType.UINT8)

    if (halves := drafts.copies.get((codes, DType.FLOAT16))) is not None:
        return halves if producer.value is restored(halves) else None
    if not drafts.ledger.allow("half_codes", origins):
        return None
    first = Tensor(f"{codes}.first", codes.dtype, codes.shape)
    halves = Tensor(f"{codes}.halves", DType.FLOAT16, codes.shape)
    kernels = [
        replace(producer, place=first[at]),
        LoopKernel(halves[at], ex.cast(first[at], DType.FLOAT32) - zero, variables(at)),
        LoopKernel(codes[at], restored(halves), variables(at)),
    ]
    position = next(i for i, kernel in enumerate(drafts.kernels) if kernel is producer)
    drafts.kernels[position : position + 1] = kernels
    drafts.definitions.update({kernel.output: kernel for kernel in kernels})
    drafts.copies[codes, DType.FLOAT16] = halves
    return halves
