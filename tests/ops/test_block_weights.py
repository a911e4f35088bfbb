"""Products with block-quantized weights, which stay packed."""

import functools

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import (
    open_model,
    relative_error,
    run,
    run_onnxruntime,
    skip_unless_present,
)
from support.models import parse, random
from support.prepacking import for_mixed_gemm

from lockstep.compiler.schedule.cpu import block_products
from lockstep.program.target import CPU_TARGETS
from lockstep.runtime.processor import TARGET_VARIABLE, runnable_targets

MICROSOFT = {"com.microsoft": 1}


def nbits(bits=4, block=32, zeros=None, level=0, depth=160, columns=37, kind="float", rows="M"):
    """With a residual, which becomes the product's epilogue."""
    generator, blocks = np.random.default_rng(0), -(-depth // block)
    dtype = np.float16 if kind == "float16" else np.float32
    constants = {
        "w": generator.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "scale": (random(columns, blocks) / 2**bits).astype(dtype),
    }
    if zeros == "packed":
        constants["zero"] = generator.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    elif zeros == "real":
        constants["zero"] = generator.uniform(0, 2**bits, (columns, blocks)).astype(dtype)
    attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
    graph = f"""({kind}[{rows}, {depth}] x, {kind}[{rows}, {columns}] residual) => ({kind} y) {{
        p = com.microsoft.MatMulNBits<{attributes}>(x, w, scale{", zero" if zeros else ""})
        y = Add(p, residual)
    }}"""
    return parse(graph, domains=MICROSOFT, **constants)


def feed(rows, depth=160, columns=37, dtype=np.float32):
    x, residual = random(rows, depth, seed=rows), random(rows, columns, seed=1)
    return {"x": x.astype(dtype), "residual": residual.astype(dtype)}


FORMATS = [(4, 32, None), (4, 16, "packed"), (8, 64, "packed"), (2, 32, None), (4, 128, "real")]


def assert_matches(model, device, expected, counts=(1, 3, 17), limit=2e-6):
    runner = open_model(model, device)
    for rows in counts:
        assert relative_error(runner.run(feed(rows))[0], expected(feed(rows))[0]) < limit


@pytest.mark.parametrize(("bits", "block", "zeros"), FORMATS)
def test_exact_products_match_onnxruntime(bits, block, zeros, device):
    model = nbits(bits, block, zeros)
    assert_matches(model, device, lambda x: run_onnxruntime(model, x))


@pytest.mark.parametrize("place", ["avx512-vnni", "avx512", "avx2-vnni", "avx2", "cuda"])
@pytest.mark.parametrize(("bits", "block", "zeros"), FORMATS[:4])
def test_every_target_quantizes_activations_alike(bits, block, zeros, place, monkeypatch):
    skip_unless_present(place)
    if place != "cuda":
        if place not in runnable_targets():
            pytest.skip(f"this processor lacks {place}")
        monkeypatch.setenv(TARGET_VARIABLE, place)
    model = nbits(bits, block, zeros, level=4)
    device = "cuda" if place == "cuda" else "cpu"
    assert_matches(model, device, lambda x: run(model, x, "reference"))


def test_quantized_activations_err_no_more_than_onnxruntime():
    model, x = nbits(level=4), feed(20)
    (exact,), (ours,) = run_onnxruntime(nbits(), x), run(model, x, "cpu")
    assert (
        0
        < relative_error(ours, exact)
        <= 1.05 * relative_error(run_onnxruntime(model, x)[0], exact)
    )


@pytest.mark.parametrize("level", [0, 4])
def test_unusual_activations_stay_in_their_rows(level, device):
    model, x = nbits(level=level), feed(6)
    x["x"][0, 5], x["x"][1, 40], x["x"][2] = np.nan, np.inf, 0
    x["x"][3] *= 1e-30
    x["x"][4] *= 1e30
    x["residual"][:] = 0
    (y,), (exact,) = run(model, x, device), run_onnxruntime(nbits(), x)
    assert np.isnan(y[0]).all() and not np.isfinite(y[1]).any() and not y[2].any()
    assert all(relative_error(y[row], exact[row]) < 0.01 for row in (3, 4, 5))


def test_many_rows_take_several_blocks():
    for level in (0, 4):
        model = nbits(level=level)
        assert_matches(model, "cpu", lambda x, m=model: run(m, x, "reference"), counts=(600,))


def prepacked(model, bits, layout):
    packed = onnx.ModelProto.FromString(model.SerializeToString())
    codes = onnx.numpy_helper.to_array(packed.graph.initializer[0])
    rows = codes.reshape(len(codes), -1)
    packed.graph.initializer[0].raw_data = for_mixed_gemm(rows, bits, layout == 2).tobytes()
    packed.graph.node[0].attribute.append(onnx.helper.make_attribute("weight_prepacked", layout))
    return packed


@pytest.mark.parametrize(("bits", "layout"), [(2, 1), (4, 1), (4, 2), (8, 2)])
def test_weights_that_are_prepacked_for_cuda(bits, layout):
    model, x = nbits(bits, 64, depth=192, columns=32), feed(3, 192, 32)
    (y,) = run(prepacked(model, bits, layout), x, "reference")
    assert relative_error(y, run_onnxruntime(model, x)[0]) < 2e-6


def test_no_rows(device):
    assert run(nbits(), feed(0), device)[0].shape == (0, 37)


@pytest.mark.parametrize("rows", [1, 12])
def test_float16_with_fixed_rows(rows, device):
    model, x = nbits(kind="float16", rows=rows), feed(rows, dtype=np.float16)
    assert relative_error(run(model, x, device)[0], run_onnxruntime(model, x)[0]) < 1e-3


@pytest.mark.parametrize(("bits", "block", "zeros"), FORMATS[:4])
def test_cuda_tensor_cores_decode_float16(bits, block, zeros):
    skip_unless_present("cuda")
    model = nbits(bits, block, zeros, depth=1280, kind="float16")
    sources = compile_for(
        nbits(bits, block, zeros, depth=1280, kind="float16", rows=2), gpu_target(80)
    ).sources
    assert any("nvvm.mma" in source.text for source in sources.values())
    runner = open_model(model, "cuda")
    for x in (feed(rows, 1280, dtype=np.float16) for rows in (1, 11, 33)):
        assert relative_error(runner.run(x)[0], run(model, x, "reference")[0]) < 5e-4


@pytest.mark.parametrize("target", [CPU_TARGETS["avx2"], CPU_TARGETS["neon"], gpu_target(61)])
def test_weights_stay_packed(target):
    model = nbits(level=4, depth=512, columns=96)
    (segment,) = compile_for(model, target).schedule.steps
    stored = sum(x.size * buffer.dtype.itemsize for buffer, x in segment.constants.items())
    assert stored == 96 * 512 * 5 // 8


def stored_bits(model, weights):
    (segment,) = compile_for(model).schedule.steps
    return 8 * sum(x.size * y.dtype.itemsize for y, x in segment.constants.items()) / weights


def assert_product(model, device, depth, reference=run_onnxruntime):
    runner = open_model(model, device)
    for x in ({"x": random(rows, depth)} for rows in (1, 9)):
        assert relative_error(runner.run(x)[0], reference(model, x)[0]) < 2e-6


def bnb4(kind, depth, is_transposed=1):
    attributes = f"K={depth}, N=33, block_size=64, quant_type={kind}, transB={is_transposed}"
    return parse(
        f"(float[M, L] x) => (float y) {{ y = com.microsoft.MatMulBnb4<{attributes}>(x, w, s) }}",
        domains=MICROSOFT,
        w=np.random.default_rng(0).integers(0, 256, -(-33 * depth // 2), np.uint8),
        s=random(-(-33 * depth // 64)),
    )


@pytest.mark.parametrize(("kind", "depth"), [(0, 96), (1, 128), (1, 21)])
def test_bitsandbytes_codebooks(kind, depth, device):
    assert_product(bnb4(kind, depth), device, depth)


def test_bitsandbytes_weights_that_are_not_transposed(device):
    """onnxruntime's CPU does not compute this form."""
    (transposed,) = run_onnxruntime(bnb4(1, 64), {"x": np.eye(64, dtype=np.float32)})
    assert_product(bnb4(1, 64, 0), device, 33, lambda _, x: [x["x"] @ transposed.T])


def test_blocks_that_are_scattered_over_the_depth(device):
    generator = np.random.default_rng(0)
    model = parse(
        """(float[M, 128] x) => (float y) {
            y = com.microsoft.MatMulNBits<K=128, N=64, block_size=32>(x, w, scale, "", groups)
        }""",
        domains=MICROSOFT,
        w=generator.integers(0, 256, (64, 4, 16), np.uint8),
        scale=random(64, 4),
        groups=generator.permutation(np.arange(128, dtype=np.int32) // 32),
    )
    assert stored_bits(model, 64 * 128) <= 6
    assert_product(model, device, 128)


@pytest.mark.parametrize(
    ("dtype", "has_zeros", "axis", "bits"),
    [
        ("int4", False, 0, 5),
        ("uint4", True, 0, 5.5),
        ("int8", True, 0, 9.5),
        ("int4", False, 1, 32),
    ],
)
def test_a_blocked_dequantization_before_a_matmul(dtype, has_zeros, axis, bits, device):
    limits, blocks = ml_dtypes.iinfo(dtype), (3, 64) if axis == 0 else (96, 2)
    draw = functools.partial(np.random.default_rng(0).integers, limits.min, limits.max + 1)
    model = parse(
        f"""(float[M, 96] x) => (float y) {{
            w = DequantizeLinear<axis={axis}, block_size=32>(codes, scale{", zero" * has_zeros})
            y = MatMul(x, w)
        }}""",
        codes=draw((96, 64)).astype(dtype),
        scale=random(*blocks),
        **({"zero": draw(blocks).astype(dtype)} if has_zeros else {}),
    )
    assert stored_bits(model, 96 * 64) == bits
    assert_product(model, device, 96)


def test_a_last_block_that_is_not_full_stays_packed(device):
    codes = np.random.default_rng(0).integers(-8, 8, (312, 64)).astype("int4")
    graph = """(float[M, 312] x) => (float y) {
        w = DequantizeLinear<axis=0, block_size=128>(codes, scale) y = MatMul(x, w) }"""
    model = parse(graph, codes=codes, scale=random(3, 64))
    assert stored_bits(model, 312 * 64) < 5
    assert_product(model, device, 312)


def test_a_cpu_without_integer_products_rounds_alike(monkeypatch):
    monkeypatch.setattr(block_products, "INTEGER_PRODUCTS", [])
    model = nbits(level=4, block=64)
    assert_matches(model, "cpu", lambda x: run(model, x, "reference"))


def test_a_codebook_in_narrow_vectors(monkeypatch):
    assert "unpack_panel" in "".join(compile_for(bnb4(1, 64), CPU_TARGETS["neon"]).sources)
    if "avx2" not in runnable_targets():
        pytest.skip("this processor lacks avx2")
    monkeypatch.setenv(TARGET_VARIABLE, "avx2")
    assert_product(bnb4(1, 64), "cpu", 64)
