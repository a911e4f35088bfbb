"""Products with block-quantized weights, which stay packed."""

import numpy as np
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

from lockstep.program.target import CPU_TARGETS
from lockstep.runtime.cpu.processor import TARGET_VARIABLE, runnable_targets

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
        nbits(bits, block, zeros, depth=1280, kind="float16", rows=1), gpu_target(80)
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
