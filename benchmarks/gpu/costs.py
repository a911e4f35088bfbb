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
from lockstep.compiler.codegen.cuda.tensor_cores.estimates import costs_of, microseconds
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import (
    DECODING_TILES,
    TILES,
    Problem,
    Tile,
    tiles_for,
)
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
    """A convolution of an image of `side` by `side` pixels, or with no `window` a matmul.

    One with a `block` has 4-bit weights, and a scale for so many of them.
    """

    side: int
    depth: int
    columns: int
    window: int = 0
    has_residual: bool = False
    block: int = 0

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
BLOCK_LAYERS = (
    Layer(side=1, depth=2560, columns=960, block=32),
    Layer(side=1, depth=2048, columns=3072, block=32),
    Layer(side=1, depth=8192, columns=2048, block=32),
    Layer(side=1, depth=2048, columns=8192, block=32, has_residual=True),
    Layer(side=1, depth=4096, columns=4096, block=128),
    Layer(side=1, depth=14336, columns=4096, block=32),
    Layer(side=1, depth=4096, columns=14336, block=32),
)
TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048)


@dataclasses.dataclass(frozen=True)
class Timing:
    """The microseconds of one tile in one layer, for each number of `rows`."""

    problem: Problem
    tile: Tile
    rows: np.ndarray
    times: np.ndarray


def _product(number, layer, dtype):
    """The text of the layer's node, and its constants by name."""
    generator, depth, columns = np.random.default_rng(number), layer.depth, layer.columns
    name, shape = "MatMul", (depth, columns)
    if layer.window:
        name = f"Conv<pads = {[layer.window // 2] * 4}>"
        shape = (columns, depth, layer.window, layer.window)
    constants = {}
    if layer.block:
        name = f"com.microsoft.MatMulNBits<K={depth}, N={columns}, block_size={layer.block}>"
        shape = (columns, depth // layer.block)
        constants[f"c{number}"] = generator.integers(0, 256, (*shape, layer.block // 2), np.uint8)
    constants[f"w{number}"] = generator.normal(0, 0.02, shape).astype(dtype)
    return f"{name}(a{number}, {', '.join(constants)})", constants


def _model(layers, dtype):
    """Each layer once for each tile, on one input. Returns the inputs' shapes too."""
    kind = "float16" if dtype is np.float16 else "float"
    shapes, lines, outputs, weights = {}, [], [], []
    for i, layer in enumerate(layers):
        shapes |= {f"x{i}": layer.shape(layer.depth), f"z{i}": layer.shape(layer.columns)}
        product, constants = _product(i, layer, dtype)
        weights += [onnx.numpy_helper.from_array(x, name) for name, x in constants.items()]
        # What a kernel wrote has the layout that the next one reads fastest.
        lines.append(f"a{i} = Relu(x{i}) r{i} = Softmax<axis = 1>(z{i})")
        for name in (
            f"{i}_{copy}" for copy in range(len(DECODING_TILES if layer.block else TILES))
        ):
            addend = f"r{i}" if layer.has_residual else "one"
            lines.append(f"p{name} = {product} s{name} = Add(p{name}, {addend})")
            # With two readers the result is stored, and only two numbers leave the card.
            lines.append(f"low{name} = ReduceMin(s{name}) high{name} = ReduceMax(s{name})")
            outputs += [f"{kind} low{name}", f"{kind} high{name}"]
    inputs = [f"{kind}[N, {', '.join(map(str, shape))}] {name}" for name, shape in shapes.items()]
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>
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


def fit(timings, target, present):
    """Gauss-Newton on the constants' logarithms, starting from the `present` ones.

    Only the ranking of tiles matters. So an error that all tiles of a layer share counts for
    nothing, and that of a slow tile for little.
    """
    start = np.array(present)

    def errors(shifts):
        parts = [_PULL * shifts]
        for measured, estimated in _by_layer(timings, target, Costs(*start * np.exp(shifts))):
            weights, error = (measured.min(axis=0) / measured) ** 2, np.log(estimated / measured)
            parts.append((weights * (error - np.average(error, 0, weights))).ravel())
        return np.concatenate(parts)

    shifts = np.zeros(len(start))
    for _ in range(_ROUNDS):
        now = errors(shifts)
        slopes = [(errors(shifts + x) - now) / _NUDGE for x in _NUDGE * np.eye(len(start))]
        step = np.linalg.lstsq(np.transpose(slopes), -now)[0]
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
        timings += measure(device, "fp16", BLOCK_LAYERS, TOKENS)
        if path:
            path.write_bytes(pickle.dumps((target, timings)))
    for field in dict.fromkeys(costs_of(x.problem) for x in timings):
        own = [x for x in timings if costs_of(x.problem) == field]
        costs = fit(own, target, present := getattr(target.spec, field))
        before, after = (regret(own, target, x) for x in (present, costs))
        print(f"sm_{target.capability}: {field}={costs}")
        print(
            f"In the fitted layers, the chosen tile is {after:.1%} slower than the best one, and "
            f"{before:.1%} with the present constants."
        )


if __name__ == "__main__":
    main()
