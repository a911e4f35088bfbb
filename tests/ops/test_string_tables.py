"""Strings get handles only where a kernel reads them, and a run never rebuilds the model's."""

import numpy as np
import pytest
from support.engines import open_model
from support.models import parse

from lockstep.dtypes import DType
from lockstep.host import ObjectTable
from lockstep.host.functions import patterns


def test_a_fresh_table_has_the_model_s_strings_and_none_of_another_run():
    model = ObjectTable(("", "a", "b"))
    for texts, handles in [(["x", "b", b"x", "", "y"], [3, 2, 3, 0, 4]), (["y", "a"], [3, 1])]:
        table = model.fresh()
        assert table.encode(texts, DType.STRING).tolist() == handles
        assert table.decode(np.array(handles[:2]), DType.STRING).tolist() == texts[:2]
        later = table.encode(["z", "y"], DType.STRING)
        assert table.decode(later, DType.STRING).tolist() == ["z", "y"]


def test_strings_between_steps_on_the_host_get_no_handles(monkeypatch):
    graph = "(string[N] x) => (string y, string z) { y = StringConcat(x, x) z = Identity(x) }"
    model, x = open_model(parse(graph), "cpu"), np.array(["a", "b"], object)
    monkeypatch.setattr(ObjectTable, "handles_of", None)
    y, z = model.run({"x": x})
    assert (y.tolist(), z.tolist()) == (["aa", "bb"], ["a", "b"]) and not np.shares_memory(x, z)


@pytest.mark.parametrize("shortest", [1, 3])
@pytest.mark.parametrize(
    ("pattern", "separator"),
    [(r"\w+", ""), (r"\S+", ""), (r"[^a-c\s]+", ""), (r"[\]x-]+", ""), ("", " "), ("", ", ")],
)
def test_the_quick_tokenizer_agrees_with_re2(pattern, separator, shortest):
    texts = np.array(["one, two,  x-]x_9\x0b\x1cabc ", "", " a", "déjà vu"], object)

    def tokens(spelling):
        separators = [spelling.format(separator)] if separator else []
        form = {"pattern": pattern and spelling.format(pattern), "separators": separators}
        return patterns.tokenize(texts, **form, shortest=shortest, marks=False, pad="#").tolist()

    assert patterns._runs_in_ascii(pattern) or patterns._LITERAL.fullmatch(separator)
    assert tokens("{}") == tokens("(?:{})")


@pytest.mark.parametrize(
    "pattern", ["a|ab", "", "^a.$", "(?i)AB", r"\pL{400}|ab", "[ab]*a[ab]{20}"]
)
def test_a_full_match_agrees_with_re2_s_own(pattern):
    noise = "".join(np.random.default_rng(0).choice(["a", "b"], 100_000))
    texts = ["a", "ab", "", "ab\n", "aé", noise + "a" + "b" * 20, noise + "b" * 21]
    expected = [bool(patterns.compile_pattern(pattern).fullmatch(x.encode())) for x in texts]
    assert patterns.full_match(np.array(texts, object), pattern=pattern).tolist() == expected


def random_pattern(rng, depth):
    atoms = [*"abK.é", r"\w", r"\D", "[^a]", r"[\]a-b]", r"\pL", r"\.", r"\x61", r"\n", "()"]
    if depth == 0:
        return rng.choice(atoms)
    left, right = (random_pattern(rng, rng.integers(depth)) for _ in range(2))
    repeat = rng.choice(["", "*", "+", "?", "*?", "{2}", "{0}", "{1,}", "{0,2}", "{2,3}"])
    return rng.choice(["{}{}{}", "({}|{}){}", "(?:{}{}){}", "{}|({}|){}"]).format(
        f"({left})", f"(?:{right})", repeat
    )


@pytest.mark.parametrize("letters", ["abk.\n]", "abK\N{KELVIN SIGN}é7😀"])
def test_the_automaton_agrees_with_re2(letters):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice([*letters], length)) for length in rng.integers(0, 7, 250)]
    texts += ["ab" * length for length in range(110, 140)]
    forms = ["{}", "^{}$", "(?i){}", "(?s){}.*"]
    drawn = [rng.choice(forms).format(random_pattern(rng, 3)) for _ in range(60)]
    unusual = [r"a\b.*", "[[:alpha:]]+", r"\Qa.\E", "a{,2}", "a{01}", "a(?i)B", "[^]a]*", "a$|b"]
    for pattern in [*drawn, "", "(ab)+", "a+?b{1,2}", ".*a.{12}", *unusual]:
        expected = [bool(patterns.compile_pattern(pattern).fullmatch(x.encode())) for x in texts]
        found = patterns.full_match(np.array(texts, object).reshape(2, -1), pattern=pattern)
        assert found.ravel().tolist() == expected, pattern
    assert all(map(patterns._automaton, drawn))
