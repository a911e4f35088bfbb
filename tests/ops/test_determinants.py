"""Determinants and inverses."""

import numpy as np
import pytest
from support.engines import assert_same, open_model, run
from support.models import parse, random


def both_of(order):
    graph = f"""(double[N, {order}, {order}] x) => (double y, double z) {{
        y = Det(x) z = com.microsoft.Inverse(x)
    }}"""
    return parse(graph, 18, {"com.microsoft": 1})


def test_determinants_of_any_order_pivot(device):
    runner = open_model(parse("(float[N, M, M] x) => (float y) { y = Det(x) }"), device)
    swapped_and_singular = np.float32([[[0, 2], [3, 0]], [[0, 1], [0, 5]]])
    for x in (
        swapped_and_singular,
        random(3, 7, 7),
        random(1, 1, 1),
        random(2, 0, 0),
        random(0, 2, 2),
    ):
        assert_same(runner.run({"x": x}), [np.linalg.det(x)])
    assert runner.variants.built == 1


@pytest.mark.parametrize("order", [2, 7, 48])
def test_small_matrices_of_a_fixed_order(device, order):
    runner = open_model(both_of(order), device)
    for count in (1, 0, 70 if order < 10 else 3):
        x = random(count, order, order, dtype=np.float64)
        assert_same(runner.run({"x": x}), [np.linalg.det(x), np.linalg.inv(x)], 1e-9, 1e-11)
    x[0, 1], x[1, :, 0], x[2, -1, 0] = x[0, 0], 0, np.nan
    determinants, inverses = runner.run({"x": x})
    np.testing.assert_array_equal(determinants[:3], [0, 0, np.nan])
    assert not np.isfinite(inverses[1:3]).any()


@pytest.mark.parametrize(
    ("side", "orders"), [("M", (2, 7, 16, 17, 32, 33, 131)), (1, [1]), (49, [49])]
)
def test_panels_give_the_bits_of_plain_elimination(device, side, orders):
    model = both_of(side)
    runner = open_model(model, device)
    for order in orders:
        x = random(700 if order == 2 else 4, order, order).astype(np.float64) / order**0.5
        results = runner.run({"x": x})
        assert_same(results, [np.linalg.det(x), np.linalg.inv(x)], 1e-9, 1e-9)
        assert_same(results, run(model, {"x": x}, "reference"), 0, 0)
        x[1, -1], x[2, :, order // 2], x[3, -1, order // 3] = x[1, 0], 0, np.nan
        determinants, inverses = runner.run({"x": x})
        np.testing.assert_array_equal(
            determinants[1:4], [x[1].item() if order == 1 else 0, 0, np.nan]
        )
        assert not np.isfinite(inverses[2:4]).any()
