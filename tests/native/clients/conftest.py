import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def on_onnxruntime(tmp_path):
    """Runs a command, and returns what it printed."""

    def run(*command, **variables):
        process = subprocess.run(
            list(map(str, command)),
            env=os.environ | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert process.returncode == 0, process.stderr[-4000:]
        return process.stdout

    return run


@pytest.fixture
def on_lockstep(on_onnxruntime, tmp_path):
    """The same under `lockstep exec`. It leaves the `sessions`, of which there must be some."""

    def run(*command, **variables):
        (log := tmp_path / "sessions.jsonl").write_text("")
        launcher = sys.executable, "-m", "lockstep", "exec"
        printed = on_onnxruntime(*launcher, *command, LOCKSTEP_SESSION_LOG=str(log), **variables)
        run.sessions = list(map(json.loads, log.read_text().splitlines()))
        assert run.sessions
        return printed

    return run
