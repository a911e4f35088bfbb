"""What `inspect` and `serve` say about merging."""

import json

import pytest
from support.scoring import save

from lockstep.cli import main
from lockstep.ray import server

MIXING = "(float[N, 2] x) => (float y) { [across] y = Softmax<axis=0>(x) }"


def test_inspect_says_that_rows_are_independent(tmp_path, capsys):
    assert main(["inspect", str(save(tmp_path)), "--on", "reference", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == {"is_proved": True, "obstacle": None}


def test_inspect_names_the_node_that_mixes_rows(tmp_path, capsys):
    assert main(["inspect", str(save(tmp_path, MIXING))]) == 0
    assert "not proved independent, as Softmax node 'across' combines" in capsys.readouterr().out


@pytest.mark.parametrize(("size", "warnings"), [("32", 1), ("1", 0)])
def test_serve_names_it_before_it_starts(tmp_path, monkeypatch, caplog, size, warnings):
    def stop(_):
        raise OSError("far enough")

    monkeypatch.setattr(server, "connected", stop)
    assert main(["serve", str(save(tmp_path, MIXING)), "--port", "0", "--batch-size", size]) == 2
    assert caplog.text.count("one by one, as Softmax node 'across'") == warnings
