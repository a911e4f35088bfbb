"""`lockstep.compat.install()` and `lockstep exec`. Each test has its own process."""

import json
import os
import sys
from pathlib import Path

import onnx
import pytest
from support.models import parse, random
from support.processes import PRINT_COMPILER_IMPORTS, python, run_script
from support.systems import needs_posix

import lockstep

INSTALL = "import lockstep.compat; lockstep.compat.install()\n"

# Leaves the packages that are already imported, and no installed onnxruntime.
WITHOUT_THE_REAL_ONE = """
import importlib.metadata, sys, lockstep.compat, lockstep.tools.engines
sys.path[:] = [x for x in sys.path if "-packages" not in x]
"""

WHAT_CLIENTS_DO = """
import importlib.metadata, importlib.util, numpy
assert importlib.util.find_spec("onnxruntime")
import onnxruntime
for name in ("onnxruntime", "onnxruntime-gpu"):
    assert importlib.metadata.version(name) == onnxruntime.__version__
assert onnxruntime.get_version_string() == onnxruntime.__version__
assert [int(x) for x in onnxruntime.__version__.split(".")[:2]] >= [1, 19]
assert onnxruntime.capi.onnxruntime_pybind11_state.InvalidProtobuf is lockstep.InvalidProtobuf
from onnxruntime.capi import _pybind_state, build_and_package_info
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, NotImplemented
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert onnxruntime.InferenceSession is InferenceSession is lockstep.InferenceSession
assert _pybind_state.InvalidArgument is InvalidArgument is lockstep.InvalidArgument
assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is numpy.float32
assert TypeHelper.ort_type_to_onnx_type("tensor(int64)") == 7
"""

REPORT = """
import json, subprocess, sys, onnxruntime
child = "import onnxruntime; print(onnxruntime.InferenceSession.__module__)"
child = subprocess.check_output([sys.executable, "-c", child], text=True)
own = onnxruntime.InferenceSession.__module__
print(json.dumps([__name__, sys.argv[1:], own[:8], child[:8], hasattr(sys, "customized")]))
sys.exit(7)
"""


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(parse("(float[2, 8] x) => (float y) { y = MatMul(x, w) }", w=random(8, 4)), path)
    return path


@pytest.mark.parametrize("start", ["", WITHOUT_THE_REAL_ONE], ids=["installed", "absent"])
def test_everything_that_clients_import_and_check(start):
    process = run_script(start + INSTALL * 2 + WHAT_CLIENTS_DO + PRINT_COMPILER_IMPORTS)
    assert process.stdout == "[]\n"


def test_installing_too_late_is_an_error():
    process = python("-c", "import onnxruntime\n" + INSTALL)
    assert "InvalidArgument: onnxruntime is already imported" in process.stderr


@pytest.mark.parametrize(
    "form", ["script", "module", pytest.param("command", marks=needs_posix("#! line"))]
)
def test_exec_covers_children_and_keeps_arguments_status_and_sitecustomize(tmp_path, form):
    script = tmp_path / "report.py"
    script.write_text(REPORT)
    (command := tmp_path / "report").write_text(f"#!{sys.executable}\n{REPORT}")
    command.chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    start = {"script": [script], "module": ["-m", "report"], "command": [command]}[form]
    arguments = ["--help", "-m", "--", "two words"]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    process = python("-m", "lockstep", "exec", *start, *arguments, PYTHONPATH=path)
    assert process.returncode == 7, process.stderr
    assert json.loads(process.stdout) == ["__main__", arguments, "lockstep", "lockstep", True]


def test_comparisons_still_reach_the_real_one(model):
    script = """
import sys, numpy, onnxruntime
from lockstep.tools.engines import open_onnxruntime
for _ in range(2):
    peer = open_onnxruntime(sys.argv[1])
    assert type(peer).__module__.startswith("onnxruntime.")
    assert peer.run(None, {"x": numpy.ones((2, 8), numpy.float32)})[0].shape == (2, 4)
import onnxruntime as again
assert again is onnxruntime and again.InferenceSession is lockstep.InferenceSession
"""
    run_script(INSTALL + script, model)


def test_comparisons_say_that_the_real_one_is_absent(model):
    script = "lockstep.tools.engines.open_onnxruntime(sys.argv[1])"
    process = python("-c", WITHOUT_THE_REAL_ONE + INSTALL + script, model)
    assert "InvalidArgument: onnxruntime is not installed" in process.stderr


def test_tools_that_edit_models_come_from_the_real_package(model):
    script = """
import sys
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
quantize_dynamic(sys.argv[1], sys.argv[1])
"""
    run_script(INSTALL + script, model)
    assert "MatMulInteger" in [node.op_type for node in onnx.load(model).graph.node]


def test_the_guide_lists_every_ignored_provider_option():
    guide = (Path(__file__).parents[2] / "docs" / "from-onnxruntime.md").read_text("utf-8")
    for provider, names in lockstep.IGNORED_PROVIDER_OPTIONS.items():
        assert f"| `{provider}` | {', '.join(f'`{name}`' for name in names)} |" in guide
