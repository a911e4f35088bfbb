"""What each card's record makes of a model, without such a card."""

import dataclasses
import importlib.metadata
import struct

import numpy as np
import pytest
from support.building import build, stored_programs
from support.compiling import compile_for, gpu_target
from support.engines import open_model, skip_unless_present
from support.mock_driver import use_driver
from support.models import parse, whole

from lockstep import InvalidArgument
from lockstep.program import cards
from lockstep.runtime.cuda import card as cards_module
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.store.engine import EngineFile
from lockstep.tools.targets import named_target

AARCH64, MACHINE_AT, FLAGS_AT = 183, 18, 48
W = whole(64, 64)


def product(rows, weights=W):
    return parse(
        f"(float[{rows}, {len(weights)}] x) => (float y) {{ y = MatMul(x, w) }}", w=weights
    )


@pytest.fixture
def sources_only(monkeypatch):
    monkeypatch.setattr("lockstep.compiler.codegen.toolchain.compile_cubins", lambda *_: [])


def languages(compilation):
    return {x.language for name, x in compilation.sources.items() if name.startswith("matmul")}


@pytest.mark.parametrize("name", ["sm_100", "sm_103", "sm_120", "sm_121"])
def test_blackwell_gets_tma_and_dependent_launch(name, sources_only):
    sources = compile_for(
        product(8192, whole(1024, 512)), named_target(name), precision="fp16"
    ).sources
    (source,) = [x for x in sources.values() if x.language == "triton"]
    assert "tensordesc<" in source.text and "griddepcontrol" in source.text


def test_a_card_of_cuda_13_gets_cubins():
    program = compile_for(product(64), named_target("sm_110"), precision="fp16").program
    if importlib.metadata.version("triton").startswith("3.6."):
        # That release has no assembler of CUDA 13.
        assert "slower generic kernels take their place" in program.warnings[0]
    else:
        assert [x.is_cubin for x in program.gpu_functions] == [True] and not program.warnings


def test_a_kernel_that_needs_too_much_tensor_memory_is_replaced(monkeypatch):
    monkeypatch.setitem(cards.CARDS, 100, cards.CARDS[100]._replace(tensor_memory=16))
    model = product(1 << 16, whole(16, 64))
    program = compile_for(model, named_target("sm_100"), precision="fp16").program
    assert "columns of tensor memory" in program.warnings[0]
    assert not any(x.is_cubin for x in program.gpu_functions)


def test_a_geforce_multiplies_large_layers_in_plain_float32(sources_only):
    geforce = gpu_target(89)
    assert languages(compile_for(product(1 << 16), geforce)) == {"ptx"}
    assert languages(compile_for(product(128), geforce)) == {"triton"}
    assert languages(compile_for(product(1 << 16), geforce, precision="tf32")) == {"triton"}
    professional = dataclasses.replace(geforce, is_professional=True)
    assert languages(compile_for(product(1 << 16), professional)) == {"triton"}


def test_cuda_with_slow_tf32_is_exact_at_either_size(monkeypatch):
    skip_unless_present("cuda")
    target = CudaDevice().target
    features = tuple(x for x in target.spec.features if x != "fast tf32")
    monkeypatch.setitem(cards.CARDS, target.capability, target.spec._replace(features=features))
    small = dataclasses.replace(target, multiprocessors=1, is_professional=False)
    monkeypatch.setattr(CudaDevice, "target", small)
    runner = open_model(product("N"), "cuda")
    for x in whole(256, 64), whole(257, 64):
        np.testing.assert_array_equal(runner.run({"x": x})[0], x @ W)


@pytest.mark.parametrize("name", ["sm_87", "sm_61+neon"])
def test_an_engine_for_an_aarch64_host(name, tmp_path):
    model = parse("(float[N] x) => (float y) { y = Exp(x) }")
    path, report = build(tmp_path, model, targets=[name])
    (code,), (program,) = EngineFile(path).targets, stored_programs(path)
    assert report.targets == [code.name] == [name] and code.triple.startswith("aarch64")
    assert {struct.unpack_from("<H", x, MACHINE_AT)[0] for x in program.objects} == {AARCH64}


@pytest.mark.parametrize("name", ["sm_87+avx2", "sm_90+", "sm_90+amx", "avx2+neon"])
def test_an_impossible_host_is_refused(name):
    with pytest.raises(InvalidArgument, match="host"):
        named_target(name)


@pytest.fixture
def hopper(monkeypatch, tmp_path):
    use_driver(monkeypatch, tmp_path, cards=[("NVIDIA H100", 90)])
    monkeypatch.setattr("lockstep.runtime.cuda.device.open_card", cards_module.Card)


def test_a_card_stands_in_for_an_older_one(hopper, monkeypatch):
    monkeypatch.setenv(cards_module.TARGET_VARIABLE, "sm_86")
    target = CudaDevice().target
    assert target.shared_memory <= 99 << 10
    assert not any(map(target.has, ["fast tf32", "tma", "clusters", "dependent launch"]))
    (function,) = compile_for(product(128), target, precision="fp16").program.gpu_functions
    machine, _, source, _ = function.image[FLAGS_AT : FLAGS_AT + 4]
    assert (machine, source) == (90, 86)


def test_no_card_stands_in_for_a_newer_one(hopper, monkeypatch):
    monkeypatch.setenv(cards_module.TARGET_VARIABLE, "sm_120")
    with pytest.raises(InvalidArgument, match="can stand in only for sm_50"):
        CudaDevice()
