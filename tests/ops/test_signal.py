import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model, relative_error, run
from support.models import parse, random

from lockstep.errors import InvalidArgument


def as_complex(parts):
    return parts[..., 0].astype(np.float64) + 1j * parts[..., 1]


def as_parts(values):
    return np.stack([values.real, values.imag], axis=-1)


@pytest.mark.parametrize("length", [12, 1000, 2 * 521])
def test_dft_of_short_composite_and_nearly_prime_lengths(device, length):
    model = parse(f"(float[N, {length}, 2] x) => (float y) {{ y = DFT(x) }}")
    x = random(2, length, 2)
    assert (
        relative_error(run(model, {"x": x}, device)[0], as_parts(np.fft.fft(as_complex(x)))) < 2e-6
    )


def test_a_real_signal_of_any_length_comes_back_from_half_its_spectrum(device):
    model = parse("""(float[2, L, 1] x, int64 n) => (float half, float back) {
        half = DFT <onesided = 1> (x, n)
        back = DFT <onesided = 1, inverse = 1> (half, n)
    }""")
    runner = open_model(model, device)
    for given, length in [(8, 8), (700, 613), (3, 5), (1, 1), (900, 1024), (700, 690)]:
        x = random(2, given, 1)
        half, back = runner.run({"x": x, "n": np.array(length)})
        assert relative_error(half, as_parts(np.fft.rfft(np.float64(x[..., 0]), length))) < 1e-6
        assert_same(back, np.pad(x, [(0, 0), (0, length), (0, 0)])[:, :length])
    assert runner.variants.built == 1


def test_stft_of_any_duration(device):
    graph = "(float[N, L, 1] x) => (float y) { w = HannWindow(n) y = STFT(x, step, w, n) }"
    feeds = [{"x": random(2, 50, 1)}, {"x": random(1, 16, 1)}]
    runner = assert_matches_onnxruntime(parse(graph, step=5, n=16), feeds, device)
    assert runner.variants.built == 1
    with pytest.raises(
        InvalidArgument, match="frame of 16 samples does not fit into a signal of 9"
    ):
        runner.run({"x": random(1, 9, 1)})


def test_mel_weights_and_windows_of_any_size(device):
    model = parse(
        """(int64 bins, int64 n) => (float mel, float window) {
            mel = MelWeightMatrix(bins, n, rate, low, high)
            window = BlackmanWindow(n)
        }""",
        rate=16000,
        low=np.float32(20),
        high=np.float32(7600),
    )
    feeds = [{"bins": np.array(bins), "n": np.array(n)} for bins, n in [(80, 400), (5, 32)]]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1
