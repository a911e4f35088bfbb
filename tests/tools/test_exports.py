"""What the commands write holds every value of every output."""

import json
import math

import numpy as np
import pytest

from lockstep import InvalidArgument
from lockstep.diagnosis.tolerances import flatten
from lockstep.tools.trtexec import exports
from lockstep.tools.trtexec.settings import parse_settings


def test_infinities_and_nan_stay_apart_in_strict_json(tmp_path):
    outputs = {
        "Infinity": np.array([np.inf, 1, np.nan, -np.inf]),
        "t": np.array(["Infinity"], object),
    }
    exports.write_json(path := tmp_path / "y.json", exports.output_records(outputs))
    numbers, texts = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (numbers["name"], numbers["values"]) == ("Infinity", [math.inf, 1, None, -math.inf])
    assert texts["values"] == ["Infinity"]


def test_an_element_of_a_sequence_does_not_hide_another_output():
    arrays = flatten({"y": [np.array(1), np.array(2)], "y.0": np.array(3)})
    assert arrays == {"y.0_": 1, "y.1": 2, "y.0": 3}


def test_a_model_beside_a_loaded_engine_is_not_dropped_silently():
    both = ["--loadEngine=old.plan", "--onnx=new.onnx"]
    assert "--onnx" in parse_settings(both).warnings[0]
    with pytest.raises(InvalidArgument, match="cannot refit"):
        parse_settings([*both, "--refit"])
