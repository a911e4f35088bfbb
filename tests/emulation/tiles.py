"""The part of Triton's language that lockstep generates, in NumPy, one block after another.

It also refuses what a GPU would let pass: an access outside all memory, and two different values
stored to one place.
"""

import contextlib
import dataclasses
import functools
import re
import types

import ml_dtypes
import numpy as np

from emulation.warps import gluon_names
from lockstep.compiler.ir.scalar_ops import evaluate_op
from lockstep.dtypes import DType

_TYPES = {
    **{
        f"{kind}{bits}": np.dtype(f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "int1": np.dtype(bool),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float8": np.dtype(ml_dtypes.float8_e4m3fn),
}
_SHORT_NAMES = {"fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
# A tensor map is followed by the two extents and the two strides of its matrix.
_AFTER_A_MAP = 4
_TF32_BITS, _HALF_TF32_PLACE = -1 << 13, 1 << 12


def _type_named(short_name):
    kind, bits = re.search(r"(fp|bf|i|u)(\d+)", short_name).groups()
    return _TYPES[_SHORT_NAMES[kind] + bits]


def boxes_in(text):
    """The type and the tile's shape of each matrix that the copy engine reads."""
    found = re.findall(r"tensordesc<(\w+)\[(\d+), (\d+)\]", text)
    return [(_type_named(kind), (int(rows), int(columns))) for kind, rows, columns in found]


class Tile(np.ndarray):
    def to(self, kind, bitcast=False):
        if callable(kind):
            return kind(int(self))
        return self.view(kind) if bitcast else self.astype(kind)

    def __mod__(self, divisor):
        return np.fmod(self, divisor)

    def __floordiv__(self, divisor):
        return np.floor_divide(self - np.fmod(self, divisor), divisor)


def tile(values, kind=None):
    if kind is None and type(values) in (int, float):
        kind = np.int32 if isinstance(values, int) else np.float32
    return np.asarray(values, kind).view(Tile)


@dataclasses.dataclass
class Pointer:
    """`memory` goes from a buffer's start to the end of its allocation."""

    memory: np.ndarray
    offsets: np.ndarray | int = 0
    may_race: bool = False

    def __add__(self, steps):
        return dataclasses.replace(self, offsets=np.asarray(steps, np.int64) + self.offsets)

    def spread(self, shape):
        return dataclasses.replace(self, offsets=np.broadcast_to(self.offsets, shape))

    def to(self, kind):
        return tile(self.memory.ctypes.data + self.offsets * self.memory.itemsize, kind)

    def places(self, mask):
        offsets = np.asarray(self.offsets)
        mask = np.broadcast_to(True if mask is None else mask, offsets.shape)
        assert (offsets[mask] >= 0).all(), "an access before its buffer"
        return offsets[mask], mask


@dataclasses.dataclass
class Descriptor:
    matrix: np.ndarray
    box: tuple[int, int]

    @property
    def dtype(self):
        return self.matrix.dtype

    def load(self, corner):
        (top, left), whole = map(int, corner), np.zeros(self.box, self.matrix.dtype)
        part = self.matrix[top : top + self.box[0], left : left + self.box[1]]
        whole[: len(part), : part.shape[1]] = part
        return tile(whole)

    def store(self, corner, whole):
        top, left = map(int, corner)
        part = self.matrix[top : top + self.box[0], left : left + self.box[1]]
        part[...] = whole[: len(part), : part.shape[1]]


def _store(pointer, values, mask=None):
    places, mask = pointer.places(mask)
    values = np.broadcast_to(values, mask.shape)[mask].astype(pointer.memory.dtype)
    pointer.memory[places] = values
    are_kept = pointer.memory[places].tobytes() == values.tobytes()
    assert are_kept or pointer.may_race, "different values are stored to one place"


def _load(pointer, mask=None, other=0, cache_modifier=""):
    assert other == 0, "Triton 3.6 spreads the sign of any other constant over a vector"
    places, mask = pointer.places(mask)
    values = np.full(mask.shape, other, pointer.memory.dtype)
    values[mask] = pointer.memory[places]
    return tile(values)


def _dot(left, right, addend=None, input_precision=None, out_dtype=None):
    if out_dtype == np.int32:
        assert left.dtype == right.dtype == np.int8
        # The worker makes the left operand unsigned.
        return (left.view(np.uint8).astype(np.int64) @ right + addend).astype(np.int32)
    if input_precision == "tf32":
        left, right = ((x.view(np.int32) & _TF32_BITS).view(np.float32) for x in (left, right))
    sums = left.astype(np.float64) @ right.astype(np.float64)
    return (sums if addend is None else sums + addend).astype(np.float32)


def _rounded_to_tf32(x):
    bits = (x.view(np.int32) + _HALF_TF32_PLACE) & _TF32_BITS
    return tile(np.where(np.isfinite(x), bits.view(np.float32), x))


def _flushed(x):
    return tile(np.where(abs(x) < np.finfo(np.float32).tiny, x * 0, x))


def _fma(left, right, addend):
    return tile(np.longdouble(1) * left * right + addend, np.result_type(left, right, addend))


def _where(test, chosen, other):
    return tile(np.where(test, tile(chosen) if type(chosen) is type(other) else chosen, other))


def _packed(text, values):
    name = "nearest_e4m3" if "e4m3" in text else "nearest_byte"
    return tile(evaluate_op(name, DType.UINT8, [np.asarray(values)]))


def _decoded_pair(text, word, selector, mask, origin, scale):
    high_bytes = int(re.search(r"0x\w+", text).group(), 16)
    eight_bytes = word.view(np.uint32).astype(np.int64) | high_bytes << 32
    halves = []
    for half in range(2):
        low, high = (eight_bytes >> 8 * (selector >> 8 * half + x & 7) & 0xFF for x in (0, 4))
        codes, zero = (
            x.astype(np.uint16).view(np.float16)
            for x in ((low | high << 8) & mask >> 16 * half, origin >> 16 * half)
        )
        halves.append((codes - zero) * scale)
    return halves


def _added_to_both_halves(pairs, addend):
    sums = pairs[..., None].view(np.float16) + addend[..., None]
    return sums.view(np.int32)[..., 0]


def _broadcast(x, shape):
    return x.spread(shape) if isinstance(x, Pointer) else tile(np.broadcast_to(x, shape))


_INSTRUCTIONS = {
    "cvt": _rounded_to_tf32,
    "mov": lambda x: x,
    "ex2": lambda x: _flushed(np.exp2(x)),
    "rcp": lambda x: _flushed(1 / _flushed(x)),
}
_FUNCTIONS = {
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "sqrt", "reshape", "sum")},
    "sqrt_rn": np.sqrt,
    "div_rn": np.divide,
    "permute": np.transpose,
    "minimum": lambda x, y: np.fmin(tile(x), y),
    "maximum": lambda x, y: np.fmax(tile(x), y),
    "max": lambda x, axis=None: tile(np.fmax.reduce(x, axis)),
    "min": lambda x, axis=None: tile(np.fmin.reduce(x, axis)),
    "cast": lambda x, kind: tile(x).to(kind),
    "arange": lambda start, stop: tile(np.arange(start, stop), np.int32),
    "range": lambda *bounds: map(tile, range(*map(int, bounds))),
    "zeros": lambda shape, kind: tile(np.zeros(shape, kind)),
    "full": lambda shape, value, kind: tile(np.full(shape, value, kind)),
    "split": lambda x: (x[..., 0], x[..., 1]),
    "join": lambda x, y: tile(np.stack([x, y], axis=-1)),
    "broadcast_to": _broadcast,
    "load": _load,
    "store": _store,
    "dot": _dot,
    "fma": _fma,
    "where": _where,
}


class _AtTheBarrier(Exception):
    pass


class Kernel:
    """`memory_at` gives the array of a type from an address on."""

    def __init__(self, text, memory_at):
        language = types.SimpleNamespace(
            **_TYPES,
            **_FUNCTIONS,
            program_id=lambda axis: tile(self._block),
            num_programs=lambda axis: tile(self._blocks),
            inline_asm_elementwise=self._instruction,
            # Only the record of a bad index is reached in this way, and any one of those will do.
            pointer_type=lambda kind: lambda at: Pointer(memory_at(at, kind), may_race=True),
        )
        names = {"tl": language, "libdevice": np}
        if "@gluon.jit" in text:
            names |= gluon_names(language, tile)
        exec(re.sub(r"(?m)^(import|from|@).*", "", text), names)
        self._signature, self._aligned = names["SIGNATURE"], names["ALIGNED"]
        self._function, self._memory_at = names[re.findall(r"def (\w+)", text)[-1]], memory_at
        self._has_barrier = "barrier.cluster" in text

    def prepare(self, blocks, threads, read_argument):
        """A function that runs the kernel, with the values that its arguments have now."""
        kinds = enumerate(self._signature.values())
        arguments = [self._argument(x, i in self._aligned, read_argument) for i, x in kinds]
        return functools.partial(self._run, blocks, arguments)

    def _argument(self, kind, is_aligned, read_argument):
        words = read_argument()
        assert not is_aligned or words[0] % 16 == 0, "a misaligned buffer"
        if kind == "i64":
            return tile(words[0], np.int64)
        if kind.startswith("*"):
            return Pointer(self._memory_at(words[0], _type_named(kind)))
        ((element, box),), (address, rows, columns, row_bytes) = boxes_in(kind), words[:4]
        for _ in range(_AFTER_A_MAP):
            read_argument()
        memory, strides = self._memory_at(address, element), (row_bytes, element.itemsize)
        return Descriptor(np.ndarray((rows, columns), element, memory, strides=strides), box)

    def _run(self, blocks, arguments):
        """With a barrier, all blocks first run up to it, and then once more to their end."""
        self._blocks = blocks
        for stops in (True, False) if self._has_barrier else (False,):
            for block in reversed(range(blocks)):
                self._stops, self._block = stops, block
                with contextlib.suppress(_AtTheBarrier), np.errstate(all="ignore"):
                    self._function(*arguments)

    def _instruction(self, text, constraints, operands, *_):
        if text.startswith("barrier") and self._stops:
            raise _AtTheBarrier
        if "prmt" in text:
            return _decoded_pair(text, *operands)
        if "add.rn.f16x2" in text:
            return _added_to_both_halves(*operands)
        if text.startswith("{"):
            return _packed(text, *operands)
        function = _INSTRUCTIONS.get(text.partition(".")[0])
        return function and function(*operands)
