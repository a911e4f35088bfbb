"""Masked loads on x86 without mask registers.

AVX2 has no masked load of bytes or halves, and that of floats is microcoded on some processors.
"""

from __future__ import annotations

from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import I64, Function, Value
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_PAGE_BYTES = 4096


def has_slow_masks(target: CpuTarget) -> bool:
    return not (target.has_mask_registers or target.is_arm)


def read_within_a_page(function: Function, dtype: DType, address: Value, mask: Value) -> Value:
    """A masked load as a plain one, which cannot fault on the page of a lane that exists."""
    lanes = mask.type.lanes
    stored = memory.stored_type(dtype).times(lanes)
    copy = function.stack(stored)
    source = function.variable(function.select(function.any_lane(mask), address, copy))
    in_page = function.convert("ptrtoint", source.get(), I64) % _PAGE_BYTES
    with function.when(in_page > _PAGE_BYTES - lanes * dtype.itemsize, is_rare=True):
        function.store(memory.read_stored(function, dtype, address, lanes, mask), copy)
        source.set(copy)
    existing = function.select(mask, function.load(stored, source.get()), 0)
    return memory.decoded(function, dtype, existing)
