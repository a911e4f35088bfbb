import ml_dtypes
import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, open_model, run
from support.models import parse

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument, InvalidGraph

NARROW = [dtype for dtype in DType if narrow.is_narrow(dtype)]
NARROW_FLOATS = [dtype for dtype in NARROW if dtype.is_float]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def evaluate(function, values, dtype):
    at = loop_indices(values.shape)
    element = ex.Tensor("x", DType.of(values.dtype), values.shape, values)[at]
    return Grid(at, {}, {}).full(function(element, dtype))


def every_code(dtype):
    return np.arange(1 << dtype.bits).astype(narrow.storage_type(dtype).numpy)


def hard_values(dtype):
    """Each value of the type, each tie between two, and the neighbours of those."""
    exact = np.unique(every_code(dtype).view(dtype.numpy).astype(np.float32))
    exact = exact[np.isfinite(exact)]
    past_the_end = exact[-1] + (exact[-1] - exact[-2]) / 2
    values = np.float32([*exact, *(exact[1:] / 2 + exact[:-1] / 2), past_the_end, 3e38, 0, np.inf])
    values = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])
    return np.concatenate([values, -values, np.float32([np.nan, -np.nan])])


def round_trip(dtype, source="float", attributes=""):
    nodes = f"n = Cast<to={dtype.value}{attributes}>(x) y = Cast<to=1>(n)"
    return parse(f"({source}[N] x) => (float y) {{ {nodes} }}", opset=28)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_code_is_read_as_numpy_reads_it(dtype):
    codes = every_code(dtype)
    expected = codes.view(dtype.numpy).astype(dtype.computed.numpy)
    actual = evaluate(narrow.from_bits, codes, dtype)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(
        np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0])
    )


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_values_are_stored_as_numpy_stores_them(dtype):
    values = hard_values(dtype) if dtype.is_float else np.arange(-128, 128, dtype=np.int8)
    if dtype is DType.FLOAT8_E8M0FNU:
        # Releases of ml_dtypes differ in how they round between its two smallest values.
        values = values[~((values > 2.0**-127) & (values < 2.0**-126))]
    expected = values.astype(dtype.numpy).view(narrow.storage_type(dtype).numpy)
    np.testing.assert_array_equal(evaluate(narrow.to_bits, values, dtype), expected, strict=True)


@pytest.mark.parametrize(
    "dtype", [x for x in NARROW_FLOATS if x is not DType.FLOAT8_E8M0FNU], ids=str
)
def test_cast_rounds_even_when_fused_with_a_cast_back(dtype, device):
    values = hard_values(dtype)
    [actual] = run(round_trip(dtype, attributes=", saturate=0"), {"x": values}, device)
    np.testing.assert_array_equal(actual, values.astype(dtype.numpy).astype(np.float32))


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16, DType.FLOAT8_E4M3FN], ids=str)
def test_float64_rounds_once(dtype, device):
    step = float(ml_dtypes.finfo(dtype.numpy).eps)
    values = np.array([1 + step / 2 + 1e-12, 1 + step / 2, 1 + 1.5 * step - 1e-12, 1e-300])
    [actual] = run(round_trip(dtype, "double"), {"x": values}, device)
    assert actual.tolist() == [1 + step, 1, 1 + step, 0]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("", [2.0**-127, 2, 2, 2, 2.0**127, 2.0**127]),
        (', round_mode="down"', [2.0**-127, 1, 1, 2, 2.0**127, 2.0**127]),
        (', round_mode="nearest", saturate=0', [np.nan, 1, 2, 2, np.nan, np.nan]),
    ],
)
def test_rounding_to_a_power_of_two(attributes, expected, device):
    model = round_trip(DType.FLOAT8_E8M0FNU, attributes=attributes)
    [actual] = run(model, {"x": np.float32([0, 1.25, 1.5, 2, 3e38, np.inf])}, device)
    np.testing.assert_array_equal(actual, expected)


def test_small_integers_wrap(device):
    [actual] = run(round_trip(DType.INT4, "int32"), {"x": np.int32([-9, -8, 7, 8, 300])}, device)
    assert actual.tolist() == [7, -8, 7, -8, -4]


def test_numbers_become_strings_and_back(device):
    model = parse(
        """(float[N] x, int64[N] n) => (string s, float y, string t, int64 m) {
            s = Cast<to=8>(x)  y = Cast<to=1>(s)  t = Cast<to=8>(n)  m = Cast<to=7>(t)
        }"""
    )
    x, n = np.float32([0.1, -3, 1e20, np.nan, -np.inf]), np.array([0, -1, 2**62 + 1, 7, -(2**63)])
    assert_matches_onnxruntime(model, [{"x": x, "n": n}, {"x": x[:0], "n": n[:0]}], device, 0, 0)


@pytest.mark.parametrize("kind", ["int8", "int32", "int64", "uint64", "bool"])
@pytest.mark.parametrize("count", [30, 3000])
def test_integers_of_every_length_become_strings(device, kind, count):
    powers = [sign * 10**n + x for n in range(19) for sign in (1, -1) for x in (-1, 0, 1)]
    x = np.resize(np.array([0, -(2**63), 2**63 - 1, -128, *powers]).astype(kind), count)
    model = parse(f"({kind}[N] x) => (string y) {{ y = Cast<to=8>(x) }}")
    for numbers in (x, x * (x > 0), np.zeros_like(x), x[::-3], (x % 7).astype(kind)):
        assert run(model, {"x": numbers}, device)[0].tolist() == [str(int(n)) for n in numbers]


def test_a_string_that_is_no_number_is_named(device):
    model = parse("(string[N] x) => (float y) { y = Cast<to=1>(x) }")
    with pytest.raises(InvalidArgument, match=r"Cast node.*'one' is not a number"):
        run(model, {"x": np.array(["1", "one"], object)}, device)


def test_bit_cast_of_a_narrow_type(device):
    model = parse("(float16[N] x) => (int16 y) { y = BitCast<to=5>(x) }", opset=26)
    x = np.float16([-0.0, 6e-8, 1.5, -65504, np.inf])
    np.testing.assert_array_equal(run(model, {"x": x}, device)[0], x.view(np.int16), strict=True)
    with pytest.raises(InvalidGraph, match="bits of float16 cannot be read as int32"):
        open_model(parse("(float16[N] x) => (int32 y) { y = BitCast<to=6>(x) }", opset=26), device)
