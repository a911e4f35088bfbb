"""A driver loads the cubins of its own major version of CUDA, and 525 is the first for CUDA 12."""

import dataclasses
import re
import struct
import subprocess

import pytest
from support.compiling import compile_for, gpu_target
from support.machine_code import TOOLS, disassembled
from support.models import parse, random

ABI_VERSION_AT, ELF_VERSION_AT = 8, 20


def toolkit_of(cubin):
    """The major version. ABI 7 has it in the ELF header, and ABI 8 in a note."""
    if cubin[ABI_VERSION_AT] == 7:
        return struct.unpack_from("<I", cubin, ELF_VERSION_AT)[0] // 10
    return int(re.search(rb"Cuda compilation tools, release (\d+)", cubin)[1])


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_cubins_are_for_cuda_12_whatever_the_environment_says(capability, monkeypatch):
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(TOOLS / "ptxas-blackwell"))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    model = parse("(float[16, 64] x) => (float y) { y = MatMul(x, w) }", w=random(64, 64))
    target = dataclasses.replace(gpu_target(86), capability=capability)
    program = compile_for(model, target, precision="fp16").program
    cubins = [function.image for function in program.gpu_functions if function.is_cubin]
    assert {toolkit_of(cubin) for cubin in cubins} == {12}
    # Drivers before Blackwell's know no later ABI.
    assert capability >= 100 or {cubin[ABI_VERSION_AT] for cubin in cubins} == {7}


def test_the_low_byte_of_a_float_is_stored_without_a_conversion(tmp_path):
    """Adding 1.5 * 2^23 leaves a rounded zero point in that byte, where a conversion gives 255."""
    graph = "(float[70] x) => (uint8 y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    functions = compile_for(parse(graph), gpu_target(90)).program.gpu_functions
    (ptx,) = [x.image.rstrip(b"\0") for x in functions if b"0f4B400000" in x.image]
    (source := tmp_path / "kernel.ptx").write_bytes(ptx)
    cubin = tmp_path / "kernel.cubin"
    subprocess.run([TOOLS / "ptxas", "-arch=sm_90", source, "-o", cubin], check=True)
    instructions = disassembled(cubin.read_bytes())
    assert "STG.E.U8" in instructions and "F2I" not in instructions
