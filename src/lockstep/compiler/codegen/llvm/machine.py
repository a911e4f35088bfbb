"""Compiles LLVM IR to an object file or to PTX."""

from __future__ import annotations

import functools
import re
import threading
from typing import Any

import llvmlite.binding as llvm

from lockstep.errors import CompilerError
from lockstep.program.target import CpuTarget

# PTX 6.3 has the synchronous shuffles, and 6.5 has Turing's `mma`. The driver compiles it for
# newer cards. From Hopper on, kernels start early, which needs PTX 7.8.
_PTX_VERSIONS = dict.fromkeys((50, 52, 53, 60, 61, 62, 70, 72), 63) | {75: 65, 90: 78}
# Only a kernel that needs Ampere's or Ada's own instructions asks for that newer driver.
_VERSIONS_BY_INSTRUCTION = {"row.col.f64": {80: 70}, "redux": {80: 70}, "e4m3": {89: 81}}
_LOCK = threading.Lock()
# A store of 8 or 16 bits from a register of 32 (`%r`) or 64 (`%rd`).
_NARROW_STORE = re.compile(r"(\bst\.\S*[bus](?:8|16)\s+\[[^]]*\]), (%rd?\d+);")


@functools.cache
def _machine(triple: str, model: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    on_gpu = triple.startswith("nvptx")
    placement = {} if on_gpu else {"reloc": "pic", "codemodel": "small"}
    return target.create_target_machine(model, features, opt=2, **placement)


def _prepared(source: str, machine: Any) -> Any:
    try:
        module = llvm.parse_assembly(source, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise CompilerError(
            f"lockstep generated invalid code. Please report this: {error}"
        ) from None
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # The generators emit what they mean; all that is left is to turn variables into registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return module


@functools.lru_cache(maxsize=2048)
def compile_object(source: str, target: CpuTarget) -> bytes:
    with _LOCK:
        machine = _machine(target.triple, target.model, target.features)
        return bytes(machine.emit_object(_prepared(source, machine)))


@functools.lru_cache(maxsize=2048)
def compile_ptx(source: str, capability: int) -> str:
    versions = dict(_PTX_VERSIONS)
    for instruction, newer in _VERSIONS_BY_INSTRUCTION.items():
        versions |= newer if instruction in source else {}
    model = max(known for known in versions if known <= capability)
    with _LOCK:
        machine = _machine("nvptx64-nvidia-cuda", f"sm_{model}", f"+ptx{versions[model]}")
        ptx = str(machine.emit_assembly(_prepared(source, machine)))
    if undefined := re.findall(r"\.extern \.func.*", ptx):
        raise CompilerError(f"a GPU kernel calls {undefined[0]}, which does not exist")
    return _NARROW_STORE.sub(_store_of_low_bits, ptx)


def _store_of_low_bits(store: re.Match[str]) -> str:
    """Makes a narrow store truncate first, or ptxas would convert a float in the register."""
    instruction, register = store.groups()
    bits = 64 if register.startswith("%rd") else 32
    return f"{{ .reg .b16 low; cvt.u16.u{bits} low, {register}; {instruction}, low; }}"
