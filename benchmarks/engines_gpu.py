"""Checks that engines built without a GPU run on one, and that a second start compiles nothing.

`prepare FOLDER` needs the zoo's osnet-ibn and ppocr-rec, and no GPU. `check FOLDER` needs a GPU,
that folder, and the same revision of lockstep. Each start is a new process with an empty cache,
and its results are compared with onnxruntime's on the CPU. The exit status is 1 for any miss.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.checking import print_header, print_row
from benchmarks.zoo.cache import DEFAULT_CACHE, Cache
from lockstep.diagnosis.tolerances import relative_error
from lockstep.store.source import Source
from lockstep.tools.building import build_engine
from lockstep.tools.engines import open_onnxruntime

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
CASES = {"osnet-ibn": ["1x256x128", "5x256x128"], "ppocr-rec": ["1x48x320", "2x48x837"]}
PROFILE = {"min": "x:1x3x48x32", "opt": "x:1x3x48x320", "max": "x:8x3x48x2000"}

CHILD = """
import json, sys
import numpy as np
import lockstep
model, provider, options, outputs, *inputs = sys.argv[1:]
session = lockstep.InferenceSession(model, providers=[(provider, json.loads(options))])
np.savez(outputs, *[session.run(None, dict(np.load(file)))[0] for file in inputs])
print(json.dumps([x for x in ("lockstep.compiler", "onnx", "triton") if x in sys.modules]))
"""


def prepare(folder, zoo, targets):
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        built = build_engine(zoo.path("osnet-ibn"), folder / f"{target}.engine", targets=[target])
        print(f"{built.output}: {built.size} bytes in {built.seconds:.0f} s", flush=True)
    shutil.copy(zoo.path("ppocr-rec"), folder)
    for name, cases in CASES.items():
        for case in cases:
            shutil.copy(zoo.case_path(name, case), folder)


def start(title, source, model, inputs, provider=CUDA, options=None, may_compile=False):
    """`model` is the .onnx file that `source` stands for."""
    peer = open_onnxruntime(model)
    expected = [peer.run(None, dict(np.load(file)))[0] for file in inputs]
    with tempfile.TemporaryDirectory() as scratch:
        outputs = Path(scratch, "outputs.npz")
        arguments = [source, provider, json.dumps(options or {}), outputs, *inputs]
        child = subprocess.run(
            [sys.executable, "-c", CHILD, *arguments],
            env=os.environ | {"LOCKSTEP_CACHE_DIR": scratch},
            stdout=subprocess.PIPE,
        )
        if child.returncode:
            print_row(title, "", "", f"NO: status {child.returncode}")
            return False
        error = max(map(relative_error, np.load(outputs).values(), expected))
    imported = json.loads(child.stdout)
    allowed = 1e-2 if (options or {}).get("trt_fp16_enable") else 1e-4
    passed = error <= allowed and (may_compile or not imported)
    print_row(title, ", ".join(imported) or "none", f"{error:.1e}", "yes" if passed else "NO")
    return passed


def trtexec(*flags):
    command = [sys.executable, "-m", "lockstep", "trtexec", *flags]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    passed = printed.strip().rpartition("\n")[2].startswith("&&&& PASSED")
    if not passed:
        print(printed[-2000:], file=sys.stderr)
    title = " ".join(flag.partition("=/")[0] for flag in flags)
    print_row(f"trtexec {title}", "", "", "yes" if passed else "NO")
    return passed


def check(folder, scratch, with_fp16):
    inputs = {x: [folder / f"{x}.{case}.npz" for case in cases] for x, cases in CASES.items()}
    engines, osnet = sorted(folder.glob("*.engine")), scratch / "osnet-ibn.onnx"
    osnet.write_bytes(Source(engines[0]).read().data)
    print_header("start", "compiler's imports", "relative error", "passed")
    passed = [start(engine.name, engine, osnet, inputs["osnet-ibn"]) for engine in engines]

    out = scratch / "out.trt"
    passed.append(trtexec("--verbose", f"--onnx={osnet}", f"--saveEngine={out}"))
    for batch in (1, 5, 16):
        shapes = f"--shapes=images:{batch}x3x256x128"
        passed.append(trtexec(f"--loadEngine={out}", shapes, "--duration=0"))
    passed.append(start(out.name, out, osnet, inputs["osnet-ibn"]))

    ocr = folder / "ppocr-rec.onnx"
    options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(scratch / "engines")}
    options |= {f"trt_profile_{bound}_shapes": shapes for bound, shapes in PROFILE.items()}
    options["trt_fp16_enable"] = with_fp16
    for title, is_first in (("ppocr-rec, first", True), ("ppocr-rec, second", False)):
        passed.append(start(title, ocr, ocr, inputs["ppocr-rec"], TENSORRT, options, is_first))
    return all(passed)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.engines_gpu", description=__doc__)
    parser.add_argument("step", choices=["prepare", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="default: %(default)s")
    parser.add_argument("--targets", default="sm_61,sm_90", help="default: %(default)s")
    parser.add_argument("--fp16", action="store_true", help="run ppocr-rec with trt_fp16_enable")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    if arguments.step == "prepare":
        return prepare(folder, Cache(arguments.cache.expanduser()), arguments.targets.split(","))
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if check(folder, Path(scratch), arguments.fp16) else 1


if __name__ == "__main__":
    sys.exit(main())
