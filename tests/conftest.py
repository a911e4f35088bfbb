import os

# Importing onnxruntime starts its telemetry unless this is set.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Without bytecode, each of the tests' many child processes spends seconds on lockstep's source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
from support.engines import DEVICES, skip_unless_present, vector_widths
from support.undone import nothing_is_undone, undoes_an_optimization, undone_notes  # noqa: F401

from lockstep.runtime.processor import TARGET_VARIABLE


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LOCKSTEP_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=DEVICES)
def device(request):
    """Each way to run a model: the reference interpreter, the CPU and the GPU."""
    skip_unless_present(request.param)
    return request.param


@pytest.fixture(params=[*vector_widths(), "cuda"])
def device_of_each_width(request, monkeypatch):
    """The CPU with each width of vector that it has, and the GPU."""
    skip_unless_present(request.param)
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setenv(TARGET_VARIABLE, request.param)
    return "cpu"
