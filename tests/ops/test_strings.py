import numpy as np
import onnx
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run_onnxruntime
from support.lowered import lower
from support.models import parse

from lockstep.compiler.ir import primitives as prim
from lockstep.errors import InvalidArgument, InvalidGraph


def texts(values):
    return np.array(values, object)


def with_attributes(graph, **attributes):
    model = parse(graph)
    made = [onnx.helper.make_attribute(*pair) for pair in attributes.items()]
    model.graph.node[0].attribute.extend(made)
    return model


def test_joined_strings_compare_equal_to_constants(device):
    model = parse(
        "(string[N, 1] x, string[M] y) => (string z, bool same) {"
        " z = StringConcat(x, y) same = Equal(z, known) }",
        known=texts("aß"),
    )
    feed = {"x": texts([["a"], [""]]), "y": texts(["ß", "", "aß"])}
    assert_matches_onnxruntime(model, feed, device)


@pytest.mark.parametrize(
    "attributes", [{}, {"maxsplit": 1}, {"delimiter": "--"}, {"delimiter": " ", "maxsplit": 2}]
)
def test_split(device, attributes):
    graph = "(string[N, M] x) => (string y, int64 n) { y, n = StringSplit(x) }"
    inputs = [[["  a b  c ", ""], ["x--y----z", "--"]], [["one"]]]
    feeds = [{"x": texts(x)} for x in inputs]
    assert_matches_onnxruntime(with_attributes(graph, **attributes), feeds, device)


@pytest.mark.parametrize("counts", [(300, 300), (5, 300), (2000, 100), (300, 5)])
def test_strings_of_several_inputs_are_equal_by_their_text(device, counts):
    graph = """(string[N, 1] x, string[M] y, string[3] z) => (bool same, bool known, string all) {
        same = Equal(x, y)  known = Equal(x, z)  all = Concat <axis = 0> (y, z, word)
    }"""
    x, y = ([f"w{n * step % 701}" for n in range(count)] for step, count in enumerate(counts, 2))
    feed = {"x": texts(x)[:, None], "y": texts(y), "z": texts(["w3", "new", "w4"])}
    assert_matches_onnxruntime(parse(graph, word=texts(["w6"])), feed, device)


def test_normalizer(device):
    graph = "(string[1, N] x) => (string y) { y = StringNormalizer(x) }"
    model = with_attributes(graph, stopwords=["École"], case_change_action="UPPER")
    runner = open_model(model, device)
    assert_same(runner.run({"x": texts([["éCOLE", "grüße", ""]])}), [texts([["GRÜßE", ""]])])
    assert_same(runner.run({"x": texts([["école"]])}), [texts([[""]])])


MATCH = "(string[N] x) => (bool y) { y = RegexFullMatch(x) }"


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+\s?\d*",
        r"[[:alpha:][:punct:]]+\z",
        r"\p{Lu}\pL*|[^\P{Nd}]+",
        r"\Qa.b\E|\x{e9}.*",
        r"(?i)(?P<word>É|A)\D*",
        r"[]a[]+|[[:^digit:]]",
        r"ab$\n|\p{Arabic}4|(?U)a.*|\C\Ct.",
    ],
)
def test_patterns_mean_what_they_do_in_re2(device, pattern):
    x = texts(["abc 12", "été", "Été", "a.b", "axb", "٣4", "", "[a]", "\n", "ab\n", "-"])
    assert_matches_onnxruntime(with_attributes(MATCH, pattern=pattern), {"x": x}, device)


def test_a_pattern_never_backtracks():
    model = with_attributes(MATCH, pattern="(a+)+b")
    feed = {"x": texts(["a" * 100_000, "aab", "\udcff"])}
    assert open_model(model, "cpu").run(feed)[0].tolist() == [False, True, False]


@pytest.mark.parametrize("pattern", ["(a", r"(a)\1", "a(?=b)"])
def test_a_bad_pattern_is_refused_at_load(pattern):
    with pytest.raises(InvalidGraph, match=r"RegexFullMatch node .* is not valid"):
        lower(with_attributes(MATCH, pattern=pattern))


@pytest.mark.parametrize(("mode", "kind"), [("TF", "int32"), ("IDF", "int64"), ("TFIDF", "string")])
def test_ngrams(device, mode, kind):
    def tokens(values):
        values = np.asarray(values)
        return values.astype(str).astype(object) if kind == "string" else values.astype(kind)

    pool = tokens([3, -1, 7, 0, 3, 3, -1, 7, 7, 3, 3, -1, 7, 7, 7, 7])
    columns = [4, 1, 2, 3, 0, 5, 8, 7, 6]
    weights = np.linspace(0.5, 2, 9, dtype=np.float32)
    graph = f"({kind}[N, C] x) => (float y) {{ y = TfIdfVectorizer(x) }}"
    attributes = {
        "min_gram_length": 1,
        "max_gram_length": 3,
        "max_skip_count": 2,
        "ngram_counts": [0, 4, 10],
        "ngram_indexes": columns,
        "weights": weights[columns].tolist(),
        "pool_strings" if kind == "string" else "pool_int64s": pool.tolist(),
    }
    model = with_attributes(graph, mode=mode, **attributes)
    assert not any(isinstance(x, prim.Barrier) for x in lower(model).primitives)
    runner, choose = open_model(model, device), np.random.default_rng(0).choice
    for shape in [(3, 40), (1, 2)]:
        feed = {"x": tokens(choose([3, -1, 7, 0, 9], shape))}
        (counts,) = run_onnxruntime(with_attributes(graph, mode="TF", **attributes), feed)
        expected = {"TF": counts, "IDF": (counts > 0) * weights, "TFIDF": counts * weights}
        assert_same(runner.run(feed), [expected[mode]])
    assert_same(runner.run({"x": tokens(np.zeros((2, 0)))}), [np.zeros((2, 9), np.float32)])


def tokenizer(shape, **attributes):
    graph = f"(string{shape} x) => (string y) {{ y = com.microsoft.Tokenizer(x) }}"
    model = parse(graph, domains={"com.microsoft": 1})
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*x) for x in settings.items())
    return model


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": r"\w+"},
        {"tokenexp": "a|ab|é.", "mark": 1},
        {"tokenexp": r"\b\pL*", "mincharnum": 3},
        {"tokenexp": "."},
        {"separators": [""], "mark": 1},
        {"separators": [" ", ",|,,", "^a"], "mincharnum": 2, "pad_value": ""},
        {"separators": [";*", "b"], "mark": 1},
    ],
    ids=str,
)
def test_tokenizer(device, attributes):
    words = texts(["ab abc,,été a", "", "x\ny;;aab", "日本語 éé, 42", " ", "a"]).reshape(2, 3)
    feeds = [{"x": x} for x in (words, words[:1, 1:2], words[:, :0], words[:0])]
    assert_matches_onnxruntime(tokenizer("[N, C]", **attributes), feeds, device)


def test_tokenizer_of_a_vector_and_its_refusals():
    feeds = [{"x": texts(["a b", "c"])}, {"x": texts([])}]
    runner = assert_matches_onnxruntime(tokenizer("[C]", separators=[" "]), feeds, "cpu")
    with pytest.raises(InvalidArgument, match=r"Tokenizer node .* not valid UTF-8"):
        runner.run({"x": texts(["\udcff"])})
    for attributes in ({}, {"tokenexp": "("}, {"tokenexp": ".", "mincharnum": 2}):
        with pytest.raises(InvalidGraph, match="Tokenizer node"):
            lower(tokenizer("[C]", **attributes))
