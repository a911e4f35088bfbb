"""Times statically quantized models on the CPU: beside onnxruntime, and beside their originals.

onnxruntime's `quantize_static` makes a QDQ and a QOperator file of each model, with int8 weights
for each channel. Files that are in the folder already are used again. Each engine's distance from
the float32 original is shown. The exit status is 1 if lockstep's is over 1.5 times onnxruntime's.
LOCKSTEP_CPU_TARGET does not bind onnxruntime. To hold both engines to AVX2, see `only_avx2.c`.
"""

import argparse
import functools
import logging
import statistics
import sys
import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from benchmarks.checking import open_lockstep, print_header, print_row
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from lockstep.diagnosis.tolerances import relative_error
from lockstep.runtime.processor import host_target
from lockstep.tools.bench.timing import time_interleaved
from lockstep.tools.engines import open_onnxruntime

# With the type of the activations that onnxruntime recommends for each.
FORMS = {
    "qdq": (QuantFormat.QDQ, QuantType.QInt8),
    "qoperator": (QuantFormat.QOperator, QuantType.QUInt8),
}
MODELS = ["resnet50", "yolov8n", "mobilenet-v2", "vit-base", "ppocr-det"]
_FIRST_OPSET_WITH_AXES = 13
# Two right engines round a few codes differently, and a network amplifies that.
_MOST_ERROR_RATIO = 1.5


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def quantized(original: Path, feed, form: str, folder: Path) -> Path:
    path = folder / f"{original.stem}.{form}.onnx"
    if path.exists():
        return path
    model, (layout, activations) = onnx.load(original), FORMS[form]
    if max(x.version for x in model.opset_import if not x.domain) < _FIRST_OPSET_WITH_AXES:
        model = onnx.version_converter.convert_version(model, _FIRST_OPSET_WITH_AXES)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        prepared, result = Path(scratch, "prepared.onnx"), Path(scratch, path.name)
        onnx.save(model, prepared)
        quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            result,
            Calibration([feed]),
            quant_format=layout,
            per_channel=True,
            activation_type=activations,
            weight_type=QuantType.QInt8,
        )
        result.replace(path)
    return path


def time_model(original: Path, feed, arguments) -> list[tuple[float, float, bool]]:
    """For each form, the speeds over onnxruntime and over float32, and whether it is right."""
    sessions = {"float32": open_lockstep(original, threads=arguments.threads)}
    for form in arguments.forms:
        path = quantized(original, feed, form, arguments.folder.expanduser())
        sessions[f"lockstep {form}"] = open_lockstep(path, threads=arguments.threads)
        sessions[f"onnxruntime {form}"] = open_onnxruntime(path, threads=arguments.threads)
    calls = {name: functools.partial(x.run, None, feed) for name, x in sessions.items()}
    expected = calls["float32"]()
    errors = {name: max(map(relative_error, call(), expected)) for name, call in calls.items()}
    times = {x: y.median_ms for x, y in time_interleaved(calls, arguments.seconds, 3).items()}
    results = []
    for form in arguments.forms:
        ours, theirs = f"lockstep {form}", f"onnxruntime {form}"
        speeds = times[theirs] / times[ours], times["float32"] / times[ours]
        cells = [f"{times[x]:.4g} ({errors[x]:.1e})" for x in (ours, theirs)]
        print_row(
            original.stem, form, *cells, f"{times['float32']:.4g}", *(f"{x:.2f}" for x in speeds)
        )
        results.append((*speeds, errors[ours] <= _MOST_ERROR_RATIO * errors[theirs]))
    return results


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.quantized", description=__doc__)
    add_model_arguments(parser, default=MODELS)
    parser.add_argument("--folder", type=Path, default=Path("~/.cache/int8"), help="for the files")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--threads", type=int, default=0, help="default: one for each core")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each engine and file")
    arguments = parser.parse_intermixed_args()
    cache, names = chosen_models(parser, arguments)
    logging.disable(logging.WARNING)  # The quantizer warns of each tensor that it leaves alone.
    print(f"Target {host_target().name}. Median milliseconds, and the distance from float32.\n")
    speeds = "speed over onnxruntime", "speed over float32"
    print_header("model", "form", "lockstep", "onnxruntime", "lockstep, float32", *speeds)
    results = []
    for name in names:
        feeds = cache.read_inputs(name).values()
        single = [feed for feed in feeds if all(len(x) == 1 for x in feed.values())]
        feed = max(single or feeds, key=lambda feed: sum(x.size for x in feed.values()))
        results += time_model(cache.path(name), feed, arguments)
    *ratios, verdicts = zip(*results, strict=True)
    means = [f"{statistics.geometric_mean(x):.2f}" for x in ratios]
    print_row("geometric mean", "", "", "", "", *means)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
