"""The register tile of the CPU's microkernel, derived from the vector registers."""

from __future__ import annotations

from lockstep.compiler.ir.sizes import Size, high
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

# Each row needs a general register for its pointer.
_MOST_ROWS = 8
# The vectors in a panel, by the number of registers. Dot products need a spare register.
_VECTORS = {16: (2, 3, 1), 32: (4, 3, 2, 1)}
_VECTORS_FOR = {(16, "dot product"): (2, 1), (32, "matmul"): (3, 4, 2, 1)}
LANE_BYTES = 4
# An AMX register has so many rows, of as many lanes.
AMX_SIDE = 16


def lanes_of(target: CpuTarget, dtype: DType) -> int:
    return target.vector_bytes // max(dtype.itemsize, LANE_BYTES)


def tile_rows(target: CpuTarget, vectors: int, temporaries: int = 0) -> int:
    """The rows whose sums fit beside one row of weights and one broadcast element."""
    return min((target.vector_registers - vectors - 1 - temporaries) // vectors, _MOST_ROWS)


def amx_panel_width(columns: Size) -> int:
    return AMX_SIDE if high(columns) <= AMX_SIDE else 2 * AMX_SIDE


def panel_width(target: CpuTarget, dtype: DType, columns: Size, purpose: str = "matmul") -> int:
    """The columns of a tile: the first choice that wastes the least on padding."""
    lanes, registers = lanes_of(target, dtype), target.vector_registers
    choices = _VECTORS_FOR.get((registers, purpose), _VECTORS[registers])
    if not isinstance(columns, int):
        return 2 * lanes

    def time(vectors: int) -> float:
        rows = tile_rows(target, vectors)
        loads_per_product = (rows + vectors) / (rows * vectors)
        free_loads = 0.5 if registers == 32 else 0.67
        panels = -(-columns // (vectors * lanes))
        return panels * vectors * (1 + max(loads_per_product - free_loads, 0))

    return min(choices, key=time) * lanes
