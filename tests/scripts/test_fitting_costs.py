"""The benchmark that fits the constants of the GPU's cost model."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from support.compiling import gpu_target
from support.engines import skip_unless_present

from lockstep.compiler.codegen.cuda.tensor_cores.tiles import tiles_for
from lockstep.program.cards import Costs


@pytest.fixture
def costs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.gpu import costs

    return costs


def test_the_fit_finds_the_best_tiles_of_a_card_with_other_constants(costs):
    target, rows, timings = gpu_target(90), np.array([16, 200, 1500, 9000]), []
    other = Costs(float16_products=1.5e6, tma_speedup=0.8, cluster_wait=1.5, start_wait=2.0)
    for columns, depth in [(2304, 768), (256, 4096)]:
        problem = costs.Problem(
            bounds=(1 << 30, columns, depth),
            columns=columns,
            taps=1,
            depth=depth,
            left_bytes=2,
            right_bytes=2,
            itemsize=2,
            effort=1,
            has_partial_sums=False,
            result_bytes=2,
            epilogue=3,
            is_fixed=True,
            are_matrices=True,
        )
        for tile in tiles_for(problem, target):
            blank = costs.Timing(problem=problem, tile=tile, rows=rows, times=None)
            timings.append(dataclasses.replace(blank, times=costs.estimate(blank, target, other)))
    fitted = costs.fit(timings, target, target.spec.costs)
    assert costs.regret(timings, target, Costs()) > 0.05
    assert costs.regret(timings, target, fitted) < 0.01


def test_cuda_times_every_tile_of_a_layer(costs):
    skip_unless_present("cuda")
    device = costs.CudaDevice()
    if device.target.triton is None:
        pytest.skip("the card has no tensor cores")
    layer = costs.Layer(side=2, depth=256, columns=32, has_residual=True)
    timings = costs.measure(device, "fp16", layers=[layer], batches=(1, 3))
    assert {x.tile for x in timings} == set(tiles_for(timings[0].problem, device.target))
    assert all(x.rows.tolist() == [4, 12] and len(x.times) == 2 for x in timings)
