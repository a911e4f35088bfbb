import numpy as np
import onnx
import pytest
from support.engines import assert_same
from support.models import parse, random

from lockstep import backend
from lockstep.errors import DeviceError, InvalidArgument

MODEL = parse("(float[N] x, float[N] z) => (float y, float n) { y = Sub(x, z) n = Neg(x) }")


@pytest.mark.parametrize("name", ["CPU", "CUDA:0"])
def test_inputs_by_position_and_by_name(name):
    if not backend.supports_device(name):
        with pytest.raises(DeviceError, match=r"Use one of \['CPU'\]"):
            backend.prepare(MODEL, name)
        return
    prepared, x, z = backend.prepare(MODEL, name), random(3), random(3, seed=1)
    assert_same(prepared.run([x, z]), [x - z, -x])
    assert_same(prepared.run({"z": z, "x": x})["y"], x - z)
    with pytest.raises(InvalidArgument, match="3 values were given"):
        prepared.run([x, x, x])


def test_one_node():
    x = random(5)
    clip = onnx.helper.make_node("Clip", ["x", "", "top"], ["y"])
    assert_same(backend.run_node(clip, [x, np.float32(0)]), [np.minimum(x, 0)])
    old = onnx.helper.make_node("Unsqueeze", ["x"], ["y"], axes=[1])
    assert_same(backend.run_node(old, [x], opset_version=11), [x[:, None]])


def test_devices():
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
