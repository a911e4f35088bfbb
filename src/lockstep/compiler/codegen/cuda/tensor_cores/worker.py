"""Compiles Triton kernels in a process of its own, where a crash harms no one.

It runs as a script, and imports nothing of lockstep. Each line of its input names a job file, and
is answered with a line once the results lie beside that file.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

# A tensor map is followed by the two extents and the two strides of its matrix.
_AFTER_A_MAP = 4


def _compile(job: dict[str, Any], source: Path) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    spec = importlib.util.spec_from_file_location(job["name"], source)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    hints = {(position,): [["tt.divisibility", 16]] for position in module.ALIGNED}
    # Rounding must be as on the CPU: no products fused on their own, no subnormals flushed.
    options = {"num_warps": job["warps"], "enable_fp_fusion": False, "enable_reflect_ftz": False}
    options["maxnreg"] = job["registers"]
    for stages in range(job["stages"], 0, -1):
        kernel = triton.compile(
            ASTSource(getattr(module, job["name"]), module.SIGNATURE, {}, hints),
            target=GPUTarget("cuda", job["capability"], 32),
            options=options | {"num_stages": stages},
        )
        if kernel.metadata.shared <= job["shared_memory"]:
            return kernel, len(module.SIGNATURE)
    raise MemoryError(f"it needs {kernel.metadata.shared} bytes of shared memory")


def _run(path: Path) -> dict[str, Any]:
    try:
        kernel, own_arguments = _compile(json.loads(path.read_text()), path.with_suffix(".py"))
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error} {error.__cause__ or ''}"}
    path.with_suffix(".cubin").write_bytes(kernel.asm["cubin"])
    # Triton appends arguments for scratch memory, which these kernels do not use.
    maps = kernel.metadata.tensordesc_meta or []
    header = re.split(r"\.entry\b", kernel.asm["ptx"])[1].partition(")")[0]
    return {
        "threads": 32 * kernel.metadata.num_warps,
        "shared_memory": kernel.metadata.shared,
        "padding": header.count(".param") - own_arguments - _AFTER_A_MAP * len(maps),
        "boxes": [[*x["block_size"], x["elem_size"], x["swizzle"]] for x in maps],
    }


def main() -> None:
    from triton.runtime import cache

    # Triton would hash all its own files, for the key of a cache that is thrown away.
    cache.triton_key = str
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the compiler prints must not mix with the answers.
    for line in sys.stdin:
        print(json.dumps(_run(Path(json.loads(line)))), file=answers)


if __name__ == "__main__":
    main()
