"""Products of many float16 rows with block-quantized weights, which tensor-core tiles decode."""

import dataclasses

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target, kinds
from support.engines import assert_same, open_model, skip_unless_present
from support.models import parse

from lockstep.compiler.codegen.cuda.tensor_cores.tiles import DECODING_TILES
from lockstep.compiler.ir.block_matrix import pack_fields


class Layer:
    """Its sums are exact in float32, so every order of the terms gives the same result."""

    def __init__(self, *, bits=4, block=32, has_zeros=False, depth=1120, columns=200):
        self.generator = generator = np.random.default_rng(0)
        self.depth, self.columns, blocks = depth, columns, depth // block
        codes = generator.integers(0, 2**bits, (columns, blocks, block))
        scales = 2.0 ** generator.integers(-6, -2, (columns, blocks, 1))
        self.constants = {"w": pack_fields(codes, bits), "scale": np.float16(scales[..., 0])}
        zeros = np.full_like(scales, 2 ** (bits - 1))
        if has_zeros:
            zeros = generator.integers(0, 2**bits, scales.shape)
            padding = np.zeros((columns, -blocks % (8 // bits)), int)
            self.constants["zero"] = pack_fields(np.hstack([zeros[..., 0], padding]), bits)
        self.weights = ((codes - zeros) * scales).reshape(columns, depth)
        attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
        self.node = f"com.microsoft.MatMulNBits<{attributes}>(x, {', '.join(self.constants)})"

    def model(self, rows, copies=1):
        outputs = ", ".join(f"float16 y{i}" for i in range(copies))
        nodes = " ".join(f"p{i} = {self.node} y{i} = Max(p{i}, z)" for i in range(copies))
        inputs = f"float16[{rows}, {self.depth}] x, float16[{rows}, {self.columns}] z"
        graph = f"({inputs}) => ({outputs}) {{ {nodes} }}"
        return parse(graph, domains={"com.microsoft": 1}, **self.constants)

    def check(self, runner, rows):
        x, z = (self.generator.integers(-3, 4, (rows, n)) for n in (self.depth, self.columns))
        results = runner.run({"x": np.float16(x), "z": np.float16(z)})
        expected = np.float16(np.maximum(x @ self.weights.T, z))
        assert_same(results, [expected] * len(results), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "depth"),
    [
        (4, 32, False, 1120),
        (4, 16, True, 16),
        (4, 128, True, 896),
        (4, 256, False, 768),
        (8, 64, True, 576),
        (8, 16, False, 272),
        (2, 16, True, 272),
        (2, 128, False, 1024),
    ],
)
def test_cuda_decodes_each_format_for_any_rows(bits, block, has_zeros, depth):
    skip_unless_present("cuda")
    layer = Layer(bits=bits, block=block, has_zeros=has_zeros, depth=depth, columns=137)
    runner = open_model(layer.model("M"), "cuda")
    assert not runner.variants.recent[0].program.warnings
    for rows in (0, 1, 8, 9, 25, 130, 300):
        layer.check(runner, rows)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_cuda_decodes_exactly_in_all_tiles(has_zeros):
    skip_unless_present("cuda")
    layer, count = Layer(has_zeros=has_zeros), len(DECODING_TILES)
    runner = open_model(layer.model(267, count), "cuda", tile_ranks=tuple(range(count)))
    assert not runner.variants.recent[0].program.warnings
    layer.check(runner, 267)


def test_cuda_streams_many_rows_if_their_tiles_are_refused():
    skip_unless_present("cuda")
    layer = Layer()
    program = open_model(layer.model(40), "cuda").variants.recent[0].program
    names = tuple(function.name for function in program.gpu_functions)
    runner = open_model(layer.model(40), "cuda", generic_kernels=names)
    assert not any(x.is_cubin for x in runner.variants.recent[0].program.gpu_functions)
    layer.check(runner, 40)


@pytest.mark.parametrize("capability", [80, 86, 90, 100, 120])
def test_no_kernel_unpacks_the_weights(capability):
    layer = Layer(has_zeros=True)
    compiled = compile_for(layer.model(300), gpu_target(capability))
    assert kinds(compiled) == ["matmul"] and not compiled.program.warnings


def test_without_triton_a_kernel_unpacks_them():
    target = dataclasses.replace(gpu_target(90), triton=None)
    assert kinds(compile_for(Layer().model(300), target)) == ["map", "matmul"]
