"""What the compiler knows of each generation of NVIDIA's GPUs."""

from __future__ import annotations

from typing import Literal, NamedTuple

# TMA is the Tensor Memory Accelerator. With programmatic dependent launch, a kernel can start
# before the one before it has ended. "fast tf32" means that TF32 outruns plain float32.
# "mma" is the instruction for tensor cores that the generic kernels use, and "fp64 mma" means
# that it outruns multiply-adds of float64; the "wide" one has twice the rows. "dp4a" is a dot
# product of four bytes. "int8" and "fp8" are operands that the tensor cores take from Triton.
# "wgmma" is Hopper's asynchronous product of a warpgroup, which no later generation has.
Feature = Literal[
    "dp4a",
    "mma",
    "fp64 mma",
    "wide fp64 mma",
    "tensor cores",
    "int8",
    "fp8",
    "fast tf32",
    "tma",
    "clusters",
    "dependent launch",
    "wgmma",
]


class Costs(NamedTuple):
    """The constants of the cost model that picks tiles. `benchmarks.gpu.costs` fits them.

    Times are in microseconds, and rates are for a microsecond. The defaults are an H200's, on which
    the tile with the least estimate is 4 to 8% slower than the best one on average.
    """

    # The rates of one multiprocessor, and those of the cache and the memory that all share.
    loaded_bytes: float = 440e3
    stored_bytes: float = 183e3
    float16_products: float = 4.05e6
    instructions: float = 114e3
    cache_bytes: float = 13.1e6
    memory_bytes: float = 4.63e6
    # How much more a load costs under a window, and if it is split in registers.
    window_surcharge: float = 0.21
    splitting_surcharge: float = 0.28
    tma_speedup: float = 1.43
    slowdown_without_warp_groups: float = 1.45
    # What a block waits for.
    start_wait: float = 0.79
    tma_start_wait: float = 0.62
    step_wait: float = 0.009
    load_wait: float = 0.085
    slice_wait: float = 0.2
    cluster_wait: float = 0.27
    partial_sum_wait: float = 0.3 / 32
    slowdown_of_two_warp_groups: float = 1.6
    # What keeps a multiprocessor busy besides the main loop.
    block_time: float = 0.21
    exchanged_sum_time: float = 0.097e-3
    slowdown_of_a_lone_epilogue: float = 2.3
    # Large clusters leave multiprocessors unused. A last wave that is not full runs a bit faster.
    share_used_by_clusters: float = 0.64
    thin_wave_gain: float = 0.14
    # A multiprocessor's rate of decoding block-quantized weights, and the wait for each term.
    decoded_weights: float = 77.4e3
    decoding_wait: float = 0.359e-3
    # The same for the teams of a warp-specialized kernel. The wait for a residual is per result.
    team_start_wait: float = 0.87
    team_products: float = 3.98e6
    team_stored_bytes: float = 52e3
    team_instructions: float = 49.5e3
    team_residual_wait: float = 0.06e-3
    slowdown_of_a_busy_card: float = 0.24
    slowdown_of_a_lone_warpgroup: float = 1.49


# For int8 and fp8 products, fitted on an H200 to the layers of ResNet-50 and BERT-base.
_BYTE_COSTS = Costs(
    loaded_bytes=395e3,
    stored_bytes=153e3,
    float16_products=2.97e6,
    instructions=177e3,
    cache_bytes=15.9e6,
    memory_bytes=3.93e6,
    window_surcharge=0.227,
    tma_speedup=2.34,
    slowdown_without_warp_groups=1.85,
    start_wait=1.23,
    tma_start_wait=0.537,
    load_wait=0.0321,
    slice_wait=0.256,
    block_time=0.143,
    exchanged_sum_time=0.137e-3,
    slowdown_of_a_lone_epilogue=1.32,
    share_used_by_clusters=0.703,
    team_start_wait=1.04,
    team_stored_bytes=67.4e3,
    team_instructions=73.3e3,
    team_residual_wait=0.0389e-3,
    slowdown_of_a_busy_card=0.199,
    slowdown_of_a_lone_warpgroup=1.7,
)

# For block-quantized weights, fitted on an H200 to the layers of decoders.
_BLOCK_COSTS = Costs(
    loaded_bytes=549e3,
    stored_bytes=167e3,
    float16_products=3.09e6,
    instructions=109e3,
    cache_bytes=20.8e6,
    memory_bytes=3.59e6,
    tma_speedup=3.84,
    slowdown_without_warp_groups=1.08,
    start_wait=1.15,
    tma_start_wait=0.397,
    step_wait=0.0112,
    load_wait=0.0419,
    slice_wait=0.228,
    cluster_wait=0.656,
    block_time=0.332,
    exchanged_sum_time=0.11e-3,
    slowdown_of_a_lone_epilogue=1.46,
    share_used_by_clusters=0.912,
    thin_wave_gain=0.0871,
)


class CardSpec(NamedTuple):
    """A typical card of one compute capability. `shared_memory` is the most bytes for a block.

    `features` are those that lockstep uses there, which may be fewer than the card has.
    `tensor_memory` counts the columns that hold Blackwell's sums. `assembler` is the major version
    of CUDA whose `ptxas` knows the card in every allowed Triton.
    """

    multiprocessors: int
    shared_memory: int
    features: tuple[Feature, ...] = ()
    tensor_memory: int = 0
    assembler: int = 12
    # The older capabilities whose machine code it runs.
    takes_cubins_of: tuple[int, ...] = ()
    shares_a_chip_with_arm: bool = False
    costs: Costs = Costs()
    byte_costs: Costs = _BYTE_COSTS
    block_costs: Costs = _BLOCK_COSTS

    def has(self, feature: Feature) -> bool:
        return feature in self.features


_AMPERE: tuple[Feature, ...] = ("dp4a", "mma", "tensor cores", "int8")
_ADA: tuple[Feature, ...] = (*_AMPERE, "fp8")
_HOPPER: tuple[Feature, ...] = (*_ADA, "tma", "dependent launch", "clusters", "wgmma")
# No clusters: their blocks wait for each other, and a block may have to wait for tensor memory.
_BLACKWELL: tuple[Feature, ...] = (*_ADA, "tma", "dependent launch")
_DATA_CENTRE: tuple[Feature, ...] = ("fast tf32", "fp64 mma")

_B200 = CardSpec(
    multiprocessors=148,
    shared_memory=227 << 10,
    # Triton has no product of unsigned bytes whose sums lie in tensor memory.
    features=(*(x for x in _BLACKWELL if x != "int8"), "fast tf32"),
    tensor_memory=512,
)

# The typical cards of 86, 89 and 120 are GeForces. 87 and 110 are Jetsons, and 121 is the GB10.
CARDS = {
    50: CardSpec(multiprocessors=5, shared_memory=48 << 10),
    52: CardSpec(multiprocessors=16, shared_memory=48 << 10),
    60: CardSpec(multiprocessors=56, shared_memory=48 << 10),
    61: CardSpec(multiprocessors=20, shared_memory=48 << 10, features=("dp4a",)),
    70: CardSpec(multiprocessors=80, shared_memory=96 << 10, features=("dp4a",)),
    75: CardSpec(multiprocessors=40, shared_memory=64 << 10, features=("dp4a", "mma")),
    80: CardSpec(multiprocessors=108, shared_memory=163 << 10, features=(*_AMPERE, *_DATA_CENTRE)),
    86: CardSpec(
        multiprocessors=82, shared_memory=99 << 10, features=_AMPERE, takes_cubins_of=(80,)
    ),
    87: CardSpec(
        multiprocessors=16,
        shared_memory=163 << 10,
        features=(*_AMPERE, "fast tf32"),
        shares_a_chip_with_arm=True,
    ),
    89: CardSpec(
        multiprocessors=128, shared_memory=99 << 10, features=_ADA, takes_cubins_of=(80, 86)
    ),
    90: CardSpec(
        multiprocessors=132,
        shared_memory=227 << 10,
        features=(*_HOPPER, *_DATA_CENTRE, "wide fp64 mma"),
    ),
    100: _B200,
    103: _B200._replace(assembler=13),
    110: _B200._replace(multiprocessors=20, assembler=13, shares_a_chip_with_arm=True),
    120: CardSpec(multiprocessors=170, shared_memory=99 << 10, features=_BLACKWELL),
    121: CardSpec(
        multiprocessors=48,
        shared_memory=99 << 10,
        features=(*_BLACKWELL, "fast tf32"),
        assembler=13,
        shares_a_chip_with_arm=True,
    ),
}


def card_spec(capability: int) -> CardSpec:
    """A capability that is not listed counts as the newest one before it."""
    nearest = CARDS[max((known for known in CARDS if known <= capability), default=min(CARDS))]
    return nearest if capability in CARDS else nearest._replace(assembler=13, takes_cubins_of=())
