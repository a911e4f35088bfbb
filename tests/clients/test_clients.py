"""Real libraries, run once on onnxruntime and once through `lockstep exec`."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.engines import relative_error
from support.processes import python

from benchmarks.zoo.material import SENTENCES

PROGRAMS = Path(__file__).with_name("programs")
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
TOLERANCE = 1e-4


@pytest.fixture
def compare(tmp_path):
    """Floats must be within the relative L2 tolerance, and everything else equal."""

    def run(launcher, program, arguments):
        results, log = tmp_path / "results.npz", tmp_path / "sessions"
        log.write_text("")
        command = [*launcher, PROGRAMS / program, results, *arguments]
        process = python(*command, LOCKSTEP_SESSION_LOG=str(log), **NO_TELEMETRY)
        assert process.returncode == 0, process.stderr
        # The log shows which engine ran. The cache cannot, for a model that is given as bytes.
        assert bool(log.read_text()) == bool(launcher)
        arrays = dict(np.load(results))
        results.unlink()
        return arrays

    def compare(program, *arguments):
        expected = run([], program, arguments)
        actual = run(["-m", "lockstep", "exec"], program, arguments)
        for name, theirs in expected.items():
            assert theirs.size and actual[name].dtype == theirs.dtype, name
            if theirs.dtype.kind == "f":
                error = relative_error(actual[name], theirs)
                print(f"{program} {name}: {error:.1e}")
                assert error < TOLERANCE, name
            else:
                np.testing.assert_array_equal(actual[name], theirs, name)
        return actual

    return compare


def test_rapidocr(compare, pages):
    assert set(compare("read_text.py", *pages)["lines"]) & set(SENTENCES)


def test_magika(compare, photos, pages, recording):
    files = [photos[0], pages[0], os.__file__, recording, PROGRAMS.parents[2] / "pyproject.toml"]
    assert list(compare("identify_files.py", *files)["labels"][:3]) == ["jpeg", "png", "python"]


def test_nudenet(compare, portraits):
    assert any("FACE" in name for name in compare("detect_body_parts.py", *portraits)["class"])


def test_piper(compare, voice):
    spoken = compare("speak.py", voice, " ".join(SENTENCES[:3]))
    assert spoken["durations"].sum() == len(spoken["audio"])


@pytest.mark.parametrize("library", ["silero", "whisper"])
def test_voice_detectors(compare, recording, library):
    assert len(compare(f"find_speech_{library}.py", recording)["spans"]) >= 3


def test_fastembed(compare, encoder):
    assert compare("embed.py", encoder, *SENTENCES)["from_child_processes"].shape == (8, 384)


@pytest.mark.parametrize("binding", ["plain", "bound"])
def test_optimum_encoder(compare, encoder, binding):
    assert len(compare("encode.py", encoder, binding, *SENTENCES)["many"]) == len(SENTENCES)


@pytest.mark.parametrize("binding", ["plain", "bound"])
def test_optimum_decoder(compare, decoder, binding):
    generated = compare("generate.py", decoder, binding, "The train left the", "Bread rises")
    assert generated["logits"].shape[:2] == (16, 2)
