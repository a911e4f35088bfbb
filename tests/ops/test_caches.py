"""Attention over key-value caches, which onnxruntime's kernels define, and their use in place."""

import ml_dtypes
import numpy as np
import onnx.reference
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import (
    assert_matches_onnxruntime,
    assert_same,
    open_model,
    run_onnxruntime,
    skip_unless_present,
)
from support.models import contrib_model, parse, random
from support.sessions import calls_to, session_on

import lockstep
from lockstep.errors import InvalidArgument
from lockstep.runtime.cpu.device import CpuWorkspace
from lockstep.runtime.cuda.workspace import CudaWorkspace
from lockstep.runtime.execution import Execution

OUTPUTS = "float y, float keys, float values"
INPUTS = "q, k, v, past_keys, past_values, lasts, total"
ANGLES = {"cosines": np.cos(random(1400, 8)), "sines": np.sin(random(1400, 8))}


def step(tokens, rows, lasts, heads=(6, 2), depth=16, dtype=np.float32):
    batch, (queries, shared) = len(lasts), heads
    return {
        "q": random(batch, tokens, queries * depth, dtype=dtype),
        "k": random(batch, tokens, shared * depth, dtype=dtype, seed=1),
        "v": random(batch, tokens, shared * depth, dtype=dtype, seed=2),
        "past_keys": random(batch, shared, rows, depth, dtype=dtype, seed=3),
        "past_values": random(batch, shared, rows, depth, dtype=dtype, seed=4),
        "lasts": np.int32(lasts),
        "total": np.array(max(lasts) + 1, np.int32),
    }


def grouped(feed, attributes="", inputs=INPUTS, heads=(6, 2), outputs=OUTPUTS, **weights):
    """The heads have a fixed size, as those of a real model do."""
    counts = "num_heads = {}, kv_num_heads = {}".format(*heads)
    node = f"GroupQueryAttention <{counts}{attributes}> ({inputs})"
    return with_fixed_widths(contrib_model(outputs, node, feed, **weights), feed)


def with_fixed_widths(model, feed):
    for given in model.graph.input:
        shape, dimensions = feed[given.name].shape, given.type.tensor_type.shape.dim
        if feed[given.name].dtype != np.int32 and given.name != "bias":
            for axis in [1, 3] if len(shape) == 4 else [len(shape) - 1]:
                dimensions[axis].dim_value = shape[axis]
    return model


@pytest.mark.parametrize(
    ("heads", "depth", "attributes", "more"),
    [
        ((6, 2), 16, ", do_rotary = 1", ", cosines, sines"),
        ((9, 1), 72, ", local_window_size = 70, softcap = 3.0", ', "", "", "", "", sinks'),
    ],
    ids=["rotary", "window and sinks"],
)
def test_prompts_and_tokens_after_pasts_of_any_length(device, heads, depth, attributes, more):
    cases = [(19, 0, [18, 7]), (1, 19, [19, 4]), (1, 1300, [1100, 0, 64]), (21, 200, [150])]
    feeds = [step(*case, heads, depth) for case in cases]
    weights = ANGLES | {"sinks": 3 * random(heads[0])}
    model = grouped(feeds[0], attributes, INPUTS + more, heads, **weights)
    runner = open_model(model, device)
    for feed in feeds:
        actual, expected = runner.run(feed), run_onnxruntime(model, feed)
        for results in (actual, expected) if feed is feeds[0] else ():
            results[0][1, 8:] = 0  # Padding
        assert_same(actual, expected)
    assert runner.variants.built == 1


@pytest.mark.parametrize("attributes", ["", ", local_window_size = 200"])
def test_long_prompts_have_blocks_of_keys_that_all_queries_see(device, attributes):
    feeds = [step(330, 0, [329, 329]), step(450, 77, [526])]
    assert_matches_onnxruntime(grouped(feeds[0], attributes), feeds, device)


def test_a_prompt_with_wide_heads(device):
    feed = step(20, 50, [69], (2, 1), 512)
    assert_matches_onnxruntime(grouped(feed, heads=(2, 1)), feed, device)


def test_a_token_in_float16(device):
    feed = step(1, 300, [299, 100], (8, 2), 64, np.float16)
    model = grouped(feed, heads=(8, 2), outputs=OUTPUTS.replace("float", "float16"))
    assert_matches_onnxruntime(model, feed, device, rtol=2e-3, atol=1e-3)


def test_a_cache_of_bfloat16_is_read_where_it_lies(device):
    narrow = ml_dtypes.bfloat16
    feeds = [step(tokens, 90, [80], dtype=narrow) for tokens in (1, 5)]
    runner = open_model(grouped(feeds[0], outputs=OUTPUTS.replace("float", "bfloat16")), device)
    for feed in feeds:
        wide = {name: np.float32(x) if x.dtype == narrow else x for name, x in feed.items()}
        expected = run_onnxruntime(grouped(wide), wide)[0]
        assert_same(np.float32(runner.run(feed)[0]), expected, rtol=1e-2, atol=4e-3)


def bound_in_place(device, model, feed, pairs):
    """A function that runs a feed with the caches in one buffer each, and those buffers."""
    skip_unless_present(device)
    session = session_on(device, model)
    caches = {x: lockstep.OrtValue.ortvalue_from_numpy(feed[x].copy(), device) for x in pairs}
    binding = session.io_binding()
    binding.bind_output("y", device)
    for past, present in pairs.items():
        binding.bind_ortvalue_input(past, caches[past])
        binding.bind_ortvalue_output(present, caches[past])

    def run(feed):
        for name in feed.keys() - pairs.keys():
            binding.bind_cpu_input(name, feed[name])
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return run, list(caches.values())


PAIRS = {"past_keys": "keys", "past_values": "values"}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_shared_buffer_is_touched_only_where_it_is_in_use(device, monkeypatch):
    stepped = calls_to(monkeypatch, Execution, "run")
    growing = step(5, 0, [4])
    model = grouped(growing, ", do_rotary = 1", INPUTS + ", cosines, sines", **ANGLES)
    unused = dict.fromkeys(PAIRS, np.full((1, 2, 90, 16), np.nan, np.float32))
    run, caches = bound_in_place(device, model, unused, PAIRS)
    for length in range(5, 11):
        y, *presents = run_onnxruntime(model, growing)
        assert_same(run(growing), y)
        assert_same([x.numpy()[:, :, :length] for x in caches], presents)
        assert all(np.isnan(x.numpy()[:, :, length:]).all() for x in caches)
        growing = step(1, 0, [length]) | dict(zip(PAIRS, presents, strict=True))
    # The prompt, the token that reshapes the output, and the one that is recorded.
    assert len(stepped) == 3
    before = [x.numpy().copy() for x in caches]
    for last in (-1, 90):
        with pytest.raises(InvalidArgument, match="seqlens_k"):
            run(growing | {"lasts": np.int32([last])})
    with pytest.raises(InvalidArgument, match="Output 'keys'"):
        run(growing | {"total": np.array(91, np.int32)})
    assert_same([x.numpy() for x in caches], before, 0, 0)


@pytest.mark.parametrize(("heads", "depth"), [((6, 2), 16), ((10, 1), 144)])
def test_cuda_attention_rotates_and_stores_a_float16_token(heads, depth):
    rotations = {name: np.float16(x) for name, x in ANGLES.items()}
    feed = step(1, 200, [199, 0, 64], heads, depth, np.float16)
    outputs, inputs = OUTPUTS.replace("float", "float16"), INPUTS + ", cosines, sines"
    model = grouped(feed, ", do_rotary = 1", inputs, heads, outputs, **rotations)
    run_in_place, caches = bound_in_place("cuda", model, feed, PAIRS)
    runner = open_model(model, "cuda")
    expected = open_model(model, "reference").run(feed)
    assert_same(runner.run(feed), expected, rtol=2e-3, atol=2e-3)
    assert_same(run_in_place(feed), expected[0], rtol=2e-3, atol=2e-3)
    for cache, past, present in zip(caches, PAIRS, expected[1:], strict=True):
        wanted, new = feed[past].copy(), (range(3), slice(None), feed["lasts"])
        wanted[new] = present[new]
        assert_same(cache.numpy(), wanted, rtol=2e-3, atol=0)
    before = [x.numpy().copy() for x in caches]
    with pytest.raises(InvalidArgument, match="seqlens_k"):
        run_in_place(feed | {"k": -feed["k"], "lasts": np.int32([200, -1, 200])})
    assert_same([x.numpy() for x in caches], before, 0, 0)


def test_attention_for_one_token_needs_no_scatter_and_keeps_its_cache_in_place():
    feed = step(1, 200, [199], dtype=np.float16)
    model = grouped(feed, outputs=OUTPUTS.replace("float", "float16"))
    for given in model.graph.input[:3]:
        given.type.tensor_type.shape.dim[1].dim_value = 1
    segment = compile_for(model, gpu_target(90)).schedule.steps[-1]
    assert "scatter" not in [x.template.kernel.kind for x in segment.kernels]
    assert len(segment.overwritable()) == 2


def test_layers_may_have_pasts_of_different_lengths(device):
    feed = step(1, 6, [5])
    model = grouped(feed | {"longer": feed["past_keys"]})
    second = model.graph.node.add()
    second.CopyFrom(model.graph.node[0])
    second.input[3:5], second.output[:] = ["longer"] * 2, ["z", "more_keys", "more_values"]
    model.graph.output.add().CopyFrom(model.graph.output[0])
    model.graph.output[-1].name = "z"
    feeds = [feed | {"longer": random(1, 2, rows, 16)} for rows in (6, 9)]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 2


def test_a_layer_without_keys_attends_to_the_past_of_another(device):
    feeds = [step(tokens, 9, [8]) for tokens in (1, 3)]
    feeds = [feed | dict.fromkeys("kv", np.zeros((1, 0, 32), np.float32)) for feed in feeds]
    model = grouped(feeds[0], ", do_rotary = 1", INPUTS + ", cosines, sines", **ANGLES)
    assert_matches_onnxruntime(model, feeds, device)


def test_a_cache_that_slides_evicts_as_onnxruntime_does(device):
    feed = step(1, 7, [0])
    model = grouped(feed, ", local_window_size = 5, sliding_window_cache = 1")
    runner, length, pasts = open_model(model, device), 0, [feed[x] for x in PAIRS]
    in_place = None if device == "reference" else bound_in_place(device, model, feed, PAIRS)
    for tokens in (3, 1, 1, 1, 1, 1, 1, 2, 11, 1):
        length += tokens
        feed = step(tokens, 7, [length - 1]) | dict(zip(PAIRS, pasts, strict=True))
        feed |= {x: feed[x] + length / 10 for x in "kv"}
        (y, *presents), (expected, *pasts) = runner.run(feed), run_onnxruntime(model, feed)
        assert_same(y, expected)
        if in_place:
            assert_same(in_place[0](feed), expected)
            presents += [x.numpy() for x in in_place[1]]
        kept = length - 3 * max(-((7 - length) // 3), 0)
        for present, past in zip(presents, pasts * 2, strict=False):
            assert_same(present[:, :, :kept], past[:, :, :kept])


def quantized(bits, mode):
    """A model, and feeds for it."""
    kind, width = ("int8", 16) if bits == 8 else ("uint8", 8)
    scales = np.float32([0.02]) if mode == "PER_TENSOR" else 0.2 + abs(random(1, 2, 1, 16)) / 4
    feeds = [
        step(tokens, rows, [rows + tokens - 1])
        | {x: np.int32(50 * random(1, 2, rows, width)).astype(kind) for x in PAIRS}
        for tokens, rows in [(4, 0), (1, 9), (2, 5)]
    ]
    attributes = f', kv_cache_bit_width = {bits}, k_quant_type = "{mode}", v_quant_type = "{mode}"'
    inputs, outputs = INPUTS + ', "", "", "", "", "", s, s', f"float y, {kind} keys, {kind} values"
    return grouped(feeds[0], attributes, inputs, outputs=outputs, s=scales), feeds


@pytest.mark.parametrize(("bits", "mode"), [(8, "PER_TENSOR"), (4, "PER_CHANNEL")])
def test_quantized_caches(device, bits, mode):
    assert_matches_onnxruntime(*quantized(bits, mode), device)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["four bits", "sliding", "wide"])
def test_a_step_makes_no_copy_of_a_large_buffer(device, kind, monkeypatch):
    rows, feed = 20_000, step(1, 9, [9])
    model = grouped(feed, f", local_window_size = {rows}, sliding_window_cache = 1")
    if kind == "four bits":
        model, (_, feed, _) = quantized(4, "PER_CHANNEL")
    elif kind == "wide":
        rows, feed = 1000, step(1, 9, [9], (8, 1), 512)
        model = grouped(feed, heads=(8, 1))
    feed |= {x: np.pad(feed[x], [(0, 0), (0, 0), (0, rows - 9), (0, 0)]) for x in PAIRS}
    run, _ = bound_in_place(device, model, feed, PAIRS)
    reserved = calls_to(monkeypatch, CpuWorkspace if device == "cpu" else CudaWorkspace, "reserve")
    assert_same(run(feed), run_onnxruntime(model, feed)[0])
    assert max(arena for arena, _ in reserved) < feed["past_keys"].nbytes


@pytest.mark.parametrize(
    "node",
    [
        """MultiHeadAttention <num_heads = 2>
            (q, k, v, "", "", "", past_keys, past_values, n, table)""",
        """DecoderMaskedMultiHeadAttention <num_heads = 2, past_present_share_buffer = 1>
            (q, k, v, mask, "", past_keys, past_values, n, beams, table, offsets)""",
    ],
    ids=["multi-head", "decoder"],
)
def test_whisper_follows_its_beams_through_a_buffer(device, node):
    feeds = []
    for beams, filled in [(1, 3), (2, 7)]:
        feed = step(1, 8, [0] * 4, (2, 2))
        del feed["lasts"], feed["total"]
        table = np.int32(np.random.default_rng(0).integers(0, beams, (4 // beams, beams, 8)))
        feed |= {"n": np.int32([filled]), "beams": np.int32([beams]), "table": table}
        feeds.append(feed | {"mask": np.int32(random(4, filled + 1) > -1)})
    model = contrib_model(OUTPUTS, node, feeds[0], offsets=random(96))
    runner = open_model(with_fixed_widths(model, feeds[0]), device)
    for feed in feeds:
        end = feed["n"][0] + 1
        actual, expected = runner.run(feed), run_onnxruntime(model, feed)
        assert_same(actual[0], expected[0])
        assert_same(*([x[:, :, end - 1] for x in both[1:]] for both in (actual, expected)))


def test_whisper_reports_the_scores_of_its_cross_attention(device):
    feed = {"q": random(2, 1, 32), "k": random(2, 2, 70, 16), "v": random(2, 2, 70, 16, seed=1)}
    node = "DecoderMaskedMultiHeadAttention <num_heads = 2, output_qk = 1> (q, k, v)"
    model = contrib_model("float y, float keys, float values, float scores", node, feed)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    assert_matches_onnxruntime(model, feed, device)


STANDARD = """(float[B, 4, S, 16] q, float[B, 2, S, 16] k, float[B, 2, C, 16] past_keys,
        float[B, 2, C, 16] past_values, int64[B] at, int64[B] used)
    => (float y, float keys, float values) {
    keys = TensorScatter(past_keys, k, at)
    values = TensorScatter(past_values, k, at)
    y = Attention <is_causal = 1> (q, keys, values, "", "", "", used)
}"""


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_standard_cache_is_updated_in_place(device):
    model = parse(STANDARD, 24)
    zeros = dict.fromkeys(PAIRS, np.zeros((2, 2, 80, 16), np.float32))
    run, caches = bound_in_place(device, model, {x: zeros[x] * np.nan for x in PAIRS}, PAIRS)
    reference, at = onnx.reference.ReferenceEvaluator(model), np.int64([0, 0])
    for tokens in (70, 1, 1):
        feed = {"q": random(2, 4, tokens, 16), "k": random(2, 2, tokens, 16) + int(at[0]) / 70}
        feed |= {"at": at, "used": at + tokens}
        y, *presents = reference.run(None, feed | zeros)
        assert_same(run(feed), y)
        zeros, at = dict(zip(PAIRS, presents, strict=True)), at + np.minimum(tokens, [70, 9])
    before = caches[0].numpy().copy()
    with pytest.raises(InvalidArgument, match="write index"):
        run(feed | {"at": np.int64([80, 80])})
    assert_same(caches[0].numpy(), before, 0, 0)
