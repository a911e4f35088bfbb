"""Interpreters that tell which nodes `fp16` must keep in float32, and what its rounding costs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.interpreter import Interpreter
from lockstep.dtypes import Array, DType

# A quarter of float16's range, since other inputs will give larger values than the sample does.
LARGEST_SAFE = 65504.0 / 4

_Product = prim.MatMul | prim.BlockMatMul | prim.Conv | prim.Attention


def _is_convolution(primitive: prim.Compute) -> bool:
    is_depthwise = isinstance(primitive, prim.Reduce) and primitive.is_convolution
    return is_depthwise or isinstance(primitive, prim.Conv)


def _is_large(values: Array) -> bool:
    """Whether float16 would overflow, or nearly. Infinities do not count, as it has them too."""
    if values.dtype != np.float32:
        return False
    sizes = np.abs(values)
    return bool(np.any((sizes > LARGEST_SAFE) & (sizes < np.inf)))


@dataclass(eq=False, kw_only=True)
class OverflowFinder(Interpreter):
    """Adds to `found` the labels of the nodes where the mode would narrow a large value.

    The mode narrows what a product reads and what a convolution writes. Fusion may put a map on
    either side of that place, so maps pass on both properties. Other large values, such as masks,
    are never narrowed.
    """

    found: set[str]
    _may_show_large: set[Tensor] = field(default_factory=set)
    _after_convolution: set[Tensor] = field(default_factory=set)

    def compute(self, primitive: prim.Compute) -> Array:
        result, inputs = super().compute(primitive), primitive.inputs
        is_map, is_product = isinstance(primitive, prim.Map), isinstance(primitive, _Product)
        if _is_convolution(primitive) or (is_map and self._after_convolution & set(inputs)):
            self._after_convolution.add(primitive.output)
        sources = [x for x in inputs if x.size != 1 and x.dtype is DType.FLOAT32]
        reads_large = (is_product or (is_map and len(sources) == 1)) and any(
            x in self._may_show_large or _is_large(self._read(x))
            for x in (inputs if is_product else sources)
        )
        if reads_large and is_map:
            self._may_show_large.add(primitive.output)
        writes_large = primitive.output in self._after_convolution and _is_large(result)
        if writes_large or (reads_large and is_product):
            self.found.update(self.labels[origin] for origin in primitive.origins)
        return result


@dataclass(eq=False, kw_only=True)
class HalfRounder(Interpreter):
    """An interpreter that rounds about where `fp16` does, except in the `wide` nodes."""

    wide: Collection[str]
    _is_rounding: bool = False

    def compute(self, primitive: prim.Compute) -> Array:
        is_wide = any(self.labels[origin] in self.wide for origin in primitive.origins)
        self._is_rounding = isinstance(primitive, _Product) and not is_wide
        result = super().compute(primitive)
        is_narrow = _is_convolution(primitive) and not is_wide
        self._is_rounding = False
        return _rounded(result) if is_narrow else result

    def _read(self, tensor: Tensor) -> Array:
        values = super()._read(tensor)
        return _rounded(values) if self._is_rounding else values


def _rounded(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return (
            values.astype(np.float16).astype(np.float32) if values.dtype == np.float32 else values
        )
