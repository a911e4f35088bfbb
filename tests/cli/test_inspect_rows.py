"""What `inspect` says about merging."""

import json

from support.scoring import save

from lockstep.cli import main

MIXING = "(float[N, 2] x) => (float y) { [across] y = Softmax<axis=0>(x) }"


def test_inspect_says_that_rows_are_independent(tmp_path, capsys):
    assert main(["inspect", str(save(tmp_path)), "--on", "reference", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == {"is_proved": True, "obstacle": None}


def test_inspect_names_the_node_that_mixes_rows(tmp_path, capsys):
    assert main(["inspect", str(save(tmp_path, MIXING))]) == 0
    assert "not proved independent, as Softmax node 'across' combines" in capsys.readouterr().out
