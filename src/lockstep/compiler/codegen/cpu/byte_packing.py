"""The rounding of floats to bytes with AVX2's packing instructions, which saturate."""

from __future__ import annotations

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I8, I32, Function, Type, Value
from lockstep.dtypes import DType

PACKED_LANES = 16, 32
_FLOATS, _WORDS = 8, Type("i16", 16)
# Each half of a register is packed by itself.
_QUARTETS_IN_ORDER = 0, 4, 1, 5, 2, 6, 3, 7


def packed_codes(function: Function, steps: Value, zero: int) -> Value:
    """`rint(steps) + zero`, saturated. NaN gives 0, as it converts to the lowest integer."""
    lanes = steps.type.lanes
    capped = function.minimum(DType.UINT8.limits[1], steps)
    parts = (
        function.shuffle(capped, capped, range(x, x + _FLOATS)) for x in range(0, lanes, _FLOATS)
    )
    integers = [function.call(I32.times(_FLOATS), "llvm.x86.avx.cvt.ps2dq.256", x) for x in parts]
    words = [
        function.call(_WORDS, "llvm.x86.avx2.packssdw", *pair) + llvm.constant(_WORDS, zero)
        for pair in zip(integers[::2], integers[1::2], strict=True)
    ]
    codes = function.call(I8.times(32), "llvm.x86.avx2.packuswb", words[0], words[-1])
    quartets = function.reinterpret(codes, I32.times(_FLOATS))
    in_order = function.shuffle(quartets, quartets, _QUARTETS_IN_ORDER[: lanes // 4])
    return function.reinterpret(in_order, I8.times(lanes))
