"""The linker, on code for every system. What has this machine's calling convention also runs."""

import ctypes
import dataclasses
import re
import sys

import pytest
from support import networks
from support.compiling import compile_assembly, compile_for
from support.engines import assert_same, run

from lockstep import system
from lockstep.compiler.codegen.llvm.machine import compile_object
from lockstep.compiler.codegen.runtime.threads import thread_pool
from lockstep.errors import CompilerError, DeviceError
from lockstep.models.runner import open_compiled
from lockstep.program.target import CPU_TARGETS, Options
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.runtime.linking.elf import LinkError
from lockstep.runtime.linking.image import Image
from lockstep.runtime.linking.relocations import ARCHITECTURES
from lockstep.runtime.native import Library, words
from lockstep.runtime.processor import code_triple, host_target

# The target, and the triple of a Python process there.
SYSTEMS = {
    "windows": ("avx2", "x86_64-pc-windows-msvc"),
    "linux-arm": ("neon", "aarch64-unknown-linux-gnu"),
    "macos-arm": ("neon", "arm64-apple-darwin24.1.0"),
    "macos-intel": ("avx2", "x86_64-apple-darwin22.6.0"),
}
IN_EVERY_C_LIBRARY = {"memcpy", "memmove", "memset"}

CALLER = """
@counter = global i64 0
@steps = private constant [3 x i64] [i64 10, i64 200, i64 3000]
@table = private constant [1 x ptr] [ptr @scaled]
declare i64 @scaled(i64)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
define i64 @entry(ptr %record) nounwind {
  %frame = alloca [100000 x i8]
  %size = load i64, ptr %record
  call void @llvm.memset.p0.i64(ptr %frame, i8 7, i64 %size, i1 true)
  %last = getelementptr i8, ptr %frame, i64 99999
  %byte = load volatile i8, ptr %last
  %seven = zext i8 %byte to i64
  %calls = atomicrmw add ptr @counter, i64 1 seq_cst
  %place = getelementptr i64, ptr @steps, i64 %calls
  %step = load i64, ptr %place
  %once = call i64 @scaled(i64 %step)
  %function = load volatile ptr, ptr @table
  %twice = call i64 %function(i64 %once)
  store ptr @scaled, ptr %record
  %sum = add i64 %twice, %seven
  ret i64 %sum
}"""
CALLEE = """
define i64 @scaled(i64 %x) nounwind {
  %real = sitofp i64 %x to double
  %product = fmul double %real, 0x40091EB851EB851F
  %whole = fptosi double %product to i64
  ret i64 %whole
}"""


def objects(*sources, target=None):
    return [compile_object(source, target or host_target()) for source in sources]


def test_objects_reach_each_other_their_data_and_the_c_library():
    library = Library(objects(CALLER, CALLEE), ["entry"])
    for step in (10, 200, 3000):
        (record := words(1))[0] = 100_000
        assert library.function("entry")(record) == int(int(step * 3.14) * 3.14) + 7
        called = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(record[0])
        assert called(100) == 314


@pytest.mark.parametrize(
    ("sources", "names", "message"),
    [
        ([CALLER], ["entry"], "scaled is not defined"),
        ([CALLEE], ["entry"], "entry is not defined"),
        ([CALLEE, CALLEE], [], "scaled is defined twice"),
    ],
    ids=["called", "exported", "twice"],
)
def test_what_makes_no_program_is_refused(sources, names, message):
    with pytest.raises(CompilerError, match=message):
        Library(objects(*sources), names)


def test_a_system_that_forbids_generated_code_is_named_as_the_cause(monkeypatch):
    def refuse(pages, size):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(system.CodePages, "make_executable", refuse)
    with pytest.raises(DeviceError, match=r"\(Permission denied\).*executable"):
        Library(objects(CALLEE), [])


def test_a_branch_that_is_too_long_for_arm_is_refused():
    call, code = ARCHITECTURES[183].patches[283], bytearray.fromhex("00000094")
    call(memoryview(code), 0, 1 << 27, 0)
    assert code.hex() == "00000096"
    with pytest.raises(LinkError, match="26 bits"):
        call(memoryview(code), 0, 0, 1 << 27)


@pytest.mark.parametrize("place", SYSTEMS)
def test_a_network_links_with_what_each_system_has(place):
    name, process = SYSTEMS[place]
    target = dataclasses.replace(CPU_TARGETS[name], triple=code_triple(process))
    compilation = compile_for(networks.bert_layer(), target)
    image = Image([*compilation.program.objects, *objects(CALLER, CALLEE, target=target)])
    imported = []
    image.write(bytearray(image.size), 1 << 40, lambda name: imported.append(name) or 1 << 20)
    own = {"windows": {"__chkstk"}, "macos-arm": {"bzero"}}.get(place, set())
    assert {"memset"} <= set(imported) <= IN_EVERY_C_LIBRARY | own
    if place == "macos-arm":
        # macOS may overwrite this register at any time.
        for source in compilation.sources.values():
            assert not re.search(r"\b[xw]18\b", compile_assembly(source.text, target))


@pytest.mark.skipif(sys.platform != "linux", reason="macOS passes arguments as Linux does")
def test_the_code_for_macos_gives_the_right_answer():
    device, model, feed = CpuDevice(2), networks.bert_layer(), networks.bert_feed(1, 5)
    process = device.target.triple.partition("-")[0] + "-apple-darwin24.1.0"
    device.target = dataclasses.replace(device.target, triple=code_triple(process))
    runner = open_compiled(model.SerializeToString(), device, Options())
    assert_same(runner.run(feed), run(model, feed, "reference"), atol=1e-4)


def test_on_arm_the_thread_pool_acquires_and_releases():
    """Emulation keeps x86's order, so only the instructions can show this."""
    target = CPU_TARGETS["neon"]
    instructions = set(compile_assembly(thread_pool(target).text, target).split())
    assert {"ldar", "ldaxr", "stlxr"} <= instructions
    assert not {"ldxr", "stxr", "ldapr"} & instructions
