"""A convolution's output depends on its own window alone, whichever method computes it."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.compiling import compile_for
from support.engines import open_model
from support.models import parse, random

UNIT_ROUNDOFF = 2.0**-24
# Channels, filters, window and dilation.
FORMS = [(16, 24, (3, 3), 1), (64, 16, (5, 3), 2), (64, 40, (3,), 1), (32, 16, (11,), 3)]


def convolution(weights, bias, dilation=1):
    """It is causal: all the padding comes first."""
    axes = weights.ndim - 2
    pads = [(size - 1) * dilation for size in weights.shape[2:]] + [0] * axes
    graph = f"""(float[N, {weights.shape[1]}, {", ".join("HW"[:axes])}] x) => (float y) {{
        y = Conv<pads = {pads}, dilations = {[dilation] * axes}>(x, w, b)
    }}"""
    return parse(graph, w=weights, b=bias)


def exact_sums(x, weights, dilation=1):
    axes = tuple(range(2, x.ndim))
    spans = [(size - 1) * dilation + 1 for size in weights.shape[2:]]
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *[(span - 1, 0) for span in spans]])
    windows = sliding_window_view(padded, spans, axes)
    windows = windows[(..., *[slice(None, None, dilation)] * len(axes))]
    summed = [1, *range(x.ndim, windows.ndim)], list(range(1, weights.ndim))
    return np.moveaxis(np.tensordot(windows, weights.astype(np.float64), summed), -1, 1)


def assert_within_own_window(runner, x, weights, bias, dilation=1):
    (actual,) = runner.run({"x": x})
    shift = bias.reshape(-1, *[1] * (x.ndim - 2))
    magnitudes = exact_sums(abs(x), abs(weights), dilation)
    errors = abs(actual - (exact_sums(x, weights, dilation) + shift))
    allowed = UNIT_ROUNDOFF * (64 * magnitudes + abs(shift) * (magnitudes > 0))
    assert (errors <= allowed).all(), f"{(errors / np.maximum(allowed, 1e-300)).max():.3g} times"


def uneven_images(channels, axes):
    shape = (2, channels, *((23, 26) if axes == 2 else (211,)))
    plain, rng = random(*shape), np.random.default_rng(0)
    pixels = (2, 1, *shape[2:])
    yield plain
    for size in (3, 10, 30, 100, 1e4, -1e9):
        yield np.where(rng.random(pixels) < 0.02, plain * size, plain)
        yield np.where(rng.random(shape) < 0.02 / channels, size, plain)
        yield np.where(np.arange(shape[-1]) > 13, size, plain)
    for share in (0.002, 0.02, 0.1):
        yield plain * (rng.random(shape) < share)
        yield plain * (rng.random(pixels) < share)
    for scale in (1e-30, 1, 1e30):
        yield plain * (np.arange(shape[-1]) % 17 < 5) * scale
    yield plain * np.exp(4 * rng.standard_normal(pixels))


def uses_winograd(model):
    return "winograd" in [decision.rule for decision in compile_for(model).ledger.applied]


@pytest.mark.parametrize(("channels", "filters", "window", "dilation"), FORMS)
def test_outliers_and_zeros_stay_in_their_windows(channels, filters, window, dilation):
    weights, bias = random(filters, channels, *window), random(filters) * np.float32(1e-3)
    model = convolution(weights, bias, dilation)
    assert uses_winograd(model)
    runner = open_model(model, "cpu")
    for x in uneven_images(channels, len(window)):
        assert_within_own_window(runner, x.astype(np.float32), weights, bias, dilation)


def test_a_large_channel_with_small_weights_hides_no_outlier():
    weights, bias, x = random(16, 32, 3, 3), np.zeros(16, np.float32), random(1, 32, 20, 20)
    weights[:, :8] *= 1e-7
    x[:, :8] *= 1e7
    x[0, 20, 9, 9] = 1e5
    model = convolution(weights, bias)
    assert uses_winograd(model)
    assert_within_own_window(open_model(model, "cpu"), x, weights, bias)


@pytest.mark.parametrize("ignored", [np.s_[:, :, 2], np.s_[3, :, 1, 1], np.s_[:8, 16:]])
def test_what_a_filter_ignores_does_not_reach_it(ignored):
    weights, bias, x = random(16, 32, 3, 3), np.zeros(16, np.float32), random(1, 32, 20, 20)
    weights[ignored] = 0
    x[:, 16:, ::3, ::3] *= 1e6
    assert_within_own_window(open_model(convolution(weights, bias), "cpu"), x, weights, bias)


@pytest.mark.parametrize(("unit", "largest"), [(1, 1), (1, 3000), (1 / 16, 100)])
def test_sums_of_integers_are_exact(unit, largest):
    """One such filter is enough, such as one that counts beside those that were learned."""
    rng, weights = np.random.default_rng(0), random(16, 32, 3, 3)
    weights[5] = rng.integers(1, largest + 1, (32, 3, 3)) * unit
    x = rng.integers(-3, 4, (1, 32, 20, 20)).astype(np.float32)
    (actual,) = open_model(convolution(weights, np.zeros(16, np.float32)), "cpu").run({"x": x})
    np.testing.assert_array_equal(actual[:, 5], exact_sums(x, weights)[:, 5])
