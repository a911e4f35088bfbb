"""What sorts move: a key with its position in the low bits, as one integer.

No two entries of a row are equal, and of equal keys the earlier one is less. So every method of
sorting them gives the same result.
"""

from __future__ import annotations

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, Function, Type, Value
from lockstep.dtypes import DType

_POSITION_BITS = 32


class Entries:
    """Packs signed keys of 32 or 64 bits with their positions. `last` exceeds every entry."""

    def __init__(self, function: Function, key: DType) -> None:
        self._function, self._key_type = function, llvm.type_of(key)
        self.type, self.itemsize = Type(f"i{2 * key.bits}"), 2 * key.itemsize
        self.last = function.constant(self.type, (1 << self.type.bits - 1) - 1)

    def of(self, key: Value, position: Value) -> Value:
        convert = self._function.convert
        upper = convert("sext", key, self.type) << _POSITION_BITS
        return upper | convert("zext", position, self.type)

    def key(self, entry: Value) -> Value:
        return self._function.convert("trunc", entry >> _POSITION_BITS, self._key_type)

    def position(self, entry: Value) -> Value:
        return self._function.convert("zext", self._function.convert("trunc", entry, I32), I64)
