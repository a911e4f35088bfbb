"""Runs sequences of calls that never repeat a shape, and counts the compiles that they cause.

`distilgpt2-kv` generates 100 tokens, and `minilm` runs every length from 2 to 256. Every result is
checked against onnxruntime. The exit status is 1 for a wrong one, or a compile after loading.
"""

import argparse
import sys

import numpy as np

from benchmarks.checking import print_header, print_row
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from lockstep.diagnosis.tolerances import relative_error
from lockstep.models.runner import open_compiled
from lockstep.program.target import Options
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.tools.engines import open_onnxruntime


def generation(cases):
    """Yields feeds, and is sent the outputs of each."""
    feed = cases["prefill-1x32"]
    names = [name for name in feed if name.startswith("past")]
    for _ in range(100):
        logits, *present = yield feed
        length = feed["attention_mask"].shape[1]
        feed = dict(zip(names, present, strict=True)) | {
            "input_ids": logits[:, -1:].argmax(-1),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.array([[length]]),
        }


def every_length(cases):
    for length in range(2, 257):
        yield {name: np.resize(rows[0], (1, length)) for name, rows in cases["32x128"].items()}


SEQUENCES = {"distilgpt2-kv": generation, "minilm": every_length}


def check_model(cache, name):
    ours = open_compiled(cache.path(name), CpuDevice(), Options())
    theirs, feeds = open_onnxruntime(cache.path(name)), SEQUENCES[name](cache.read_inputs(name))
    errors, outputs = [], None
    while True:
        try:
            feed = feeds.send(outputs)
        except StopIteration:
            break
        outputs = ours.run(feed)
        errors.append(max(map(relative_error, outputs, theirs.run(None, feed))))
    later_variants = len(ours.variants.recent) - 1
    print_row(name, len(errors), later_variants, f"{max(errors):.1e}")
    return later_variants == 0 and max(errors) <= 1e-4


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.new_shapes", description=__doc__)
    add_model_arguments(parser, default=list(SEQUENCES))
    cache, names = chosen_models(parser, parser.parse_intermixed_args())
    if unknown := set(names) - set(SEQUENCES):
        parser.error(f"there is no sequence of shapes for {', '.join(sorted(unknown))}")
    print_header("model", "calls", "compiles after loading", "worst error")
    passed = [check_model(cache, name) for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
