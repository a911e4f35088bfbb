"""Talks to SmolLM2-135M-Instruct, whose 4-bit weights stay 4-bit.

onnxruntime-genai's builder downloads the model (270 MB) and converts it, once:

pip install onnxruntime-genai onnx-ir torch transformers
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \
    -o smollm2 -p int4 -e cpu --extra_options hf_token=false

pip install "tokenizers>=1"
python examples/chat.py smollm2
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import lockstep

LONGEST_ANSWER = 256

parser = argparse.ArgumentParser(description="Answers each line of the standard input.")
parser.add_argument("folder", type=Path, help="what the builder has written")
folder = parser.parse_args().folder
settings = json.loads((folder / "genai_config.json").read_text())["model"]
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
# The GPU if there is one. The first start compiles the model, and later ones find it in the cache.
session = lockstep.InferenceSession(
    folder / "model.onnx", providers=lockstep.get_available_providers()
)

# The keys and values of all tokens so far.
shape = 1, settings["decoder"]["num_key_value_heads"], 0, settings["decoder"]["head_size"]
pasts = [port.name for port in session.get_inputs() if port.name.startswith("past_key_values")]
presents = [name.replace("past_key_values", "present") for name in pasts]
cache = {name: np.zeros(shape, np.float32) for name in pasts}


def token_after(tokens):
    """Adds the tokens to the cache, and gives the likeliest next one."""
    length = cache[pasts[0]].shape[2] + len(tokens)
    if length > settings["context_length"]:
        sys.exit(f"The model's context of {settings['context_length']} tokens is full.")
    feed = {"input_ids": np.int64([tokens]), "attention_mask": np.ones((1, length), np.int64)}
    logits, *grown = session.run(["logits", *presents], feed | cache)
    cache.update(zip(pasts, grown, strict=True))
    return int(logits[0, -1].argmax())


def answer(prompt):
    """Yields the text as it grows. A character may take several tokens."""
    tokens, shown = [token_after(tokenizer.encode(prompt).ids)], 0
    while tokens[-1] != settings["eos_token_id"] and len(tokens) < LONGEST_ANSWER:
        text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
        yield text[shown:]
        shown = len(text)
        tokens.append(token_after(tokens[-1:]))


opening = "<|im_start|>system\nYou are a helpful assistant."
print("> ", end="", flush=True)
for line in sys.stdin:
    turn = f"<|im_end|>\n<|im_start|>user\n{line.strip()}<|im_end|>\n<|im_start|>assistant\n"
    for piece in answer(opening + turn):
        print(piece, end="", flush=True)
    opening = ""
    print("\n> ", end="", flush=True)
print()
