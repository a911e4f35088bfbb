"""Runs the LLVM IR of a generic GPU kernel as the host's code. It needs a C compiler."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from lockstep.compiler.codegen.llvm.machine import compile_object
from lockstep.runtime.native import Library
from lockstep.runtime.processor import host_target

# C has no type for a pair of halves, so the operands go through memory.
_MMA = """
declare void @multiply_tiles(ptr, ptr)
define {float, float, float, float} @emulated_mma(<2 x half> %upper, <2 x half> %lower,
        <2 x half> %column, float %s0, float %s1, float %s2, float %s3) {
  %operands = alloca <8 x float>
  %sums = alloca {float, float, float, float}
  %rows = shufflevector <2 x half> %upper, <2 x half> %lower,
        <4 x i32> <i32 0, i32 1, i32 2, i32 3>
  %twice = shufflevector <2 x half> %column, <2 x half> %column,
        <4 x i32> <i32 0, i32 1, i32 2, i32 3>
  %halves = shufflevector <4 x half> %rows, <4 x half> %twice,
        <8 x i32> <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7>
  %floats = fpext <8 x half> %halves to <8 x float>
  store <8 x float> %floats, ptr %operands
  %a = insertvalue {float, float, float, float} poison, float %s0, 0
  %b = insertvalue {float, float, float, float} %a, float %s1, 1
  %c = insertvalue {float, float, float, float} %b, float %s2, 2
  %d = insertvalue {float, float, float, float} %c, float %s3, 3
  store {float, float, float, float} %d, ptr %sums
  call void @multiply_tiles(ptr %operands, ptr %sums)
  %result = load {float, float, float, float}, ptr %sums
  ret {float, float, float, float} %result
}"""
_INTEGER_MMA = """
declare i32 @multiply_bytes(i32, i32, i32)
define {i32, i32} @emulated_integer_mma(i32 %row, i32 %column, i32 %s0, i32 %s1) {
  %first = call i32 @multiply_bytes(i32 %row, i32 %column, i32 0)
  %second = call i32 @multiply_bytes(i32 %row, i32 %column, i32 1)
  %t0 = add i32 %s0, %first
  %t1 = add i32 %s1, %second
  %a = insertvalue {i32, i32} poison, i32 %t0, 0
  %b = insertvalue {i32, i32} %a, i32 %t1, 1
  ret {i32, i32} %b
}"""
_DOUBLE_MMA = """
declare double @multiply_doubles(double, double, double, i32)
define {double, double} @emulated_double_mma(double %row, double %column, double %s0, double %s1) {
  %first = call double @multiply_doubles(double %row, double %column, double %s0, i32 0)
  %second = call double @multiply_doubles(double %row, double %column, double %s1, i32 1)
  %a = insertvalue {double, double} poison, double %first, 0
  %b = insertvalue {double, double} %a, double %second, 1
  ret {double, double} %b
}
define {double, double, double, double} @emulated_double_mma_wide(double %upper, double %lower,
        double %column, double %s0, double %s1, double %s2, double %s3) {
  %t0 = call double @multiply_doubles(double %upper, double %column, double %s0, i32 0)
  %t1 = call double @multiply_doubles(double %upper, double %column, double %s1, i32 1)
  %t2 = call double @multiply_doubles(double %lower, double %column, double %s2, i32 0)
  %t3 = call double @multiply_doubles(double %lower, double %column, double %s3, i32 1)
  %a = insertvalue {double, double, double, double} poison, double %t0, 0
  %b = insertvalue {double, double, double, double} %a, double %t1, 1
  %c = insertvalue {double, double, double, double} %b, double %t2, 2
  %d = insertvalue {double, double, double, double} %c, double %t3, 3
  ret {double, double, double, double} %d
}"""
_LDMATRIX = """
declare void @load_matrices(ptr, ptr)
define {i32, i32, i32, i32} @emulated_ldmatrix(ptr %line) {
  %words = alloca {i32, i32, i32, i32}
  call void @load_matrices(ptr %line, ptr %words)
  %result = load {i32, i32, i32, i32}, ptr %words
  ret {i32, i32, i32, i32} %result
}"""
_FOR_THE_HOST = {
    r"declare .*llvm\.nvvm\.(mma|ldmatrix).*": "",
    r"llvm\.nvvm\.mma\.m8n8k16\.row\.col\.u8\.s8": "emulated_integer_mma",
    r"llvm\.nvvm\.mma\.m8n8k4\.row\.col\.f64": "emulated_double_mma",
    r"llvm\.nvvm\.mma\.m16n8k4\.row\.col\.f64": "emulated_double_mma_wide",
    r"llvm\.nvvm\.barrier\.cta\.red\.popc[\w.]+": "emulated_barrier_popc",
    r"llvm\.nvvm\.barrier\.cta\.sync\.all": "emulated_barrier_anywhere",
    r"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x": r"emulated_\1",
    r"llvm\.nvvm\.(\w+)[\w.]+": r"emulated_\1",
    r"call (\{.*\}) asm sideeffect .ld\.global.*\((ptr %\w+)\)": r"load \1, \2",
    r" addrspace\(3\)|ptx_kernel |.*asm sideeffect.*": "",
    r"(?m)^(  (?:%\w+ = load|store) <\d+ x \w{3,6}>.*)ptr (%\w+), align (\d+)$": (
        r"  call void @require_alignment(ptr \2, i64 \3)\n\1ptr \2, align 1"
    ),
}


@functools.cache
def _launch():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/threads.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
        launch = ctypes.CDLL(library, ctypes.RTLD_GLOBAL).launch
    launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 3
    return launch


def _entry(name, types):
    """A function that takes the kernel's arguments as an array of words."""
    loads = [
        f"%place{i} = getelementptr i64, ptr %words, i64 {i}\n%word{i} = load {kind}, ptr %place{i}"
        for i, kind in enumerate(types)
    ]
    call = f"call void @{name}({', '.join(f'{kind} %word{i}' for i, kind in enumerate(types))})"
    return "\n".join(["define void @entry(ptr %words) {", *loads, call, "ret void", "}"])


class Kernel:
    def __init__(self, text):
        self._launch = _launch()
        for pattern, replacement in _FOR_THE_HOST.items():
            text = re.sub(pattern, replacement, text)
        name, parameters = re.search(r"define void @(\w+)\((.*)\) nounwind", text).groups()
        self._types = [parameter.split()[0] for parameter in parameters.split(", ")]
        module = [text, "declare void @require_alignment(ptr, i64)", _entry(name, self._types)]
        module += [_MMA] * ("@emulated_mma" in text)
        module += [_INTEGER_MMA] * ("@emulated_integer_mma" in text)
        module += [_DOUBLE_MMA] * ("@emulated_double_mma" in text)
        module += [_LDMATRIX] * ("@emulated_ldmatrix" in text)
        self._library = Library([compile_object("\n".join(module), host_target())], ["entry"])
        self._waits = any(f"emulated_{x}" in text for x in ("barrier", "shfl", "vote"))

    def prepare(self, blocks, threads, read_argument):
        """A function that runs the kernel, with the values that its arguments have now."""
        words = (ctypes.c_int64 * len(self._types))(*[read_argument()[0] for _ in self._types])
        entry = self._library.address("entry")
        return functools.partial(self._launch, entry, words, blocks, threads, self._waits)
