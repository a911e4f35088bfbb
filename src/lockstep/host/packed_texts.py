"""Many strings in one buffer, where NumPy works on all of them with no call for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.dtypes import Array

_WORD_BYTES, _MOST_WORDS = 8, 4
# Odd numbers without a pattern in their bits, one for each word of a string.
_MULTIPLIERS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93, 0xA0761D6478BD642F], np.uint64
)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(_WORD_BYTES + 1)], np.uint64)
_SLOTS_FOR_A_STRING = 8


@dataclass(frozen=True)
class PackedTexts:
    """Strings in one buffer of `units`. Each has a zero at its end, and more zeros follow."""

    units: Array
    starts: Array
    ends: Array


def pack_texts(texts: Sequence[str], *, as_characters: bool = False) -> PackedTexts | None:
    """Packs strings as UTF-8, or by character. None if one has a zero or a surrogate."""
    joined, padding = "\0".join(texts), "\0" * _WORD_BYTES * _MOST_WORDS
    is_wide = as_characters and not joined.isascii()
    try:
        encoded = (joined + padding).encode("utf-32-le" if is_wide else "utf-8")
    except UnicodeError:
        return None
    units = np.frombuffer(encoded, "<u4" if is_wide else np.uint8)
    ends = np.flatnonzero(units[: 1 - len(padding)] == 0)
    if len(ends) != len(texts):
        return None
    starts = np.zeros_like(ends)
    np.add(ends[:-1], 1, out=starts[1:])
    return PackedTexts(units, starts, ends)


class TextIndex:
    """A direct-mapped hash table of distinct strings, which finds most of them for a whole batch.

    It leaves out those that are long or that collide. The first string is the empty one.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        packed = pack_texts([text if _is_indexable(text) else "" for text in texts])
        assert packed is not None
        bits = (_SLOTS_FOR_A_STRING * len(texts)).bit_length()
        self._shift, self._table = np.uint64(64 - bits), np.zeros(1 << bits, np.int32)
        self._words = _words_of(packed, _MOST_WORDS)
        self._table[self._slots(self._words)] = np.arange(len(texts))
        # The empty string hashes to this slot, and so do all that it stands in for.
        self._table[0] = 0

    def _slots(self, words: list[Array]) -> Array:
        hashes: Array = words[0] * _MULTIPLIERS[0]
        for word, multiplier in zip(words[1:], _MULTIPLIERS[1:], strict=False):
            hashes += word * multiplier
        hashes >>= self._shift
        return hashes.view(np.int64)

    def find(self, packed: PackedTexts) -> tuple[Array, Array]:
        """A position for each string, and which of those are wrong."""
        words = _words_of(packed, len(self._words))
        positions = self._table.take(self._slots(words)).astype(np.int64)
        is_wrong = np.zeros(len(positions), bool)
        # Both have a word that holds their terminator, so no string passes for its own prefix.
        for word, known in zip(words, self._words, strict=False):
            is_wrong |= known.take(positions) != word
        return positions, np.flatnonzero(is_wrong)


def _is_indexable(text: str) -> bool:
    """What is printable has no zero and no surrogate."""
    return text.isprintable() and len(text.encode()) < _WORD_BYTES * _MOST_WORDS


def _words_of(packed: PackedTexts, most: int) -> list[Array]:
    """Each string's first eight bytes, its next eight and so on, with zeros after its end."""
    lengths, units = packed.ends - packed.starts, packed.units
    words = []
    for number in range(min(int(lengths.max()) // _WORD_BYTES + 1, most)):
        offset = number * _WORD_BYTES
        count = len(units) - offset - _WORD_BYTES + 1
        word = np.ndarray(count, "<u8", units, offset, strides=(1,))[packed.starts]
        word &= _LOW_BYTES.take(lengths - offset, mode="clip")
        words.append(word)
    return words
