"""Converts models to float16 files with onnxruntime's tool, and runs them on every case.

Errors are against the float32 original. lockstep's may be 1e-2, or twice what rounding the same
file's tensors to float16 costs in the reference interpreter, for a model that amplifies rounding.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

from benchmarks.checking import PROVIDERS, open_lockstep, print_header, print_row
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from lockstep.diagnosis.tolerances import relative_error
from lockstep.models.runner import open_reference
from lockstep.tools.engines import open_onnxruntime


def worst_error(actual, expected, positions):
    return max(relative_error(actual[i], expected[i]) for i in positions)


def check_model(cache, name, device, folder):
    path = Path(folder, f"{name}.onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        onnx.save(convert_float_to_float16(onnx.load(cache.path(name)), keep_io_types=True), path)
    ours, original = open_lockstep(path, device), open_onnxruntime(cache.path(name))
    reference = open_reference(path)
    # The order of detections with nearly equal scores is arbitrary.
    kept = [i for i, x in enumerate(ours.get_outputs()) if not x.name.startswith("detection_")]
    passed = True
    for case, feed in cache.read_inputs(name).items():
        expected = original.run(None, feed)
        error, rounding = worst_error(ours.run(None, feed), expected, kept), ""
        if not (is_right := error <= 1e-2):
            unavoidable = worst_error(reference.run(feed), expected, kept)
            is_right, rounding = error <= 2 * unavoidable, f"{unavoidable:.1e}"
        print_row(name, case, f"{error:.1e}", rounding, "ok" if is_right else "MISS")
        passed &= is_right
    return passed


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.half_files", description=__doc__)
    add_model_arguments(parser, default=["yolov8n", "efficientdet"])
    parser.add_argument("--on", choices=PROVIDERS, default="cpu")
    arguments = parser.parse_intermixed_args()
    cache, names = chosen_models(parser, arguments)
    print_header("model", "case", "error", "the reference's error", "verdict")
    with tempfile.TemporaryDirectory() as folder:
        passed = [check_model(cache, name, arguments.on, folder) for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
