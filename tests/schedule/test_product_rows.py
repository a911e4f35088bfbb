"""Every row of the tables of products is tested here, by what it declares."""

import dataclasses
import itertools

import numpy as np
import pytest
from emulation import amx
from support.compiling import compile_assembly, compile_for, gpu_target
from support.engines import open_model, skip_unless_present
from support.models import parse, random, whole

from lockstep.compiler.codegen.cpu import dot_products
from lockstep.compiler.codegen.llvm.builder import FLOAT
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.schedule import formats
from lockstep.compiler.schedule.cpu import products as cpu
from lockstep.compiler.schedule.cuda import products as cuda
from lockstep.compiler.schedule.formats import Contents, Format
from lockstep.compiler.schedule.kernels import ProductKernel
from lockstep.compiler.schedule.products import Product
from lockstep.dtypes import DType
from lockstep.program.target import CPU_TARGETS
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.runtime.processor import TARGET_VARIABLE, runnable_targets

ROWS, DEPTH, COLUMNS = 21, 72, 37
# An operand takes the first of these ranges that its format holds.
RANGES = [(-(2**15), 2**15 - 1), (0, 255), (-128, 127), (-64, 64)]


def each(table):
    return pytest.mark.parametrize("row", list(table), ids=lambda row: row.name)


def sample(format, dtype, *shape):
    """Integers are often extreme. Floats are whole numbers, which every product gets exactly."""
    if dtype.is_float:
        return whole(*shape, seed=shape[0])
    low, high = next(x for x in RANGES if format.holds(Contents(dtype, limits=x)))
    values = np.random.default_rng(shape).integers(2 * low - high, 2 * high - low, shape)
    values = values.clip(low, high)
    return values.astype(np.result_type(*map(np.min_scalar_type, (low, (low and -high) or high))))


def case_for(row):
    """A model, its feed and its exact result."""
    x = sample(row.left, row.accumulator, ROWS, DEPTH)
    w = sample(row.right, row.accumulator, DEPTH, COLUMNS)
    if row.has_lists:
        w[np.random.default_rng(0).random(w.shape) < 0.98] //= 16
    kinds = {DType.FLOAT32: ("float", 1), DType.FLOAT64: ("double", 11), DType.INT32: ("int32", 6)}
    kind, code = kinds[row.accumulator]
    graph = f"""({"float" if row.accumulator.is_float else x.dtype}[M, {DEPTH}] x) => ({kind} y) {{
        wide = Cast<to = {code}>(x) y = MatMul(wide, w)
    }}"""
    expected = (x.astype(np.int64) @ w.astype(np.int64)).astype(row.accumulator.numpy)
    if row.right is formats.E4M3:
        graph = f"""(float[M, {DEPTH}] x) => (float y) {{
            codes = Cast<to = 17>(x) a = DequantizeLinear(codes, one) b = DequantizeLinear(w, one)
            y = MatMul(a, b)
        }}"""
        codes = w.astype(DType.FLOAT8_E4M3FN.numpy)
        return parse(graph, w=codes, one=np.float32(1)), {"x": x}, expected
    if row.right is formats.FLOAT16 and row.precision is None:
        graph = f"(float16[M, {DEPTH}] x) => (float16 y) {{ y = MatMul(x, w) }}"
        return parse(graph, w=np.float16(w)), {"x": np.float16(x)}, np.float16(expected)
    return parse(graph, w=w.astype(row.accumulator.numpy)), {"x": x}, expected


def products_in(compilation):
    (segment,) = compilation.schedule.steps
    kernels = [x.template.kernel for x in segment.kernels]
    return [x.product for x in kernels if isinstance(x, ProductKernel)]


def precision_for(row):
    return row.precision or ("fp16" if row.has_rough_sums else "fp32")


def assert_exact(row, device):
    model, feed, expected = case_for(row)
    (y,) = open_model(model, device, precision=precision_for(row)).run(feed)
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-30)


@each(cpu.PRODUCTS)
def test_a_cpu_row_is_the_first_that_fits_somewhere_and_uses_its_instruction(row):
    model, options = case_for(row)[0], {"precision": precision_for(row)}
    target = [x for x in CPU_TARGETS.values() if row.runs_on(x)][-1]
    compilation = compile_for(model, target, **options)
    assert products_in(compilation) == [row]
    sources = [x for name, x in compilation.sources.items() if name.startswith("microkernel")]
    # Arm's name for a fused multiply-add is `fmla`.
    spellings = {"two fmas": "fmla" if target.name == "neon" else "vfmadd"}
    instruction = spellings.get(row.instruction, row.instruction)
    assert {instruction in compile_assembly(x.text, target) for x in sources} == {True}


@each(cpu.PRODUCTS)
def test_a_cpu_row_is_exact(row, monkeypatch):
    if row.unit == "amx" and "avx2" in runnable_targets():
        amx.install(monkeypatch)
    names = [name for name, target in runnable_targets().items() if row.runs_on(target)]
    if not names:
        pytest.skip(f"this processor lacks {row.needs}")
    monkeypatch.setenv(TARGET_VARIABLE, names[0])
    monkeypatch.setattr(cpu, "PRODUCTS", [row])
    assert_exact(row, "cpu")


@each(cuda.PRODUCTS)
def test_a_gpu_row_fits_and_reaches_its_instruction(row, monkeypatch):
    monkeypatch.setattr("lockstep.compiler.codegen.toolchain.compile_cubins", lambda *_: [])
    monkeypatch.setattr(cuda, "PRODUCTS", [row])
    compilation = compile_for(case_for(row)[0], gpu_target(90), precision=precision_for(row))
    assert products_in(compilation) == [row]
    mark = "tl.dot" if row.unit == "tensor cores" else row.instruction
    ptx = [x.image.decode() for x in compilation.program.gpu_functions if not x.is_cubin]
    assert any(mark in text for text in [*ptx, *(x.text for x in compilation.sources.values())])


@each(cuda.PRODUCTS)
def test_cuda_row_is_exact(row, monkeypatch):
    skip_unless_present("cuda")
    if not row.runs_on(CudaDevice().target):
        pytest.skip(f"this card lacks {row.needs}")
    monkeypatch.setattr(cuda, "PRODUCTS", [row])
    assert_exact(row, "cuda")


@pytest.mark.parametrize(
    "format",
    dict.fromkeys(x for row in cpu.PRODUCTS + cuda.PRODUCTS for x in (row.left, row.right)),
    ids=lambda format: format.name,
)
def test_decode_undoes_pack_and_encode(format):
    dtype = DType.INT32 if format.holds(Contents(DType.INT32, limits=(0, 0))) else DType.FLOAT32
    values, (at,) = sample(format, dtype, 200).astype(dtype.numpy), loop_indices([200])
    grid, stored = Grid((at,), {}, {}), [format.pack(values)]
    if len(format.planes) == 1:
        stored.append([grid.full(format.encode(ex.Tensor("x", dtype, (200,), values)[at]))])
    for planes in stored:
        tensors = map(ex.Tensor, itertools.repeat("plane"), format.planes, [(200,)] * 2, planes)
        decoded = grid.full(format.decode(*[tensor[at] for tensor in tensors]))
        np.testing.assert_allclose(decoded, values, rtol=0, atol=1e-30)


def test_split_weights_stay_within_the_spare_memory(monkeypatch):
    monkeypatch.setattr("lockstep.compiler.codegen.toolchain.compile_cubins", lambda *_: [])
    graph = "(float[4, 32] x) => (float y) { a = MatMul(x, w) y = MatMul(a, v) }"
    model = parse(graph, w=random(32, 32), v=random(32, 32, seed=1))
    target = dataclasses.replace(gpu_target(80), spare_memory=6000)
    assert [x.name for x in products_in(compile_for(model, target))] == ["split-tf32x3", "tf32x3"]


@pytest.mark.parametrize(("rows", "name"), [(1, "tf32x3"), ("N", "split-tf32x3")])
def test_weights_for_a_single_row_are_not_split(monkeypatch, rows, name):
    monkeypatch.setattr("lockstep.compiler.codegen.toolchain.compile_cubins", lambda *_: [])
    model = parse(f"(float[{rows}, 512] x) => (float y) {{ y = MatMul(x, w) }}", w=random(512, 512))
    assert [x.name for x in products_in(compile_for(model, gpu_target(80)))] == [name]


# A new format, as docs/architecture.md shows it.
QUARTERS = Format(
    "quarters",
    planes=(DType.INT8,),
    pack=lambda values: [4 * values],
    decode=lambda load: ex.cast(load, DType.FLOAT32) / 4,
    holds=lambda x: x.values is not None and np.isin(4 * x.values, range(-128, 128)).all(),
)
QUARTERS_ROW = Product(
    name="quarters",
    left=formats.FLOAT32,
    right=QUARTERS,
    accumulator=DType.FLOAT32,
    instruction="quarters",
)
QUARTERS_EMITTER = dot_products.Emitter(
    add=dot_products.EMITTERS["fma"].add,
    widen=lambda function, codes, _: function.convert("sitofp", codes, FLOAT) * 0.25,
)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_new_format_is_one_record_one_row_and_one_emitter(place, monkeypatch):
    """The GPU's generic kernels do without the emitter."""
    for table in (cpu, cuda):
        monkeypatch.setattr(table, "PRODUCTS", [QUARTERS_ROW, *table.PRODUCTS])
    monkeypatch.setitem(dot_products.EMITTERS, "quarters", QUARTERS_EMITTER)
    graph = "(float[M, 256] x) => (float y) { y = MatMul(x, w) }"
    x, w, target = whole(9, 256), whole(256, 96, seed=1) / 4, {"cuda": gpu_target(61)}.get(place)
    compilation = compile_for(parse(graph, w=w), target)
    assert products_in(compilation) == [QUARTERS_ROW]
    assert products_in(compile_for(parse(graph, w=w / 3), target)) != [QUARTERS_ROW]
    assert sum(x.size for x in compilation.schedule.steps[0].constants.values()) == w.size
    skip_unless_present(place)
    np.testing.assert_array_equal(open_model(parse(graph, w=w), place).run({"x": x})[0], x @ w)
