"""Times llama.cpp's Q4_0 on the same shapes, in a virtual environment of its own.

pip install gguf onnx llama-cpp-python --no-binary llama-cpp-python
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks.decoders.files import SHAPES

PASTS, CAPACITY, RUNS = (128, 2048), 4096, 30
Q4_0 = gguf.GGMLQuantizationType.Q4_0


def matrices(shape):
    """Each name with its rows and its depth."""
    width, inner, shared = shape.width, shape.feed_forward, shape.shared_heads * shape.head_size
    layer = {"attn_q": (width, width), "attn_k": (shared, width), "attn_v": (shared, width)}
    layer |= {"attn_output": (width, width), "ffn_down": (width, inner)}
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (inner, width))
    ends = dict.fromkeys(["token_embd", "output"], (shape.vocabulary, width))
    return ends | {f"blk.{n}.{name}": x for n in range(shape.layers) for name, x in layer.items()}


def write_gguf(path, shape):
    writer, generator = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(CAPACITY)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.shared_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    for name, (rows, depth) in matrices(shape).items():
        few = generator.standard_normal((61, depth), np.float32) * depth**-0.5
        blocks = gguf.quantize(few, Q4_0)
        blocks = np.resize(blocks, (rows, blocks.shape[1]))
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=Q4_0)
    norms = [f"blk.{n}.{part}" for n in range(shape.layers) for part in ("attn", "ffn")]
    for name in [*norms, "output"]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(shape.width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def token_milliseconds(model, past):
    model.eval([position % 1000 for position in range(model.n_tokens, past)])
    times = []
    for _ in range(RUNS):
        model.n_tokens, began = past, time.perf_counter()
        model.eval([1])
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.decoders.llama", description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="default: all cores")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder) / "model.gguf", SHAPES[arguments.size])
        threads = dict.fromkeys(["n_threads", "n_threads_batch"], arguments.threads)
        model = llama_cpp.Llama(str(path), n_ctx=CAPACITY, verbose=False, **threads)
        for past in PASTS:
            print(f"a token after {past:,}: {token_milliseconds(model, past):.3f} ms", flush=True)


if __name__ == "__main__":
    main()
