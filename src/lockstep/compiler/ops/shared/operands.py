"""Checks on the inputs of operators that work element by element."""

from __future__ import annotations

from collections.abc import Callable

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Operand, Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared.broadcasting import elementwise
from lockstep.dtypes import DType


def require_one_type(*tensors: Tensor) -> None:
    """Checks that tensors have one type. Their expressions cannot tell float16 from float32."""
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise ex.TypeMismatch("its operands must have one type")


def numeric(
    b: Builder, function: Callable[..., Operand], *tensors: Tensor, dtype: DType | None = None
) -> Tensor:
    """`elementwise` for operands of one type that holds numbers or truth values."""
    require_one_type(*tensors)
    if tensors[0].dtype.is_handle:
        raise ex.TypeMismatch(f"it is not defined for {tensors[0].dtype}")
    return elementwise(b, function, *tensors, dtype=dtype)
