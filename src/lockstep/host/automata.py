"""A regular expression as a deterministic automaton, which many strings walk side by side.

A call of RE2 from Python costs ten times a short match. So RE2 only says which characters each
literal or class takes, and Glushkov's construction and the subset construction do the rest.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.packed_texts import PackedTexts

_FLAGS = re.compile(r"(\(\?[is]+\))?")
_COUNT = "0|[1-9][0-9]{0,2}"
_TOKEN = re.compile(
    r"(?P<atom>\[\^?+(?:[^][\\]|\\.)+\]|\\[pP](?:\{\^?\w+\}|[A-Z])|\\x[0-9a-fA-F]{2}"
    r"|\\[dswDSWtnrfv\W]|[^][\\^$|?*+(){}])"
    r"|(?P<group>\((?:\?:|\?P?<\w+>)?)"
    rf"|(?P<repeat>[*+?]|\{{(?P<least>{_COUNT})(?P<comma>,(?P<most>{_COUNT})?)?\}})\??"
    r"|(?P<other>.)",
    re.ASCII | re.DOTALL,
)
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MOST_TOKENS, _MOST_POSITIONS, _MOST_STATES = 400, 512, 1024
_ASCII, _MOST_REMEMBERED = 128, 1 << 16
# The states that a string never leaves, and then the first one.
_REJECTED, _ACCEPTED, _START = range(3)
_STEPS_IN_A_ROUND = 4
# Beyond these, a call of RE2 for each string that is left costs less than more steps.
_FEWEST_WALKING, _MOST_STEPS = 24, 256


class Unsupported(Exception):
    """The pattern has an assertion or rare syntax, or its automaton would be large."""


@dataclass(frozen=True)
class _Fragment:
    """The positions with which a part of a pattern can begin and end, as sets of bits."""

    first: int = 0
    last: int = 0
    may_be_empty: bool = True


# Gives a part of the pattern new positions at each call, as a counted repetition needs.
_Part: TypeAlias = Callable[[], _Fragment]


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (member := bits.bit_length() - 1)
        bits ^= 1 << member


class _Positions:
    """Glushkov's automaton: a state for each place where a valid pattern takes one character.

    Position 0 is before the first character. `atoms` has the positions of each literal and class.
    """

    def __init__(self, pattern: str) -> None:
        tokens = list(_TOKEN.finditer(pattern))
        # A full match begins and ends there anyway.
        tokens = tokens[1:] if tokens and tokens[0][0] == "^" else tokens
        tokens = tokens[:-1] if tokens and tokens[-1][0] == "$" else tokens
        if len(tokens) > _MOST_TOKENS:
            raise Unsupported
        self._tokens = tokens[::-1]
        self.follows, self.atoms = [0], dict[str, int]()
        self.last = self._joined(_Fragment(1, 1, may_be_empty=False), self._choice()()).last

    def _next_is(self, *texts: str) -> bool:
        return bool(self._tokens) and self._tokens[-1][0] in texts

    def _choice(self) -> _Part:
        arms: list[list[_Part]] = [[]]
        while self._tokens and not self._next_is(")"):
            token = self._tokens.pop()
            if token["atom"]:
                arms[-1].append(functools.partial(self._atom, token[0]))
            elif token["group"]:
                arms[-1].append(self._choice())
                self._tokens.pop()
            elif token["repeat"] and arms[-1]:
                arms[-1][-1] = functools.partial(self._repeated, arms[-1][-1], *_counts(token))
            elif token[0] == "|":
                arms.append([])
            else:
                raise Unsupported
        return functools.partial(self._either, arms)

    def _atom(self, text: str) -> _Fragment:
        if len(self.follows) > _MOST_POSITIONS:
            raise Unsupported
        bit = 1 << len(self.follows)
        self.follows.append(0)
        self.atoms[text] = self.atoms.get(text, 0) | bit
        return _Fragment(bit, bit, may_be_empty=False)

    def _link(self, before: _Fragment, after: _Fragment) -> None:
        for position in _members(before.last):
            self.follows[position] |= after.first

    def _joined(self, before: _Fragment, after: _Fragment) -> _Fragment:
        self._link(before, after)
        return _Fragment(
            first=before.first | after.first * before.may_be_empty,
            last=after.last | before.last * after.may_be_empty,
            may_be_empty=before.may_be_empty and after.may_be_empty,
        )

    def _either(self, arms: list[list[_Part]]) -> _Fragment:
        first, last, may_be_empty = 0, 0, False
        for parts in arms:
            arm = functools.reduce(self._joined, [part() for part in parts], _Fragment())
            first, last = first | arm.first, last | arm.last
            may_be_empty |= arm.may_be_empty
        return _Fragment(first, last, may_be_empty)

    def _repeated(self, part: _Part, least: int, most: int | None) -> _Fragment:
        copies = [part() for _ in range(max(least, 1) if most is None else most)]
        if most is None:
            self._link(copies[-1], copies[-1])
        rest = _Fragment()
        for number in reversed(range(len(copies))):
            rest = self._joined(copies[number], rest)
            rest = rest if number < least else _Fragment(rest.first, rest.last)
        return rest


def _counts(token: re.Match[str]) -> tuple[int, int | None]:
    if token["least"] is None:
        return _REPEATS[token["repeat"]]
    most = token["most"] if token["comma"] else token["least"]
    return int(token["least"]), None if most is None else int(most)


class Automaton:
    """A DFA for full matches. `matches(pattern, character)` asks RE2 about a literal or class."""

    def __init__(self, pattern: str, matches: Callable[[str, str], bool]) -> None:
        flags = _FLAGS.match(pattern)[0]  # type: ignore[index]
        positions = _Positions(pattern.removeprefix(flags))

        @functools.lru_cache(maxsize=_MOST_REMEMBERED)
        def takers(code: int) -> int:
            """The positions that take a character."""
            return sum(x for atom, x in positions.atoms.items() if matches(flags + atom, chr(code)))

        self._takers = takers
        self._table = functools.lru_cache(maxsize=16)(functools.partial(_transitions, positions))
        self._in_ascii = self._alphabet(list(range(1, _ASCII)))

    def _alphabet(self, codes: list[int]) -> tuple[Array, Array]:
        """The transitions for these characters, and each one's column. That of zero is 0."""
        takers = list(map(self._takers, codes))
        columns = {x: column for column, x in enumerate(sorted(set(takers)), 1)}
        of_code = np.zeros(codes[-1] + 1, np.intp)
        of_code[codes] = [columns[x] for x in takers]
        return self._table(tuple(columns)), of_code

    def walk(self, packed: PackedTexts) -> tuple[Array, Array]:
        """Whether each string matches, and those that are still undecided. Units are characters."""
        units, (table, columns) = packed.units, self._in_ascii
        if units.itemsize > 1:
            others = np.flatnonzero(np.bincount(units)[_ASCII:]) + _ASCII
            table, columns = self._alphabet([*range(1, _ASCII), *others.tolist()])
        width, found = table.shape[1], np.zeros(len(packed.starts), bool)
        walking, places = np.arange(len(found)), packed.starts.copy()
        states = np.full(len(found), _START * width, table.dtype)
        for _ in range(_MOST_STEPS // _STEPS_IN_A_ROUND):
            for step in range(_STEPS_IN_A_ROUND):
                states += columns.take(units[step:].take(places))
                states = table.take(states)
            places += _STEPS_IN_A_ROUND
            if not (goes_on := states >= _START * width).all():
                found[walking] = states == _ACCEPTED * width
                left = np.flatnonzero(goes_on)
                walking, places, states = walking.take(left), places.take(left), states.take(left)
            if len(walking) < _FEWEST_WALKING:
                break
        return found, walking


def _transitions(positions: _Positions, columns: tuple[int, ...]) -> Array:
    """A row for each set of positions, with the offset of the next row. Column 0 ends a string."""
    width, sets, numbers = 1 + len(columns), [1], {0: _REJECTED, 1: _START}
    rows = [[_REJECTED] * width, [_ACCEPTED] * width]
    for current in sets:
        following = 0
        for position in _members(current):
            following |= positions.follows[position]
        rows.append([_ACCEPTED if current & positions.last else _REJECTED])
        for reached in (following & takers for takers in columns):
            if reached not in numbers:
                numbers[reached] = _START + len(sets)
                sets.append(reached)
            rows[-1].append(numbers[reached])
        if len(sets) > _MOST_STATES:
            raise Unsupported
    return np.array(rows, np.intp) * width
