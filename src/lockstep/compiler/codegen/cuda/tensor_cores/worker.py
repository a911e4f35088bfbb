"""Compiles Triton kernels in a child process. It imports nothing of lockstep."""

from __future__ import annotations

import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

# A tensor map is followed by the two extents and the two strides of its matrix.
_AFTER_A_MAP = 4
# The types of an integer `mma` or `wgmma`. Triton lets the former saturate.
_SIGNED_PRODUCT = re.compile(r"(\.satfinite)?\.s32\.s8\.s8\b")
# A `wgmma` whose left operand is in registers, and a wait that leaves some products running.
_PRODUCT_OF_REGISTERS = re.compile(r"wgmma\.mma_async\S+\s+\{[^}]*\},\s*\{")
_PARTIAL_WAIT = re.compile(r"wgmma\.wait_group\S+\s+[1-9]")


def _require_whole_waits(ptx: str) -> None:
    """Before CUDA 13.3, the assembler may reuse such an operand's registers after any wait."""
    if _PRODUCT_OF_REGISTERS.search(ptx) and _PARTIAL_WAIT.search(ptx):
        raise NotImplementedError("it leaves a product running on registers that it may reuse")


def _with_unsigned_left(ptx: str) -> str:
    """Our integer products are of unsigned by signed bytes, which only PTX can say. Sums wrap."""
    ptx, count = _SIGNED_PRODUCT.subn(".s32.u8.s8", ptx)
    if not count or ".s8.s8" in ptx:
        raise NotImplementedError("its product of bytes is not an instruction that lockstep knows")
    return ptx


def _edit_ptx_stage(backend: object = None, stages: Any = None, *_: object) -> tuple[str, str]:
    """Triton's hook for its pipeline. Newer releases also call it bare, for a key and a hash."""
    if stages is not None:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda *arguments: _with_unsigned_left(make_ptx(*arguments))
    return "unsigned", "unsigned"


def _compile(job: dict[str, Any], source: Path) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.runtime import cache

    # Triton would hash all its own files, for the key of a cache that is thrown away.
    cache.triton_key = str
    hook = _edit_ptx_stage if job["multiplies_bytes"] else None
    triton.knobs.runtime.add_stages_inspection_hook = hook
    source.write_text(job["text"])
    spec = importlib.util.spec_from_file_location(job["name"], source)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    hints = {(position,): [["tt.divisibility", 16]] for position in module.ALIGNED}
    # Rounding must be as on the CPU: no products fused on their own, no subnormals flushed.
    options = {"num_warps": job["warps"], "enable_fp_fusion": False, "enable_reflect_ftz": False}
    options["maxnreg"] = job["registers"]
    function = getattr(module, job["name"])
    dialect = GluonASTSource if function.is_gluon() else ASTSource
    for stages in range(job["stages"], 0, -1):
        kernel = triton.compile(
            dialect(function, module.SIGNATURE, {}, hints),
            target=GPUTarget("cuda", job["capability"], 32),
            options=options | {"num_stages": stages},
        )
        if (excess := _excess(kernel.metadata, job)) is None:
            return kernel, len(module.SIGNATURE)
    raise MemoryError(f"it needs {excess}")


def _excess(metadata: Any, job: dict[str, Any]) -> str | None:
    """Triton checks these only as it launches. A lack of tensor memory would show on the card."""
    if metadata.shared > job["shared_memory"]:
        return f"{metadata.shared} bytes of shared memory"
    columns = metadata.tmem_size or 0
    return f"{columns} columns of tensor memory" if columns > job["tensor_memory"] else None


def _assembled(ptx: str, capability: int, folder: Path) -> bytes:
    """An older card's instructions, as machine code for the card that stands in for it."""
    source, cubin = folder / "older.ptx", folder / "newer.cubin"
    source.write_text(ptx)
    assembler = os.environ["TRITON_PTXAS_PATH"]
    command = [assembler, "--fmad=false", f"--gpu-name=sm_{capability}", "-o", str(cubin)]
    subprocess.run([*command, source], check=True, capture_output=True)
    return cubin.read_bytes()


def compile_kernel(report: object, job: dict[str, Any]) -> dict[str, Any]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TRITON_CACHE_DIR"] = folder
            kernel, own_arguments = _compile(job, Path(folder, f"{job['name']}.py"))
            _require_whole_waits(kernel.asm["ptx"])
            image, newer = kernel.asm["cubin"], job["assembled_for"]
            if newer is not None:
                image = _assembled(kernel.asm["ptx"], newer, Path(folder))
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {error} {error.__cause__ or ''}") from None
    # Triton appends arguments for scratch memory, which these kernels do not use.
    maps = kernel.metadata.tensordesc_meta or []
    header = re.split(r"\.entry\b", kernel.asm["ptx"])[1].partition(")")[0]
    return {
        "image": image,
        "threads": 32 * kernel.metadata.num_warps,
        "shared_memory": kernel.metadata.shared,
        "padding": header.count(".param") - own_arguments - _AFTER_A_MAP * len(maps),
        "boxes": [[*x["block_size"], x["elem_size"], x["swizzle"]] for x in maps],
    }
