"""Looks a vector of bytes up in a table of 256, with shuffles in place of a load for each lane."""

from __future__ import annotations

from lockstep.compiler.codegen.cpu.shuffles import picked
from lockstep.compiler.codegen.llvm.builder import I8, I32, Function, Type, Value
from lockstep.compiler.ir.byte_tables import ENTRIES
from lockstep.program.target import CpuTarget

_I16 = Type("i16")
# The codes that are looked up at a time.
_LANES = 16


def has_shuffles(target: CpuTarget) -> bool:
    return target.has("avx2")


def looked_up(function: Function, target: CpuTarget, table: Value, codes: Value) -> Value:
    look_up = _by_words if target.has("avx512f") else _by_bytes
    lanes, pieces = codes.type.lanes, []
    for start in range(0, lanes, _LANES):
        picks = [start + lane % (lanes - start) for lane in range(_LANES)]
        pieces.append(look_up(function, table, function.shuffle(codes, codes, picks)))
    return picked(function, pieces, range(lanes))


def _by_words(function: Function, table: Value, codes: Value) -> Value:
    """Two registers hold half of the table, with four entries in each lane."""
    wide = function.convert("zext", codes, I32)
    parts = [function.load(wide.type, table, x) for x in range(0, ENTRIES // 4, _LANES)]
    name, word = "llvm.x86.avx512.vpermi2var.d.512", wide >> 2
    low, high = (function.call(wide.type, name, parts[x], word, parts[x + 1]) for x in (0, 2))
    four = function.select((wide & 128).equals(0), low, high)
    return function.convert("trunc", function.intrinsic("fshr", four, four, wide << 3), I8)


def _by_bytes(function: Function, table: Value, codes: Value) -> Value:
    """A shuffle reads one row of 16 entries in each half of a register. Blends pick the row."""
    twice = function.shuffle(codes, codes, [*range(_LANES)] * 2)
    rows = [function.load(twice.type, table, x) for x in range(0, ENTRIES, 2 * _LANES)]
    found = [function.call(twice.type, "llvm.x86.avx2.pshuf.b", x, twice & 15) for x in rows]
    words = function.reinterpret(twice, _I16.times(_LANES))
    for bit in (5, 6, 7):
        is_set = function.reinterpret(words << 7 - bit, twice.type) < 0
        found = [function.select(is_set, found[x + 1], found[x]) for x in range(0, len(found), 2)]
    even, odd = (function.shuffle(found[0], found[0], range(x, x + _LANES)) for x in (0, _LANES))
    return function.select((codes & 16).equals(0), even, odd)
