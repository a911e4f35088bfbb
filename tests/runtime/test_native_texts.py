"""Native code gives a batch of strings the handles that a dictionary gives single ones."""

import numpy as np
import pytest
from support.engines import open_model
from support.models import parse

from lockstep.compiler.codegen.llvm.machine import compile_object
from lockstep.compiler.codegen.runtime import texts as generator
from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument
from lockstep.host import ObjectTable
from lockstep.runtime.native import Library
from lockstep.runtime.processor import host_target
from lockstep.runtime.texts import NativeTexts


@pytest.fixture(scope="module")
def library():
    return Library([compile_object(generator.text_functions().text, host_target())], [])


def spellings(count, seed=0):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice([*"ab é😀"], length)) for length in rng.integers(0, 20, count)]


def assert_same_handles(native, known, *batches):
    together, singly = ObjectTable(known, native.intern).fresh(), ObjectTable(known).fresh()
    for texts in batches:
        handles = together.encode(texts, DType.STRING)
        assert handles.tolist() == singly.encode(texts, DType.STRING).tolist()
        assert together.decode(handles, DType.STRING).tolist() == texts
    assert together.strings == singly.strings


def test_batches_and_single_strings_of_one_run_share_their_handles(library):
    known = tuple(dict.fromkeys(["", "a\0b", "\0", *spellings(2000)]))
    native, few = NativeTexts(library, known), spellings(5, seed=1)
    near = [x + end for x in known for end in ("a", "\0")] + [x[:-1] for x in known]
    assert native.intern(np.array(near, object)) is not None
    assert_same_handles(native, known, near, few, spellings(3000, seed=1), near)
    assert_same_handles(native, known, few, spellings(3000, seed=1), list(known))


def test_each_byte_of_a_string_counts(library):
    texts = [f"{'a' * at}b{'a' * (n - at)}" for n in range(42) for at in range(n + 1)]
    texts += ["a" * n for n in range(1, 43)]
    handles, firsts = NativeTexts(library, [""]).intern(np.array(texts * 2, object))
    assert firsts.tolist() == [*range(len(texts))] and handles.tolist() == [*firsts + 1] * 2


@pytest.mark.parametrize("known", [("", "ab"), ("", "\udcff", "ab")])
def test_a_string_without_utf8_keeps_its_handle(library, known):
    texts = ["ab", "c"] * 100
    assert_same_handles(NativeTexts(library, known), known, texts, [*texts, "\udcff", "\udcfe"])


def test_strings_made_to_collide_end_the_native_pass(library):
    count = 4 * generator._MOST_PROBES - 1
    letters = np.random.default_rng(0).integers(97, 123, (1 << 20, 8), np.uint8)
    hashes = (letters.view("<u8").ravel() ^ 8) * np.uint64(generator._FIRST_MULTIPLIER)
    hashes = (hashes ^ hashes >> 32) * np.uint64(generator._SECOND_MULTIPLIER)
    texts = [x.tobytes().decode() for x in letters[hashes >> 54 == 0][:count]]
    native = NativeTexts(library, [""])
    assert native.intern(np.array(texts, object)) is None
    assert_same_handles(native, ("",), texts)


def test_a_feed_is_checked_up_to_its_last_element():
    graph = """(string[N, M] x) => (int64[N, M] y) {
        y = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_int64s=[1, 2]>(x)
    }"""
    model, x = (
        open_model(parse(graph, domains={"ai.onnx.ml": 3}), "cpu"),
        np.array([["a", "c"] * 100] * 3, object).T,
    )
    for last in ("b", b"b", np.str_("b")):
        x[-1, -1] = last
        assert model.run({"x": x})[0].ravel().tolist() == ([1] * 3 + [-1] * 3) * 99 + [1] * 3 + [
            -1,
            -1,
            2,
        ]
    x[-1, -1] = 7
    with pytest.raises(InvalidArgument, match="'x' must hold strings only"):
        model.run({"x": x})
