"""The variants of a model have one copy of its packed weights: on the disk, and on each device."""

import gc
import weakref

import numpy as np
import onnx
import pytest
from support.building import flipped
from support.engines import assert_same, skip_unless_present
from support.models import parse, random

from lockstep import InferenceSession
from lockstep.compiler.codegen.weights import Weights
from lockstep.dtypes import DType
from lockstep.program.program import Program

# The weights are far larger than a variant's code, so an entry's size shows whether it holds them.
X, W = random(2, 256), random(256, 1024) / 32
# Each value of `axes` needs a variant of its own, since it decides the loops of a kernel.
SUM = """(float[N, 256] x, int64[1] axes) => (float y) {
    p = MatMul(x, w)
    y = ReduceSum<keepdims = 0>(p, axes)
}"""


@pytest.fixture
def path(tmp_path):
    onnx.save(parse(SUM, w=W), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def run_variants(path, provider="CPUExecutionProvider", axes=(0, 1)):
    session = InferenceSession(path, providers=[provider])
    for axis in axes:
        assert_same(session.run(None, {"x": X, "axes": [axis]}), [(X @ W).sum(axis)])
    return session._runner.variants.recent[: len(axes)]


def large_entries(cache):
    return [entry for entry in cache.glob("*.program") if entry.stat().st_size > W.nbytes]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_variants_share_their_weights(path, cache, device):
    skip_unless_present(device)
    for _ in ("compiled", "from the cache"):
        variants = run_variants(path, f"{device.upper()}ExecutionProvider")
        first, second = (variant._installed.weights[1:] for variant in variants)
        assert first and first == second
        first, second = (variant.program.weights[1:] for variant in variants)
        assert first == second
    assert len(large_entries(cache)) == 1 < len(list(cache.glob("*.program")))


def test_a_shared_piece_leaves_no_duplicate_in_memory():
    def program(own):
        weights = Weights()
        for values in (W, own):
            weights.add(values, DType.of(W.dtype))
        return Program(*[None] * 9, weights=weights.finish(), recipe=None)

    loaded, second = {}, program(-W)
    first, block = program(2 * W).sharing(loaded), weakref.ref(second.weights[1].content.base)
    second = second.sharing(loaded)
    gc.collect()
    assert block() is None and second.weights[1] is first.weights[1]
    assert np.array_equal(second.weights[2].content.view(W.dtype), -W.ravel())


@pytest.mark.parametrize("fate", ["deleted", "damaged"])
def test_the_entry_that_holds_the_weights_is_replaced(path, cache, fate):
    run_variants(path)
    (holder,) = large_entries(cache)
    if fate == "deleted":
        holder.unlink()
    else:
        holder.write_bytes(flipped(holder.read_bytes(), holder.stat().st_size - W.nbytes // 2))
    run_variants(path, axes=(1, 0))
    written = {entry: entry.stat().st_mtime_ns for entry in cache.glob("*.program")}
    run_variants(path)
    assert written == {entry: entry.stat().st_mtime_ns for entry in cache.glob("*.program")}
    assert len(large_entries(cache)) == 1
