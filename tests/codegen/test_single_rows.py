"""The GPU's product of one float16 row, with its norm and gate, and prompts in panels."""

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import (
    assert_matches_onnxruntime,
    open_model,
    relative_error,
    run,
    skip_unless_present,
)
from support.models import parse, random

from lockstep.compiler.schedule.cuda import block_products

RMS = "n = SimplifiedLayerNormalization<epsilon = 1e-5>(x, gain)"
GATED = "s = Sigmoid(p) a = Mul(p, s) y = Mul(a, q)"


def layer(depth, columns, bits=4, block=32, *, rows=1, norm=RMS, end=GATED, has_zeros=False):
    """`p` and `q` are two products of the norm `n`. 16 bits are plain float16."""
    generator, blocks = np.random.default_rng(0), depth // block
    constants = {"gain": 1 + random(depth, dtype=np.float16) / 4}
    constants["bias"], products = random(columns, dtype=np.float16), ""
    for seed, name in enumerate("pq"):
        if bits == 16:
            constants[f"w{name}"] = np.float16(random(depth, columns, seed=seed) / depth**0.5)
            products += f" {name} = MatMul(n, w{name})"
            continue
        shapes = (columns, blocks, block * bits // 8), (columns, -(-blocks * bits // 8))
        codes, zeros = (generator.integers(0, 256, shape, np.uint8) for shape in shapes)
        scales = np.float16(random(columns, blocks, seed=seed) / 2**bits / depth**0.5 * 4)
        own = {f"w{name}": codes, f"s{name}": scales} | ({f"z{name}": zeros} if has_zeros else {})
        attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
        products += f" {name} = com.microsoft.MatMulNBits<{attributes}>(n, {', '.join(own)})"
        constants |= own
    graph = f"(float16[{rows}, {depth}] x) => (float16 y) {{ {norm} {products} {end} }}"
    return parse(graph, domains={"com.microsoft": 1}, **constants)


def rules(model):
    return {decision.rule for decision in compile_for(model, gpu_target(75)).ledger.applied}


def assert_right(model, depth, counts=(1,), **settings):
    skip_unless_present("cuda")
    runner = open_model(model, "cuda", **settings)
    for feed in ({"x": 3 * random(rows, depth, dtype=np.float16) + 1} for rows in counts):
        assert relative_error(runner.run(feed)[0], run(model, feed, "reference")[0]) < 1e-3


@pytest.mark.parametrize(
    ("depth", "columns", "bits", "block", "has_zeros"),
    [
        (512, 32, 4, 32, False),
        (2336, 37, 4, 16, True),
        (576, 21, 8, 64, True),
        (1152, 9, 2, 128, False),
        (2592, 103, 16, 32, False),
    ],
)
def test_cuda_one_kernel_has_the_norm_and_the_gate(depth, columns, bits, block, has_zeros):
    model = layer(depth, columns, bits, block, has_zeros=has_zeros)
    (segment,) = compile_for(model, gpu_target(75)).schedule.steps
    assert len(segment.kernels) == 1
    assert_right(model, depth)


def test_cuda_a_norm_with_a_mean_and_a_gate_with_a_bias():
    norm, end = (
        "n = LayerNormalization(x, gain, gain)",
        "b = Add(p, bias) a = Relu(b) y = Mul(a, q)",
    )
    model = layer(320, 19, norm=norm, end=end)
    assert {"fuse_norm", "fuse_gate"} <= rules(model)
    assert_right(model, 320)


def test_cuda_more_rows_take_the_kernels_that_one_row_skips():
    assert_right(layer(256, 24, rows="M"), 256, counts=(1, 2, 1, 30))


@pytest.mark.parametrize(
    ("end", "fused"),
    [
        ("m = ReduceMax(n) a = Mul(p, q) y = Add(a, m)", {"fuse_gate"}),
        ("m = ReduceMax(p) a = Mul(p, q) y = Add(a, m)", {"fuse_norm"}),
        ("t = Transpose(p) y = Mul(t, q)", {"fuse_norm"}),
    ],
)
def test_cuda_what_others_read_is_still_stored(end, fused):
    model = layer(256, 12, end=end)
    assert rules(model) & {"fuse_norm", "fuse_gate"} <= fused
    assert_right(model, 256)


def test_cuda_keeps_a_scatter_onto_a_product_in_panels(monkeypatch):
    skip_unless_present("cuda")
    monkeypatch.setattr(block_products, "PANEL_BYTES", 1)
    graph = """(float[M, 64] x, int64[M, 2] at, float[M, 2] new) => (float y) {
        logits = com.microsoft.MatMulNBits<K = 64, N = 600, bits = 4, block_size = 32>(x, w, scales)
        y = ScatterElements<axis = 1>(logits, at, new)
    }"""
    codes = np.random.default_rng(0).integers(0, 256, (600, 2, 16), np.uint8)
    model = parse(graph, 17, {"com.microsoft": 1}, w=codes, scales=random(1200) / 16)
    feeds = [
        {"x": random(n, 64), "at": np.array([[3, 77]] * n), "new": random(n, 2)} for n in (1, 9)
    ]
    assert_matches_onnxruntime(model, feeds, "cuda")


def test_cuda_blocks_take_several_tiles_of_a_wide_matrix():
    assert_right(layer(32, 9001), 32)


@pytest.mark.parametrize("rows", ["M", 40])
def test_cuda_prompts_unpack_a_panel_at_a_time(rows, monkeypatch):
    monkeypatch.setattr(block_products, "PANEL_BYTES", 1)
    model = layer(128, 600, rows=rows)
    compilation = compile_for(model, gpu_target(75))
    (segment,) = compilation.schedule.steps
    panels = [x for x in segment.kernels if x.output.name.startswith("unpacked")]
    assert len(panels) == 6 and (rows == 40 or len({x.template for x in panels}) == 1)
    counts = (1, 5, 40) if rows == "M" else (40,)
    assert_right(model, 128, counts, disabled=("decode_tiles",))
    assert_right(model, 128, counts)
