"""Intel's matrix unit in plain vector code, so that the kernels around it run on any x86 host."""

import contextlib
import dataclasses
import functools

from lockstep.compiler.codegen.cpu import amx
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32
from lockstep.compiler.schedule.cpu.tiles import AMX_SIDE
from lockstep.dtypes import DType
from lockstep.runtime import processor

NAME = "amx-emulated"
_ROW = I32.times(AMX_SIDE)


def install(monkeypatch):
    """Adds the target `NAME`, as the last choice."""
    targets = processor.runnable_targets()
    plain = targets["avx2"]
    emulated = dataclasses.replace(plain, name=NAME, features=f"{plain.features},+amx-tile")
    monkeypatch.setitem(targets, NAME, emulated)
    monkeypatch.setattr(amx, "Registers", _Registers)
    monkeypatch.setattr(amx, "microkernel", functools.cache(amx.microkernel.__wrapped__))


class _Registers:
    """They lie on the stack."""

    def __init__(self, function):
        self._function, self._memory = function, function.stack(_ROW, 8 * AMX_SIDE)

    def configured(self):
        return contextlib.nullcontext()

    def _row(self, register, number):
        start = (number + register * AMX_SIDE) * AMX_SIDE
        return self._function.offset(self._memory, I32, start)

    def clear(self, register):
        with self._function.loop(0, AMX_SIDE) as row:
            self._function.store(llvm.constant(_ROW, 0), self._row(register, row))

    def load(self, register, address, stride):
        function = self._function
        with function.loop(0, AMX_SIDE) as row:
            source = address + row * stride
            function.store(function.load(_ROW, source), self._row(register, row))

    def store(self, register, address, stride):
        function = self._function
        with function.loop(0, AMX_SIDE) as row:
            destination = address + row * stride
            function.store(function.load(_ROW, self._row(register, row)), destination)

    def multiply(self, instruction, sums, left, right):
        dtype = {"tdpbf16ps": DType.FLOAT32, "tdpbusd": DType.INT32}[instruction]
        function, kind = self._function, llvm.type_of(dtype).times(AMX_SIDE)
        with function.loop(0, AMX_SIDE) as row, function.loop(0, AMX_SIDE) as lane:
            total = function.load(kind, self._row(sums, row))
            group = function.splat(function.load(I32, self._row(left, row), lane), AMX_SIDE)
            weights = function.load(_ROW, self._row(right, lane))
            for pair in (self._floats if dtype.is_float else self._bytes)(group, weights):
                total = function.multiply_add(*pair, total)
            function.store(total, self._row(sums, row))

    def _floats(self, *operands):
        function = self._function
        for half in (("shl", 16), ("and", -1 << 16)):
            bits = [function.binary(half[0], x, half[1]) for x in operands]
            yield [function.convert("bitcast", x, FLOAT) for x in bits]

    def _bytes(self, unsigned, signed):
        function = self._function
        for shift in (0, 8, 16, 24):
            tops = [x << shift for x in (unsigned, signed)]
            yield tops[0] >> 24, function.binary("ashr", tops[1], 24)
