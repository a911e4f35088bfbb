import hashlib
import zlib

import numpy as np
import onnx
import pytest
from support.engines import open_model, relative_error, run
from support.models import parse, random

from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.lowering.walk import lower_model
from lockstep.compiler.rewrite.driver import rewrite
from lockstep.errors import InvalidGraph

# The elements and bytes of a block, and the CRC-32 of what onnx 1.24's reference decodes from the
# three blocks of `payload`.
FORMATS = {
    "q1_0": (128, 18, 0xAB908160),
    "q2_0": (64, 18, 0x50122A08),
    "q4_0": (32, 18, 0xFB8F4F91),
    "q4_1": (32, 20, 0x0AA02EC9),
    "q5_0": (32, 22, 0x661AECF6),
    "q5_1": (32, 24, 0x3610FFBB),
    "q8_0": (32, 34, 0x0A754586),
    "q8_1": (32, 36, 0xF62104DF),
    "q2_k": (256, 84, 0x1F5041BB),
    "q3_k": (256, 110, 0x242ABB75),
    "q4_k": (256, 144, 0xE49142E1),
    "q5_k": (256, 176, 0xFA3D5B68),
    "q6_k": (256, 210, 0x4D3AB70D),
    "q8_k": (256, 292, 0x3FA02D4D),
    "iq4_nl": (32, 18, 0x628ADA00),
    "iq4_xs": (256, 136, 0x9F8DC4F7),
    "tq1_0": (256, 54, 0xDC817985),
    "tq2_0": (256, 66, 0x2212E399),
    "mxfp4": (32, 17, 0xAD771F6D),
    "nvfp4": (64, 36, 0xB3BC96C0),
    "iq1_s": (256, 50, 0x87CA8DCC),
    "iq1_m": (256, 56, 0xD279D1D4),
    "iq2_xxs": (256, 66, 0x5D52F562),
    "iq2_xs": (256, 74, 0xD8388148),
    "iq2_s": (256, 82, 0x2F5DFDF1),
    "iq3_xxs": (256, 98, 0x2C71937D),
    "iq3_s": (256, 110, 0xCE569665),
}


def payload(name):
    digest = hashlib.shake_128(f"gguf:{name}".encode()).digest(3 * FORMATS[name][1])
    return np.frombuffer(digest, np.uint8)


def decoder(name, shape):
    node = f'y = DequantizePacked<format="gguf:{name}", shape={shape}>(x)'
    return parse(f"(uint8[N] x) => (float y) {{ {node} }}", onnx.defs.onnx_opset_version())


@pytest.mark.parametrize("name", FORMATS)
def test_format_decodes_as_the_standard_does(name, device):
    elements, _, checksum = FORMATS[name]
    [values] = run(decoder(name, [3, elements]), {"x": payload(name)}, device)
    assert zlib.crc32(np.nan_to_num(values) + np.float32(0)) == checksum


def test_rows_must_be_whole_blocks(device):
    with pytest.raises(InvalidGraph, match=r"\[2, 48\] are not blocks of 32"):
        open_model(decoder("q4_0", [2, 48]), device)


def product(name):
    """With the weights that it multiplies. No byte is the top of a float that is huge or NaN."""
    elements, size, _ = FORMATS[name]
    packed = np.random.default_rng(0).integers(0, 256, 16 * 512 // elements * size, np.uint8)
    packed[packed & 0x70 == 0x70] ^= 0x40
    packed[:: size if name == "mxfp4" else packed.size] = 125
    packed[3 :: size if name == "q8_k" else packed.size] = 60
    graph = f"""(float[M, 512] x) => (float y) {{
        w = DequantizePacked<format="gguf:{name}", shape=[16, 512]>(packed)
        y = Gemm<transB=1>(x, w)
    }}"""
    [weights] = run(decoder(name, [16, 512]), {"x": packed}, "reference")
    return parse(graph, onnx.defs.onnx_opset_version(), packed=packed), weights


@pytest.mark.parametrize("name", FORMATS)
def test_weights_of_a_product_are_packed_without_loss(name):
    model, weights = product(name)
    graph = lower_model(load_model(model.SerializeToString()), {}).graph
    [matrix] = [x.weights for x in rewrite(graph, Ledger()).primitives if hasattr(x, "weights")]
    np.testing.assert_array_equal(matrix.dequantized(), weights)
    elements, size, _ = FORMATS[name]
    assert matrix.bits <= (4 if 8 * size / elements <= 5 else 8)


@pytest.mark.parametrize("name", ["q2_k", "iq4_nl"])
def test_product_with_offsets_or_a_codebook(name, device):
    model, weights = product(name)
    runner = open_model(model, device)
    for x in (random(rows, 512) for rows in (1, 9)):
        assert relative_error(runner.run({"x": x})[0], np.float64(x) @ weights.T) < 1e-6
