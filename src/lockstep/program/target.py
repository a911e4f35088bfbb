"""What a Program is compiled for, and how."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from lockstep.program.cards import CardSpec, card_spec

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
CPU_PRECISIONS = ("fp32", "bf16")

# Told how many of how many functions are compiled.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class CpuTarget:
    """A processor to compile for.

    `features` is LLVM's list, such as `+avx2,+fma`. Tiles derive from the vector registers.
    """

    name: str
    triple: str
    model: str
    features: str
    vector_bytes: int
    vector_registers: int
    has_mask_registers: bool
    device: ClassVar[str] = "cpu"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_amx(self) -> bool:
        """Intel's matrix unit, for bfloat16 and 8-bit integers."""
        return self.has("amx-tile")


@dataclass(frozen=True)
class CudaTarget:
    """An NVIDIA GPU to compile for.

    `capability` is 90 for sm_90. `triton` is the version for tensor-core kernels, if any. Weights
    may take up to `spare_memory` bytes more than they need, if that makes them faster. A card that
    `is_professional`, such as an L4, has twice the TF32 rate of its GeForce siblings. Cubins are
    `assembled_for` a newer card where that stands in for this one.
    """

    capability: int
    multiprocessors: int
    shared_memory: int
    triton: str | None
    host: CpuTarget
    spare_memory: int = 512 << 20
    is_professional: bool = False
    assembled_for: int | None = None
    allows_tensor_cores: bool = True
    device: ClassVar[str] = "cuda"

    @property
    def name(self) -> str:
        return gpu_name(self.capability, self.host)

    @property
    def spec(self) -> CardSpec:
        return card_spec(self.capability)

    def has(self, feature: str) -> bool:
        """Whether kernels may use a feature. Tensor cores need Triton, except by "mma"."""
        if feature in ("mma", "fp64 mma", "wide fp64 mma"):
            return self.allows_tensor_cores and feature in self.spec.features
        if feature == "fast tf32":
            return self.has("tensor cores") and (self.is_professional or self.spec.has("fast tf32"))
        needs_triton = feature in ("tensor cores", "int8", "fp8")
        return feature in self.spec.features and (bool(self.triton) or not needs_triton)

    @property
    def overlaps_kernels(self) -> bool:
        """Whether a kernel can start before the one before it has ended."""
        return self.spec.has("dependent launch")


Target = CpuTarget | CudaTarget


def gpu_name(capability: int, host: CpuTarget) -> str:
    """A GPU target's name: sm_90, or sm_90+neon where the host is AArch64 and need not be."""
    is_implied = not host.is_arm or card_spec(capability).shares_a_chip_with_arm
    return f"sm_{capability}" + ("" if is_implied else "+neon")


_AVX2 = CpuTarget(
    name="avx2",
    triple="x86_64-unknown-linux-gnu",
    model="x86-64-v3",
    features="+avx,+avx2,+bmi,+bmi2,+f16c,+fma",
    vector_bytes=32,
    vector_registers=16,
    has_mask_registers=False,
)
_AVX512 = CpuTarget(
    name="avx512",
    triple=_AVX2.triple,
    model="x86-64-v4",
    features=f"{_AVX2.features},+avx512f,+avx512vl,+avx512bw,+avx512dq",
    vector_bytes=64,
    vector_registers=32,
    has_mask_registers=True,
)
_NEON = CpuTarget(
    name="neon",
    triple="aarch64-unknown-linux-gnu",
    model="generic",
    features="+neon",
    vector_bytes=16,
    vector_registers=32,
    has_mask_registers=False,
)

# The best comes first. Those with a suffix add dot products of 8-bit integers, or of bfloat16 too.
CPU_TARGETS = {
    name: replace(base, name=name, features=base.features + more_features)
    for name, base, more_features in (
        ("amx", _AVX512, ",+avx512vnni,+avx512bf16,+amx-tile,+amx-bf16,+amx-int8"),
        ("avx512-bf16", _AVX512, ",+avx512vnni,+avx512bf16"),
        ("avx512-vnni", _AVX512, ",+avx512vnni"),
        ("avx512", _AVX512, ""),
        ("avx2-vnni", _AVX2, ",+avxvnni"),
        ("avx2", _AVX2, ""),
        ("neon-bf16", _NEON, ",+dotprod,+i8mm,+bf16"),
        ("neon-dot", _NEON, ",+dotprod"),
        ("neon", _NEON, ""),
    )
}


@dataclass(frozen=True)
class Options:
    """The settings that decide what a model is compiled to.

    `disabled` names rewrites and fusions to leave out. After `limit` of them, all are. The `sizes`
    fix free dimensions of the inputs. A denotation is in lower case. `fixed_extents` do so too, by
    an input's position and axis, but other sizes only fail a guard. `wide_nodes` are the labels of
    nodes that stay float32 in `fp16`. `generic_kernels` name the tensor-core functions that generic
    ones replace. With fixed sizes, `tile_ranks` tell which tile each kernel takes, where 0 is the
    one that is estimated to be fastest.
    """

    precision: str = "fp32"
    optimize: bool = True
    disabled: tuple[str, ...] = ()
    limit: int | None = None
    sizes_by_name: tuple[tuple[str, int], ...] = ()
    sizes_by_denotation: tuple[tuple[str, int], ...] = ()
    fixed_extents: tuple[tuple[int, int, int], ...] = ()
    wide_nodes: tuple[str, ...] = ()
    generic_kernels: tuple[str, ...] = ()
    tile_ranks: tuple[int, ...] = ()
