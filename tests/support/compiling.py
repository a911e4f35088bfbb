"""Compiles a model for any target, present or not, and looks into the result."""

import importlib.metadata

from lockstep.compiler.codegen.llvm import machine
from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.pipeline import compile_model
from lockstep.program.cards import CARDS
from lockstep.program.placement import placement_of
from lockstep.program.target import CudaTarget, Options
from lockstep.runtime.processor import host_target


def gpu_target(capability, tensor_cores=True):
    triton = importlib.metadata.version("triton") if tensor_cores and capability >= 80 else None
    sizes = capability, 108, CARDS[capability].shared_memory
    return CudaTarget(*sizes, triton, host_target(), allows_tensor_cores=tensor_cores)


def compile_for(model, target=None, **options):
    loaded = load_model(model if isinstance(model, bytes) else model.SerializeToString())
    return compile_model(loaded, target or host_target(), Options(**options), {})


def kinds(compilation):
    return [step.kind for step in placement_of(compilation.program, "device")]


def compile_assembly(source, target):
    with machine._LOCK:
        processor = machine._machine(target.triple, target.model, target.features)
        return processor.emit_assembly(machine._prepared(source, processor))
