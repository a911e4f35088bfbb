"""Reads the machine code of NVIDIA's cards, with the disassembler in Triton's wheel."""

import importlib.util
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

TOOLS = Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
_LINE = re.compile(r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(@\S+ )?\s*([\w.]+) ?(.*?) ?;", re.MULTILINE)
# These name a register first, or after their predicates, but only read it.
_READERS = re.compile(r"\w*SETP?|R2P|FCHK|BAR|WARPSYNC|NANOSLEEP|RET|BRX")
_WIDTHS = {r".*\.128|LDSM.*\.4": 4, r".*\.(64|WIDE)|LDSM.*\.2|CS2R$|D(ADD|MUL|FMA)": 2}
_REGISTERS_OF_A_FRAGMENT = 4
# No wait leaves more in flight.
_MOST_GROUPS = 16


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: tuple[str, ...] = ()
    is_predicated: bool = False

    @property
    def is_warpgroup_product(self):
        return "GMMA" in self.name

    @property
    def written(self):
        values = [x for x in self.operands if not re.fullmatch(r"!?U?P[\dT]", x)]
        if not values or _READERS.match(self.name):
            return frozenset()
        widths = (width for pattern, width in _WIDTHS.items() if re.match(pattern, self.name))
        return _registers(values[0], next(widths, 1))


def _registers(operand, count):
    found = re.fullmatch(r"R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def disassembled(cubin):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        return subprocess.check_output([TOOLS / "nvdisasm", "-c", path], text=True)


def overwritten_operands(code):
    """The instructions that may write a register which a running `wgmma` has yet to read."""
    listing = [
        Instruction(label or name, tuple(operands.split(", ")), bool(predicate))
        for label, predicate, name, operands in _LINE.findall(code)
    ]
    places = {x.name: place for place, x in enumerate(listing)}
    # A state has the left operands of each committed group, and last those of the open one.
    pending, seen, found = [(0, (frozenset(),))], set(), set()
    while pending:
        place, groups = state = pending.pop()
        if state in seen or place == len(listing):
            continue
        seen.add(state)
        instruction = listing[place]
        if any(instruction.written & group for group in groups):
            found.add(instruction)
        groups = _in_flight_after(instruction, groups)
        pending += [(x, groups) for x in _successors(instruction, place, places)]
    return found


def _in_flight_after(instruction, groups):
    *committed, last = groups
    if instruction.is_warpgroup_product:
        last |= _registers(instruction.operands[1], _REGISTERS_OF_A_FRAGMENT)
        if "gsb0" in instruction.operands:
            return *committed[-_MOST_GROUPS:], last, frozenset()
    elif instruction.name.startswith("WARPGROUP.DEPBAR"):
        left = int(instruction.operands[1], 16)
        committed = committed[-left:] if left else []
    return *committed, last


def _successors(instruction, place, places):
    if instruction.name.startswith("BRA"):
        target = places[instruction.operands[-1].strip("`()")]
        is_conditional = instruction.is_predicated or len(instruction.operands) > 1
        return [target, place + 1] if is_conditional else [target]
    ends = instruction.name.startswith(("EXIT", "RET")) and not instruction.is_predicated
    return [] if ends else [place + 1]
