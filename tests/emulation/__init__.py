"""A Hopper GPU on the CPU, which runs the generated kernels from their sources, one at a time.

It checks indices, masks, alignment and arithmetic. It cannot show what NVIDIA's compilers make of
the sources, or a race between kernels.
"""

import dataclasses
import re

from support import mock_driver

from emulation import tiles
from emulation.driver import ELF, EmulatedDriver
from lockstep.compiler.codegen import cuda, toolchain
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.program.program import Box, GpuFunction
from lockstep.runtime.cuda import driver


def install():
    """For the rest of the process, before anything has asked for a GPU."""
    toolchain.compile_generic, toolchain.compile_cubins = _generic_source, _triton_sources
    driver.ctypes = mock_driver._ctypes_with(EmulatedDriver())


def _generic_source(source, target):
    function = cuda.compile_generic(source, target)
    dynamic = f"internal global [{function.shared_memory} x i8] undef"
    text = re.sub(r"external addrspace\(3\) global \[.*\]", dynamic, source.text)
    return dataclasses.replace(function, image=text.encode())


def _triton_sources(sources, target, advance):
    return [
        GpuFunction(
            source.name,
            ELF + source.text.encode(),
            threads=source.settings.warps * WARP,
            shared_memory=0,
            padding=0,
            cluster=source.settings.cluster,
            boxes=tuple(Box(*box, kind.itemsize, 0) for kind, box in tiles.boxes_in(source.text)),
        )
        for source in sources
    ]
