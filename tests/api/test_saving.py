"""`optimized_model_filepath` writes a model that gives the session's answers."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.external_data import adding, stored_outside, write
from support.models import parse

from lockstep import InferenceSession, InvalidArgument, OrtValue, SessionOptions
from lockstep.api.entries import SAVED_DATA_FILE, SAVED_DATA_THRESHOLD

FEED = {"x": np.zeros((2, 3), np.float32)}


@pytest.fixture
def model(tmp_path):
    write(tmp_path / "in" / "weights", np.float32([1, 2, 3]).tobytes())
    return write(tmp_path / "in" / "model.onnx", adding("weights"))


def saving(path, **entries):
    options = SessionOptions(optimized_model_filepath=str(path))
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def first_row(path):
    return onnxruntime.InferenceSession(path).run(None, FEED)[0][0].tolist()


def test_the_file_holds_the_weights_that_the_session_runs(model, tmp_path):
    options = saving(tmp_path / "saved.onnx")
    InferenceSession(model, options)
    assert first_row(tmp_path / "saved.onnx") == [1, 2, 3]
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(np.float32([4, 5, 6])))
    InferenceSession(model, options)
    assert first_row(tmp_path / "saved.onnx") == [4, 5, 6]


def test_weights_may_go_into_a_file_beside_it(model, tmp_path):
    entries = {SAVED_DATA_FILE: "saved.bin", SAVED_DATA_THRESHOLD: "8"}
    InferenceSession(model, saving(tmp_path / "saved.onnx", **entries))
    assert np.fromfile(tmp_path / "saved.bin", np.float32).tolist() == [1, 2, 3]
    assert first_row(tmp_path / "saved.onnx") == [1, 2, 3]


def test_fixed_dimensions_are_written(tmp_path):
    model = parse("(float[n, m] x) => (float y) { y = Neg(x) }")
    options = saving(tmp_path / "saved.onnx")
    options.add_free_dimension_override_by_name("n", 5)
    InferenceSession(model.SerializeToString(), options)
    assert onnxruntime.InferenceSession(tmp_path / "saved.onnx").get_inputs()[0].shape == [5, "m"]


def test_it_overwrites_none_of_the_models_own_files(model):
    for options in saving(model), saving(model.with_name("new"), **{SAVED_DATA_FILE: "weights"}):
        with pytest.raises(InvalidArgument, match="overwrite its own file"):
            InferenceSession(model, options)
    assert first_row(model) == [1, 2, 3]


def test_the_data_cannot_have_the_name_of_the_saved_model(model):
    with pytest.raises(InvalidArgument, match="names the saved model itself"):
        InferenceSession(model, saving(model.with_name("new"), **{SAVED_DATA_FILE: "new"}))


def test_a_missing_folder_is_named(model, tmp_path):
    with pytest.raises(InvalidArgument, match=r"absent.*Create the folder"):
        InferenceSession(model, saving(tmp_path / "absent" / "saved.onnx"))


def test_the_values_of_a_sparse_constant_are_written_too(model, tmp_path):
    proto = parse("(float[2, 3] x) => (float y) { w = Constant<value_int = 0>() y = Add(x, w) }")
    indices = onnx.numpy_helper.from_array(np.array([0, 2]))
    sparse = onnx.helper.make_sparse_tensor(stored_outside("v", [2], "weights"), indices, [3])
    proto.graph.node[0].attribute[0].CopyFrom(onnx.helper.make_attribute("sparse_value", sparse))
    InferenceSession(write(model, proto.SerializeToString()), saving(tmp_path / "saved.onnx"))
    assert InferenceSession(tmp_path / "saved.onnx").run(None, FEED)[0][0].tolist() == [1, 0, 2]
