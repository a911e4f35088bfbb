"""The commands that rely most on the system: on its event loop, its signals and its processes."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.serving import factor_of, save_scale

from lockstep.cli import main


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(save_scale(tmp_path / "dépôt 模型" / "scale.onnx", 3).parent)


def test_serve_answers_and_ends_well_at_ctrl_c(monkeypatch):
    def ask_and_interrupt(serving):
        try:
            return factor_of(int(serving.url.rpartition(":")[2]), "scale")
        finally:
            signal.raise_signal(signal.SIGINT)

    answers, handlers = [], {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)}
    with ThreadPoolExecutor(1) as client:
        monkeypatch.setattr(
            "lockstep.cli.serve._announce",
            lambda serving: answers.append(client.submit(ask_and_interrupt, serving)),
        )
        try:
            assert main(["serve", "scale.onnx", "--port", "0", "--on", "cpu"]) == 0
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    assert [answer.result() for answer in answers] == [3]


def test_batch_scores_nested_folders_in_a_worker_process(tmp_path):
    (folder := tmp_path / "in" / "größe").mkdir(parents=True)
    np.savez(folder / "feed.npz", x=np.float32([1, 2]))
    words = [
        str(tmp_path / "in"),
        "--output",
        str(tmp_path / "out"),
        "--workers",
        "1",
        "--on",
        "cpu",
    ]
    assert main(["batch", "scale.onnx", *words]) == 0
    with np.load(tmp_path / "out" / "größe" / "feed.npz") as result:
        assert result["y"].tolist() == [3, 6]


@pytest.mark.skipif(sys.platform == "linux", reason="tests/tools has this for Linux")
def test_doctor_finds_that_the_processor_works(capsys):
    main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    (trial,) = [x for x in report["kernel_trials"] if x["device"] == "cpu"]
    assert trial["failure"] is None and trial["error"] < 1e-5
