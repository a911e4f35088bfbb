"""Lets a norm store its values a second time, quantized, which spares a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import traversal
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.schedule.kernels import Kernel, LoopKernel, QuantizingKernel
from lockstep.dtypes import DType


def with_side_codes(kernels: Sequence[Kernel], ledger: Ledger) -> list[Kernel]:
    """A transformer needs both: the codes for a product, and the values as its residual."""
    merged: list[Kernel] = []
    for kernel in kernels:
        both = _merged(merged[-1], kernel) if merged else None
        if both is not None and ledger.allow("side_codes", both.origins):
            merged[-1] = both
        else:
            merged.append(kernel)
    return merged


def _merged(norm: Kernel, reader: Kernel) -> QuantizingKernel | None:
    if type(norm) is not LoopKernel or not isinstance(reader, LoopKernel):
        return None
    is_norm = norm.folds and norm.inner and norm.output.dtype is DType.FLOAT32
    is_alike = reader.output.shape == norm.output.shape and reader.target.at == norm.target.at
    variables = [x for x in reader.reads() if x.tensor.data is None]
    is_quantizer = reader.output.dtype.bits == 8 and variables == [norm.place] and not reader.folds
    if not (is_norm and is_alike and is_quantizer):
        return None
    code = traversal.replace(reader.value, {norm.place: ex.Accumulator(DType.FLOAT32)})
    norm = replace(norm, origins=norm.origins | reader.origins)
    return QuantizingKernel(**vars(norm), code_place=reader.place, code=code)
