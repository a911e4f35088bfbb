"""Generates and assembles GPU kernels, and checks their launch geometry. It needs no GPU."""

import re
import subprocess
from collections import Counter

import numpy as np
import pytest
from support import networks
from support.compiling import compile_for, gpu_target, kinds
from support.machine_code import TOOLS
from support.models import parse

from lockstep.program.signature import input_symbols
from lockstep.runtime.native import Library, words

LARGEST_GRID = 2**31 - 1
IN_PASSES = ("scan", "sort", "scatter")


def row_by_row():
    graph = """(float[A, B] x, int64[A, B] at) => (float y, int64 order, bool any) {
        sums = CumSum(x, one)
        scattered = ScatterElements<axis = 1, reduction = "add">(x, at, sums)
        y, order = TopK(scattered, two)
        positive = Greater(x, sums)
        any = ReduceMax(positive)
    }"""
    return parse(graph, one=1, two=[2])


# Each model with shapes for its inputs: ordinary, huge, and without elements.
MODELS = {
    "resnet": (networks.resnet, [[(n, 3, h, h)] for n, h in [(1, 224), (70_000, 2000), (0, 8)]]),
    "bert": (
        networks.bert_layer,
        [[(n, s, 96), (n, s)] for n, s in [(1, 7), (2**22, 999), (0, 3)]],
    ),
    "rows": (row_by_row, [[shape] * 2 for shape in [(3, 5), (2**33, 30_000)]]),
}


def blocks_for(program, shapes):
    """Each launch with its number of thread blocks, from the generated plan function."""
    (segment,) = program.body.steps
    library, table = Library(program.objects, [segment.plan]), words(segment.slots)
    for name, slot in segment.symbols:
        table[slot] = input_symbols(shapes).get(name, 0)
    assert library.function(segment.plan)(table) == 0
    return [(launch, table[launch.count]) for launch in segment.launches]


def without_later_passes_of_reductions(launches):
    """They have one more argument than the first."""
    first = {x.kernel: len(x.arguments) for x, _ in reversed(launches)}
    return [
        x for x in launches if x[0].kind != "reduce" or len(x[0].arguments) == first[x[0].kernel]
    ]


def assemble(function, capability, folder):
    (folder / "kernel.ptx").write_bytes(function.image)
    command = [TOOLS / "ptxas", f"-arch=sm_{capability}", "kernel.ptx", "-o", "kernel.cubin"]
    subprocess.run(command, cwd=folder, check=True)
    return (folder / "kernel.cubin").read_bytes()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("capability", "precision"), [(61, "fp32"), (80, "tf32"), (86, "fp32"), (90, "fp16")]
)
def test_kernels_assemble_and_fit_the_device(name, capability, precision, tmp_path):
    (model, cases), target = MODELS[name], gpu_target(capability)
    compilation = compile_for(model(), target, precision=precision)
    languages = {source.language for source in compilation.sources.values()}
    assert ("triton" in languages) == (capability >= 80 and name != "rows")
    for function in compilation.program.gpu_functions:
        is_ptx = compilation.sources[function.name].language == "ptx"
        cubin = assemble(function, capability, tmp_path) if is_ptx else function.image
        assert cubin.startswith(b"\x7fELF")
        assert function.threads in range(32, 1025, 32)
        assert function.shared_memory <= target.shared_memory

    for shapes in cases:
        launches = blocks_for(compilation.program, shapes)
        assert all(0 <= blocks <= LARGEST_GRID for _, blocks in launches)
        launches = without_later_passes_of_reductions(launches)
        # These kinds take several passes over long rows.
        ways = {(x.kernel, x.kind in IN_PASSES or x.function) for x, blocks in launches if blocks}
        chosen = Counter(kernel for kernel, _ in ways)
        every_kernel = dict.fromkeys(range(len(kinds(compilation))), 1)
        assert chosen == ({} if 0 in shapes[0] else every_kernel)


@pytest.mark.parametrize("capability", [61, 75, 86, 120])
def test_a_scatters_shared_memory_fits_and_is_of_one_kind(capability):
    """The launcher pads dynamic shared memory up to the card's limit, and sees no other."""
    graph = """(float[N, M] x, int64[K, M] at, float[K, M] new) => (float y, float z) {
        y = ScatterElements<reduction = "add">(x, at, new)
        z = ScatterElements<axis = 1, reduction = "add">(x, at, new)
    }"""
    target = gpu_target(capability)
    for function in compile_for(parse(graph), target).program.gpu_functions:
        static = re.findall(rb"(?m)^\s*\.shared .*\[(\d+)\];", function.image)
        assert not (static and function.shared_memory)
        assert sum(map(int, static)) <= 48 << 10 and function.shared_memory <= target.shared_memory


@pytest.mark.parametrize("capability", [61, 90])
def test_a_detectors_last_kernels_assemble(capability, tmp_path):
    graph = """(float[1, B, 4] boxes, double[1, C, B] scores, int64[N] bins) => (int64 y) {
        kept = NonMaxSuppression(boxes, scores, most, iou)
        labels = Gather<axis = 1>(kept, one)
        counted = ScatterElements<reduction = "add">(bins, labels, labels)
        y = ScatterElements(counted, labels, labels)
    }"""
    model = parse(graph, most=[100], iou=np.float32([0.5]), one=1)
    for function in compile_for(model, gpu_target(capability)).program.gpu_functions:
        assert assemble(function, capability, tmp_path).startswith(b"\x7fELF")
        # The CPU rounds a product before it adds it.
        assert not re.search(rb"fma|mul\.f32", function.image)


def test_a_bert_layer_is_seven_kernels_on_tensor_cores():
    compilation = compile_for(networks.bert_layer(), gpu_target(90), precision="fp16")
    assert len(kinds(compilation)) == 7
