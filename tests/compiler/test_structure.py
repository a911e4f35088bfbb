"""The structure that speed depends on."""

import re

import pytest
from support import networks
from support.compiling import compile_assembly, compile_for, kinds
from support.engines import assert_matches_onnxruntime
from support.models import parse, random

from lockstep.program.target import CPU_TARGETS

BERT_KERNELS = ["matmul", "attention", "matmul", "reduce", "matmul", "matmul", "reduce"]


def innermost_loops(source):
    for loop in re.finditer(r"^(loop\d+):$", source, re.MULTILINE):
        body = source[loop.end() : source.index(f"label %{loop[1]},", loop.end())]
        if not re.search(r"^loop\d+:$", body, re.MULTILINE):
            yield body


def test_resnet_blocks_have_no_layout_copy():
    # The one map brings the image's three channels last; the reductions are the two pools.
    assert kinds(compile_for(networks.resnet())) == [
        *("map", "conv", "reduce"),
        *["conv"] * 7,
        *("reduce", "matmul"),
    ]


def test_a_bert_layer_is_seven_kernels():
    assert kinds(compile_for(networks.bert_layer())) == BERT_KERNELS


@pytest.mark.parametrize("network", [networks.resnet, networks.bert_layer])
def test_inner_loops_neither_divide_nor_gather(network):
    sources = [x for x in compile_for(network()).sources.values() if "map" not in x.name]
    loops = [loop for source in sources for loop in innermost_loops(source.text)]
    assert len(loops) > 10
    assert not [
        x for loop in loops for x in re.findall(r"\b[us](?:div|rem)\b|gather|scatter", loop)
    ]


@pytest.mark.parametrize(
    ("target", "product"),
    [("avx512", r"vfmadd\w+\s.*zmm"), ("avx2", r"vfmadd\w+\s.*ymm"), ("neon", r"fmla\s+v\d+\.4s")],
)
def test_each_cpu_target_gets_its_own_vectors_and_needs_no_library(target, product):
    for network in (networks.resnet, networks.bert_layer):
        sources = compile_for(network(), CPU_TARGETS[target]).sources
        for name, source in sources.items():
            assembly = compile_assembly(source.text, CPU_TARGETS[target])
            called = re.findall(r"^\s+(?:callq|bl)\s+(\w+)", assembly, re.MULTILINE)
            assert set(called) <= set(sources)
            if name.startswith("microkernel"):
                assert re.search(product, assembly)
                assert not re.search(r"(?:32|64)-byte (?:Folded )?(?:Spill|Reload)", assembly)


def test_equal_kernels_compile_once_and_code_is_repeatable():
    chain = "\n".join(f"p{i} = MatMul(x{i}, w) x{i + 1} = Relu(p{i})" for i in range(6))
    model = parse(f"(float[N, 32] x0) => (float x6) {{ {chain} }}", w=random(32, 32))
    compilation = compile_for(model)
    assert kinds(compilation) == ["matmul"] * 6
    assert sum(name.startswith("matmul") for name in compilation.sources) == 1
    assert compile_for(model).program.objects == compilation.program.objects


@pytest.mark.parametrize(("columns", "products"), [(1024, 1), (1032, 2)])
def test_large_siblings_are_not_copied_into_one_matrix(columns, products):
    graph = "(float[N, 2048] x) => (float y, float z) { y = MatMul(x, v) z = MatMul(x, w) }"
    model = parse(graph, v=random(2048, columns), w=random(2048, columns, seed=1))
    assert kinds(compile_for(model)).count("matmul") == products


def test_shape_arithmetic_launches_nothing():
    graph = """(float[A, B, C] x) => (float y) {
        shape = Shape(x)
        first = Gather(shape, zero)
        doubled = Mul(first, two)
        halved = Div(doubled, two)
        target = Concat<axis = 0>(halved, rest)
        flat = Reshape(x, target)
        y = Relu(flat)
    }"""
    assert kinds(compile_for(parse(graph, zero=[0], two=[2], rest=[-1]))) == ["map"]


def test_a_long_chain_is_cut_into_bounded_kernels(device):
    chain = "\n".join(f"x{i + 1} = {'Add' if i % 2 else 'Max'}(x{i}, step)" for i in range(1500))
    model = parse(f"(float[N] x0, float[N] step) => (float x1500) {{ {chain} }}")
    assert 3 <= len(kinds(compile_for(model))) <= 6
    assert_matches_onnxruntime(model, {"x0": random(9), "step": random(9, seed=1)}, device)


def test_every_fusion_can_be_left_out_and_the_count_can_be_limited():
    model = networks.bert_layer()
    applied = compile_for(model).ledger.applied
    assert {"attention", "sibling_matmuls", "fuse_rows", "fuse_epilogue"} < {
        x.rule for x in applied
    }
    feed = networks.bert_feed(2, 19)
    for rule in sorted({decision.rule for decision in applied}):
        assert rule not in {x.rule for x in compile_for(model, disabled=(rule,)).ledger.applied}
        assert_matches_onnxruntime(model, feed, "cpu", disabled=(rule,))
    for limit in (0, len(applied) // 2):
        assert compile_for(model, limit=limit).ledger.applied == applied[:limit]
        assert_matches_onnxruntime(model, feed, "cpu", limit=limit)


@pytest.mark.parametrize(
    ("between", "outputs", "reason"),
    [
        ("scores = Identity(products)", ", float weights", "something else reads"),
        ("scores = Transpose(products)", "", "other elements"),
        ("flipped = Transpose(products) scores = Add(products, flipped)", "", "other elements"),
    ],
)
def test_attention_declines_near_misses(device, between, outputs, reason):
    graph = f"""(float[8, 16] q, float[16, 8] k, float[8, 16] v) => (float y{outputs}) {{
        products = MatMul(q, k)
        {between}
        weights = Softmax(scores)
        y = MatMul(weights, v)
    }}"""
    compilation = compile_for(parse(graph))
    assert "attention" not in kinds(compilation)
    assert reason in compilation.ledger.declined[0].reason
    feed = {"q": random(8, 16), "k": random(16, 8), "v": random(8, 16, seed=1)}
    assert_matches_onnxruntime(parse(graph), feed, device)
