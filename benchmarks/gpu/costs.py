"""Fits the cost model that picks tensor-core tiles to this card: `python -m benchmarks.gpu.costs`.

It times every tile in a few layers at several sizes, and prints constants for `program/cards.py`.
"""

import argparse
import dataclasses
import pickle
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from lockstep.compiler.codegen.cuda.tensor_cores import choosing, contraction
from lockstep.compiler.codegen.cuda.tensor_cores.estimates import microseconds
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import TILES, Problem, Tile, tiles_for
from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.pipeline import compile_model
from lockstep.program.cards import Costs
from lockstep.program.target import Options
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.tools.building.tile_tuning import kernel_times

BATCHES = (1, 2, 4, 12, 32)
MODES = {"fp16": np.float16, "fp32": np.float32}
# What a factor of e between a constant and its present value costs, beside the errors' logarithms.
_PULL = 0.3
_ROUNDS, _NUDGE, _LONGEST_STEP = 8, 1e-3, 0.5


@dataclasses.dataclass(frozen=True)
class Layer:
    """A convolution of an image of `side` by `side` pixels, or with no `window` a matmul."""

    side: int
    depth: int
    columns: int
    window: int = 0
    has_residual: bool = False

    def shape(self, channels):
        return (channels, self.side, self.side) if self.window else (self.side**2, channels)


LAYERS = (
    Layer(side=11, depth=768, columns=2304),
    Layer(side=11, depth=3072, columns=768, has_residual=True),
    Layer(side=2, depth=2048, columns=1024),
    Layer(side=56, depth=64, columns=256, window=1, has_residual=True),
    Layer(side=14, depth=1024, columns=256, window=1),
    Layer(side=56, depth=64, columns=64, window=3),
    Layer(side=7, depth=512, columns=512, window=3),
)


@dataclasses.dataclass(frozen=True)
class Timing:
    """The microseconds of one tile in one layer, for each number of `rows`."""

    problem: Problem
    tile: Tile
    rows: np.ndarray
    times: np.ndarray


def _model(layers, dtype):
    """Each layer once for each tile, on one input. Returns the inputs' shapes too."""
    kind = "float16" if dtype is np.float16 else "float"
    shapes, lines, outputs, weights = {}, [], [], []
    for i, layer in enumerate(layers):
        shapes |= {f"x{i}": layer.shape(layer.depth), f"z{i}": layer.shape(layer.columns)}
        product, shape = "MatMul", (layer.depth, layer.columns)
        if layer.window:
            product = f"Conv<pads = {[layer.window // 2] * 4}>"
            shape = (layer.columns, layer.depth, layer.window, layer.window)
        values = np.random.default_rng(i).normal(0, 0.02, shape).astype(dtype)
        weights.append(onnx.numpy_helper.from_array(values, f"w{i}"))
        # What a kernel wrote has the layout that the next one reads fastest.
        lines.append(f"a{i} = Relu(x{i}) r{i} = Softmax<axis = 1>(z{i})")
        for name in (f"{i}_{copy}" for copy in range(len(TILES))):
            addend = f"r{i}" if layer.has_residual else "one"
            lines.append(f"p{name} = {product}(a{i}, w{i}) s{name} = Add(p{name}, {addend})")
            # With two readers the result is stored, and only two numbers leave the card.
            lines.append(f"low{name} = ReduceMin(s{name}) high{name} = ReduceMax(s{name})")
            outputs += [f"{kind} low{name}", f"{kind} high{name}"]
    inputs = [f"{kind}[N, {', '.join(map(str, shape))}] {name}" for name, shape in shapes.items()]
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        layers ({", ".join(inputs)}) => ({", ".join(outputs)}) {{ {" ".join(lines)} }}""")
    model.graph.initializer.extend([*weights, onnx.numpy_helper.from_array(dtype(1), "one")])
    return model.SerializeToString(), shapes.values()


def measure(device, precision, layers=LAYERS, batches=BATCHES):
    """One compile serves all sizes, as each copy of a layer is given one tile for all."""
    model, shapes = _model(layers, MODES[precision])
    chosen, tried = {}, defaultdict(int)

    def next_tile(request, kernel, *more):
        problem = choosing.problem_of(kernel, *more)
        tiles = tiles_for(problem, request.target)
        tried[problem] += 1
        tile = tiles[tried[problem] % len(tiles)]
        chosen[request.rank] = problem, tile
        return [(1, tile)]

    # A kernel's rank is its number here, which tells the copies apart.
    ranks = tuple(range(8 * len(layers) * len(TILES)))
    options = Options(precision, disabled=("sibling_matmuls", "overlap"), tile_ranks=ranks)
    with mock.patch.object(contraction, "choose_tiles", next_tile):
        program = compile_model(load_model(model), device.target, options, {}).program
    generator, runs = np.random.default_rng(0), []
    for batch in batches:
        feeds = [generator.random((batch, *x), np.float32).astype(MODES[precision]) for x in shapes]
        runs.append(kernel_times(program, device, feeds, {}))
    pixels = {(x.depth, x.columns): x.side**2 for x in layers}
    timings = {
        (problem, tile): Timing(
            problem=problem,
            tile=tile,
            rows=np.array(batches) * pixels[problem.depth, problem.columns],
            times=np.array([1e3 * run[number] for run in runs]),
        )
        for number, (problem, tile) in chosen.items()
    }
    return list(timings.values())


def estimate(timing, target, costs):
    batch = np.ones_like(timing.rows)
    return microseconds(timing.tile, timing.problem, target, costs, batch, timing.rows)


def _by_layer(timings, target, costs):
    """For each layer the measured and the estimated times, both as `[tile][size]`."""
    for problem in dict.fromkeys(x.problem for x in timings):
        own = [x for x in timings if x.problem == problem]
        yield np.array([x.times for x in own]), np.array([estimate(x, target, costs) for x in own])


def regret(timings, target, costs):
    """How much slower than the best tile the one with the least estimate is, on average."""
    losses = [
        measured[estimated.argmin(axis=0), range(measured.shape[1])] / measured.min(axis=0)
        for measured, estimated in _by_layer(timings, target, costs)
    ]
    return float(np.mean(losses)) - 1


def fit(timings, target):
    """Gauss-Newton on the constants' logarithms, starting from the card's present ones.

    Only the ranking of tiles matters. So an error that all tiles of a layer share counts for
    nothing, and that of a slow tile for little.
    """
    start = np.array(target.spec.costs)

    def errors(shifts):
        parts = [_PULL * shifts]
        for measured, estimated in _by_layer(timings, target, Costs(*start * np.exp(shifts))):
            weights, error = (measured.min(axis=0) / measured) ** 2, np.log(estimated / measured)
            parts.append((weights * (error - np.average(error, 0, weights))).ravel())
        return np.concatenate(parts)

    shifts = np.zeros(len(start))
    for _ in range(_ROUNDS):
        present = errors(shifts)
        slopes = [(errors(shifts + x) - present) / _NUDGE for x in _NUDGE * np.eye(len(start))]
        step = np.linalg.lstsq(np.transpose(slopes), -present)[0]
        step = step.clip(-_LONGEST_STEP, _LONGEST_STEP)
        candidates = [shifts + share * step for share in (1, 0.5, 0.25, 0)]
        shifts = min(candidates, key=lambda x: np.square(errors(x)).sum())
    return Costs(*(float(f"{value:.3g}") for value in start * np.exp(shifts)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=Path, help="a file to keep them in, or to fit again from")
    path = parser.parse_args().times
    if path and path.exists():
        target, timings = pickle.loads(path.read_bytes())
    else:
        device = CudaDevice()
        if (target := device.target).triton is None:
            parser.error("it needs Triton, and a card with tensor cores")
        timings = [timing for precision in MODES for timing in measure(device, precision)]
        if path:
            path.write_bytes(pickle.dumps((target, timings)))
    costs = fit(timings, target)
    before, after = (regret(timings, target, x) for x in (target.spec.costs, costs))
    print(f"sm_{target.capability}: {costs}")
    print(
        f"In the fitted layers, the chosen tile is {after:.1%} slower than the best one, and "
        f"{before:.1%} with the present constants."
    )


if __name__ == "__main__":
    main()
