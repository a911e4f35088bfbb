"""Products of 8-bit integers and of bfloat16 on the CPU, on every target that can run here."""

import re

import ml_dtypes
import numpy as np
import pytest
from emulation import amx
from support import networks
from support.compiling import compile_assembly, compile_for
from support.engines import assert_same, open_model, relative_error, run
from support.models import parse, random, whole
from support.sessions import session_on

from lockstep.models.runner import open_compiled
from lockstep.program.target import CPU_TARGETS, Options
from lockstep.runtime import processor
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.runtime.processor import TARGET_VARIABLE, runnable_targets


@pytest.fixture(params=[*runnable_targets(), *[amx.NAME] * ("avx2" in runnable_targets())])
def each_target(request, monkeypatch):
    if request.param == amx.NAME:
        amx.install(monkeypatch)
    monkeypatch.setenv(TARGET_VARIABLE, request.param)


def codes(dtype, *shape):
    """Half of them are extreme, where sums of 16 bits would saturate."""
    generator, limits = np.random.default_rng(len(shape)), np.iinfo(dtype)
    return (
        generator.integers(2 * limits.min - 128, 2 * limits.max, shape)
        .clip(limits.min, limits.max)
        .astype(dtype)
    )


def integer_product(left, right, depth, zero_shape=""):
    graph = f"""({left}[M, {depth}] x, {left}{zero_shape} zero) => (int32 y) {{
        y = MatMulInteger(x, w, zero, other_zero)
    }}"""
    other_zero = np.array(3 if right == "uint8" else 0, right)
    return parse(graph, w=codes(right, depth, 37), other_zero=other_zero), other_zero


@pytest.mark.parametrize(
    ("left", "right", "depth", "zero_shape"),
    [
        ("uint8", "int8", 132, ""),
        ("uint8", "int8", 6, ""),
        ("uint8", "int8", 7, ""),
        ("uint8", "int8", 64, "[M]"),
        ("int8", "uint8", 64, ""),
        ("uint8", "uint8", 64, ""),
    ],
)
def test_integer_products_are_exact(each_target, left, right, depth, zero_shape):
    model, other_zero = integer_product(left, right, depth, zero_shape)
    runner, weights = open_model(model, "cpu"), codes(right, depth, 37).astype(int) - other_zero
    for rows in (2, 21):
        x = codes(left, rows, depth)
        zero = codes(left, rows) if zero_shape else np.array(101, left)
        (y,) = runner.run({"x": x, "zero": zero})
        np.testing.assert_array_equal(y, (x.astype(int) - zero.reshape(-1, 1)) @ weights)


@pytest.mark.parametrize("weight", [-65, -64, 64, 65])
def test_the_largest_sums_of_two_products_do_not_saturate(each_target, weight):
    graph = "(uint8[M, 8] x) => (int32 y) { y = MatMulInteger(x, w) }"
    model = parse(graph, w=np.full((8, 20), weight, np.int8))
    (y,) = run(model, {"x": np.full((7, 8), 255, np.uint8)}, "cpu")
    assert (y == 8 * 255 * weight).all()


@pytest.mark.parametrize("zero", ["", ", zero"])
def test_integer_convolutions_are_exact(each_target, zero):
    graph = f"""(uint8[N, 16, H, W] x) => (int32 y) {{
        y = ConvInteger<pads = [1, 1, 1, 1], group = 2>(x, w{zero})
    }}"""
    model = parse(graph, w=codes("int8", 22, 8, 3, 3), zero=np.array(77, np.uint8))
    feed = {"x": codes("uint8", 2, 16, 5, 9)}
    np.testing.assert_array_equal(run(model, feed, "cpu"), run(model, feed, "reference"))


@pytest.mark.parametrize(
    ("dtype", "pads", "filters"), [("uint8", [1, 1, 1, 1], 37), ("int8", [0, 3, 2, 0], 16)]
)
def test_winograd_s_method_is_exact_in_integers(each_target, dtype, pads, filters):
    graph = f"""({dtype}[N, 32, H, W] x) => (int32 y) {{
        y = ConvInteger<pads = {pads}>(x, w, zero)
    }}"""
    model = parse(graph, w=codes("int8", filters, 32, 3, 3), zero=np.array(77, dtype))
    runner, reference = open_model(model, "cpu"), open_model(model, "reference")
    for samples, *sides in ((1, 1, 1), (2, 9, 14), (1, 2, 7), (0, 4, 4)):
        feed = {"x": codes(dtype, samples, 32, *sides)}
        np.testing.assert_array_equal(runner.run(feed), reference.run(feed))


@pytest.mark.parametrize(
    ("target", "channels", "is_taken"),
    [("avx2", 32, True), ("avx2-vnni", 32, False), ("avx2", 2048, False)],
)
def test_integer_winograd_is_for_x86_without_vnni_and_sums_that_fit(target, channels, is_taken):
    graph = f"(uint8[1, {channels}, 4, 4] x) => (int32 y) {{ y = ConvInteger(x, w) }}"
    model = parse(graph, w=np.full((16, channels, 3, 3), -128, np.int8))
    applied = compile_for(model, CPU_TARGETS[target]).ledger.applied
    assert any(x.rule == "integer_winograd" for x in applied) == is_taken


def test_bf16_rounds_the_operands_and_sums_in_float32(each_target):
    x, w = random(19, 70), random(70, 45, seed=1)
    x[0, 3], x[1, 4] = np.inf, np.nan
    model = parse("(float[M, 70] x) => (float y) { y = MatMul(x, w) }", w=w)
    (y,) = session_on("cpu", model, precision="bf16").run(None, {"x": x})
    left, right = (x.astype(ml_dtypes.bfloat16).astype(float) for x in (x, w))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, left @ right, atol=2e-5)


@pytest.mark.parametrize(
    ("product", "weights", "shapes"),
    [
        ("MatMul", (17, 1), [(1, 17), (33, 17)]),
        ("MatMul", (16, 16), [(16, 16), (17, 16), (0, 16)]),
        ("MatMul", (1096, 300), [(1, 1096), (420, 1096)]),
        ("MatMul", (3, 40, 33), [(3, 5, 40), (3, 70, 40)]),
        ("MatMul", (15001, 5), [(35, 15001)]),
        ("Conv<pads = [3, 3, 3, 3], strides = [2, 2]>", (20, 3, 7, 7), [(2, 3, 13, 18)]),
        ("Conv<pads = [1, 1, 1, 1]>", (80, 64, 3, 3), [(1, 64, 1, 1), (2, 64, 9, 11)]),
        ("Conv<pads = [1, 0, 2, 1], group = 3>", (12, 5, 3, 2), [(2, 15, 6, 7)]),
        ("Conv<pads = [9, 9], dilations = [3]>", (48, 33, 5), [(1, 33, 2), (3, 33, 50)]),
        ("ConvTranspose<strides = [2, 2]>", (24, 7, 3, 3), [(2, 24, 5, 6)]),
    ],
)
def test_bf16_is_exact_on_whole_numbers(each_target, product, weights, shapes):
    """An earlier run leaves NaN in the scratch memory, which no padding may let through."""
    declared = [
        str(x[0]) if len(set(x)) == 1 else f"free{i}"
        for i, x in enumerate(zip(*shapes, strict=True))
    ]
    graph = f"(float[{', '.join(declared)}] x) => (float y) {{ y = {product}(x, w) }}"
    model = parse(graph, w=whole(*weights, seed=1))
    runner = open_model(model, "cpu", precision="bf16", disabled=("winograd",))
    for shape in shapes:
        runner.run({"x": np.full(shape, np.nan, np.float32)})
        feed = {"x": whole(*shape)}
        assert_same(runner.run(feed), run(model, feed, "reference"), rtol=0, atol=0)


def test_bf16_rounds_no_value_that_more_than_products_read(each_target):
    graph = """(float[N, 32] x) => (float y, float same, float z) {
        a = Exp(x) y = MatMul(a, w) same = Softmax(a)
        b = Sin(x) product = MatMul(b, w) z = Add(product, b)
    }"""
    model, feed = parse(graph, w=np.zeros((32, 32), np.float32)), {"x": random(9, 32)}
    assert_same(run(model, feed, "cpu", precision="bf16"), run(model, feed, "cpu"), 0, 0)


def test_a_narrow_result_is_not_read_by_a_product_in_vectors(each_target):
    graph = """(float[1, 16, 4, 8] x, float[8, 5] v) => (float y, float z) {
        a = Conv(x, w) y = Conv(a, w) z = MatMul(a, v)
    }"""
    model = parse(graph, w=np.sign(random(16, 16, 1, 1)))
    feed = {"x": whole(1, 16, 4, 8), "v": whole(8, 5)}
    assert_same(run(model, feed, "cpu", precision="bf16"), run(model, feed, "reference"), 0, 0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_thread_never_reuses_rows_that_it_prepared_for_other_data(each_target, precision):
    """Each layer is one block of rows, which a thread prepares once for all its chunks."""
    graph = """(float[1, 128, 7, 7] x) => (float y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) b = Conv<pads = [1, 1, 1, 1]>(a, w) y = Conv(b, v)
    }"""
    model = parse(graph, w=random(128, 128, 3, 3) / 30, v=random(512, 128, 1, 1))
    alone, *shared = (
        open_compiled(model.SerializeToString(), CpuDevice(threads), Options(precision))
        for threads in (1, 2, 5)
    )
    for seed in range(8):
        feed = {"x": random(1, 128, 7, 7, seed=seed)}
        for runner in shared:
            assert_same(runner.run(feed), alone.run(feed), rtol=0, atol=0)


def test_amx_is_no_target_where_the_system_refuses_it(monkeypatch):
    features = dict.fromkeys([x[1:] for x in CPU_TARGETS["amx"].features.split(",")], True)
    monkeypatch.setattr(processor.llvm, "get_process_triple", lambda: CPU_TARGETS["amx"].triple)
    monkeypatch.setattr(processor.llvm, "get_host_cpu_features", lambda: features)
    for is_permitted, best in ((True, "amx"), (False, "avx512-bf16")):
        monkeypatch.setattr(processor.system, "permit_amx", lambda answer=is_permitted: answer)
        assert next(iter(runnable_targets.__wrapped__())) == best


@pytest.mark.parametrize(
    ("network", "feed"),
    [
        (networks.resnet, networks.resnet_feed(2, 40, 56)),
        (networks.bert_layer, networks.bert_feed(3, 37)),
    ],
)
def test_networks_in_bf16(each_target, network, feed):
    (actual,) = session_on("cpu", network(), precision="bf16").run(None, feed)
    assert 1e-5 < relative_error(actual, run(network(), feed, "reference")[0]) < 1e-2


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        ("avx2", "fp32", "vpmaddwd"),
        ("avx2-vnni", "fp32", "vpdpbusd"),
        ("avx512", "fp32", "vpmaddwd"),
        ("avx512-vnni", "fp32", "vpdpbusd"),
        ("avx512-bf16", "bf16", "vdpbf16ps"),
        ("amx", "fp32", "tdpbusd"),
        ("amx", "bf16", "tdpbf16ps"),
        ("neon", "bf16", "fmla"),
        ("neon-dot", "fp32", "sdot"),
        ("neon-bf16", "fp32", "usdot"),
        ("neon-bf16", "bf16", "bfdot"),
    ],
)
def test_each_target_gets_its_dot_product(target, precision, instruction):
    floats = parse("(float[M, 64] x) => (float y) { y = MatMul(x, w) }", w=random(64, 48))
    model = floats if precision == "bf16" else integer_product("uint8", "int8", 64)[0]
    sources = compile_for(model, CPU_TARGETS[target], precision=precision).sources
    texts = [x.text for name, x in sources.items() if name.startswith("microkernel")]
    assert texts
    for assembly in (compile_assembly(text, CPU_TARGETS[target]) for text in texts):
        assert instruction in assembly
        assert not re.search(r"(?:32|64)-byte (?:Folded )?(?:Spill|Reload)", assembly)
