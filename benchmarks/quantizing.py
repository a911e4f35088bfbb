"""Quantizes models to int8 with lockstep and with onnxruntime's `quantize_static`.

Both tools get the same feeds. onnxruntime runs all the results, with exact sums, on other feeds.
An error is the relative L2 distance from the float32 model's output.
"""

import argparse
import contextlib
import io
import itertools
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from benchmarks.checking import print_header, print_row
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from benchmarks.zoo.cache import seeded
from benchmarks.zoo.material import IMAGENET, UNIT, nchw, photos, tokens
from benchmarks.zoo.models import MINILM
from lockstep.diagnosis.tolerances import relative_error
from lockstep.tools.quantize import quantize_model

CALIBRATING, JUDGING = 32, 16


def crops(name, norm, size):
    """Random parts of the photographs, from a third of each side to all of it."""

    def make(cache, rng):
        larger = int(size * rng.uniform(1, 3))
        top, left = rng.integers(larger - size + 1, size=2)
        image = photos(cache, rng, 2, larger, larger)[rng.integers(2), None]
        return {name: nchw(image[:, top : top + size, left : left + size], norm)}

    return make


def text(cache, rng):
    """Of one length, which the histograms of `quantize_static` need."""
    feed = tokens(MINILM, rng, 2, 48)
    return feed | {"token_type_ids": np.zeros_like(feed["input_ids"])}


FEEDS = {
    "resnet50": crops("pixel_values", IMAGENET, 224),
    "yolov8n": crops("images", UNIT, 320),
    "minilm": text,
}
# In one norm, YOLO's boxes would hide its scores.
PARTS = {"yolov8n": {"boxes": np.s_[:, :4], "scores": np.s_[:, 4:]}}
OPERATORS = {"all operators": None, "products alone": ["Conv", "Gemm", "MatMul"]}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def peer_files(model, feeds, folder, methods):
    """Per channel, which needs opset 13, after onnxruntime's own preprocessing."""
    proto, prepared = onnx.load(model), folder / "prepared.onnx"
    if proto.opset_import[0].version < 13:
        onnx.save(onnx.version_converter.convert_version(proto, 13), model := folder / "13.onnx")
    quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
    for method, (label, operators) in itertools.product(methods, OPERATORS.items()):
        with contextlib.redirect_stdout(io.StringIO()):
            quantization.quantize_static(
                prepared,
                path := folder / "theirs.onnx",
                Reader(feeds),
                per_channel=True,
                op_types_to_quantize=operators,
                activation_type=quantization.QuantType.QUInt8,
                calibrate_method=quantization.CalibrationMethod[method],
            )
        yield f"quantize_static, {method}, {label}", path


def outputs_of(name, path, feeds):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    outputs = [session.run(None, feed)[0] for feed in feeds]
    parts = PARTS.get(name, {"output": ...})
    return {part: np.concatenate([x[at].ravel() for x in outputs]) for part, at in parts.items()}


def compare_tools(cache, name, folder, methods):
    rng, model = seeded(f"quantizing {name}"), cache.path(name)
    feeds = [FEEDS[name](cache, rng) for _ in range(CALIBRATING + JUDGING)]
    calibrating, judging = feeds[:CALIBRATING], feeds[CALIBRATING:]
    exact = outputs_of(name, model, judging)

    def judge(tool, path):
        actual = outputs_of(name, path, judging)
        errors = {part: relative_error(actual[part], exact[part]) for part in exact}
        print_row(name, tool, ", ".join(f"{part} {x:.4f}" for part, x in errors.items()))
        return np.array(list(errors.values()))

    quantize_model(model, folder / "ours.onnx", calibrating, seconds=0)
    ours = judge("lockstep quantize", folder / "ours.onnx")
    theirs = [judge(*x) for x in peer_files(model, calibrating, folder, methods)]
    return all((ours <= errors).all() for errors in theirs)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.quantizing", description=__doc__)
    add_model_arguments(parser, default=list(FEEDS))
    parser.add_argument("--methods", default="MinMax,Percentile", help="quantize_static's")
    arguments = parser.parse_intermixed_args()
    cache, names = chosen_models(parser, arguments)
    if others := [name for name in names if name not in FEEDS]:
        parser.error(f"there are no feeds for {', '.join(others)}; choose from {', '.join(FEEDS)}")
    logging.disable(logging.WARNING)
    print_header("model", "tool", "error")
    with tempfile.TemporaryDirectory() as folder:
        passed = [
            compare_tools(cache, x, Path(folder), arguments.methods.split(",")) for x in names
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
