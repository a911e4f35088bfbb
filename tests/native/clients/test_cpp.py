"""C++ programs on the official headers, linked with the real library."""

import functools
import re
import subprocess
from pathlib import Path

import cpp_models
import pytest

import lockstep
from benchmarks.native.toolchain import HEADERS, compile_cpp, link
from lockstep.native import sources
from lockstep.native.library import write_stand_in

PROGRAMS = Path(__file__).with_name("programs")
SANITIZERS = "-fsanitize=address,undefined"


@pytest.fixture(scope="module")
def slots():
    """The name of each function in the header's table, and the type that it returns."""
    command = ["cc", "-E", "-P", "-w", HEADERS / "onnxruntime_c_api.h"]
    text = subprocess.check_output(command, text=True)
    table = text.partition("struct OrtApi {")[2].partition("\n};")[0]
    found = [re.match(r"(.*?)\(\s*\*\s*(\w+)\)", x, re.DOTALL) for x in table.split(";")[:-1]]
    return {match[2]: match[1] for match in found}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, slots):
    cpp_models.save_all(folder := tmp_path_factory.mktemp("cpp"))
    statuses = [str(int("OrtStatus" in result)) for result in slots.values()]
    (folder / "statuses.txt").write_text(" ".join(statuses))
    return folder


@pytest.fixture(scope="module")
def program(folder):
    compiled = functools.cache(lambda name: compile_cpp(PROGRAMS / f"{name}.cpp", folder))
    return lambda name, *flags: link(compiled(name), folder / name, *flags)


@pytest.fixture(scope="module")
def sanitized_library(folder):
    warnings = "-Wall -Wextra -Werror -Wno-unused-parameter -Wno-cast-function-type"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"cc -g {SANITIZERS} -fno-sanitize-recover=all {warnings}")
        return write_stand_in(folder / "sanitized").library


def test_the_slots_are_in_the_order_of_the_header(slots):
    ours = re.findall(r"^[A-Z_]+\((\w+)\)$", (sources.FOLDER / "slots.h").read_text(), re.MULTILINE)
    assert len(slots) > 400 and ours[: len(slots)] == list(slots)[: len(ours)]


def test_the_tour_prints_what_it_does_on_onnxruntime(program, folder, on_onnxruntime, on_lockstep):
    tour = program("tour")
    assert on_lockstep(tour, folder).splitlines() == on_onnxruntime(tour, folder).splitlines()
    assert len(on_lockstep.sessions) == 6


def test_mistakes_are_statuses_and_the_host_is_left_alone(program, folder, on_lockstep):
    assert on_lockstep(program("guards"), folder) == "all guards hold\n"


def test_cuda_and_tensorrt_providers(program, folder, on_lockstep):
    printed = on_lockstep(program("on_gpu"), folder)
    if lockstep.get_device() == "CPU":
        assert printed == "refused without a GPU\n"
        return
    assert printed == "ran on the GPU\n"
    used = [(x["device"], x["precision"]) for x in on_lockstep.sessions]
    assert used == [("cpu", "fp32"), *[("cuda", "fp32")] * 4, ("cuda", "fp16")]


@pytest.mark.parametrize("name", ["tour", "guards"])
def test_under_sanitizers(name, program, folder, sanitized_library, on_onnxruntime, tmp_path):
    log = tmp_path / "sessions"
    on_onnxruntime(
        program(name, SANITIZERS),
        folder,
        LD_LIBRARY_PATH=str(sanitized_library.parent),
        LOCKSTEP_SESSION_LOG=str(log),
        ASAN_OPTIONS=f"malloc_context_size=2:symbolize=0:exitcode=0:log_path={tmp_path}/report",
    )
    assert log.read_text()
    report = "".join(path.read_text() for path in tmp_path.glob("report.*"))
    assert not re.findall(r"(?:ERROR: AddressSanitizer|runtime error|fatal error).*", report)
    # Python is never finalized, so only what the library itself has allocated counts as a leak.
    assert not re.findall(r".*leak of.*\n.*\n.*libonnxruntime.*", report)
