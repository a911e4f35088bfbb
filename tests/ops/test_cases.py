"""Models that other engines got wrong.

Each folder of `cases` has the model, `case.json` with the fault and the tolerances, and `.npz`
files with arrays named `SET/input/NAME` and `SET/output/NAME`.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from support.engines import assert_same, open_model

FOLDERS = sorted(path.parent for path in Path(__file__).parents[1].glob("cases/*/case.json"))


def data_sets(folder):
    sets = {}
    for file in folder.glob("*.npz"):
        with np.load(file) as arrays:
            for key, array in arrays.items():
                number, side, name = key.split("/", 2)
                sets.setdefault(int(number), {"input": {}, "output": {}})[side][name] = array
    assert sets
    return [sets[number] for number in sorted(sets)]


@pytest.mark.parametrize("optimize", [True, False], ids=["optimized", "plain"])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_case(device, folder, optimize):
    case = json.loads((folder / "case.json").read_text())
    print(case["fault"])
    runner = open_model(folder / "model.onnx", device, optimize=optimize)
    for data in data_sets(folder):
        expected = [data["output"][port.name] for port in runner.signature.outputs]
        assert_same(runner.run(data["input"]), expected, case["rtol"], case["atol"])
