"""How much memory a device has, so that a run which cannot fit is refused before it allocates."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from lockstep import system
from lockstep.errors import OutOfMemory
from lockstep.runtime.cgroups import memory_limits

_ADDRESSABLE = 1 << 47


@dataclass(frozen=True)
class Capacity:
    """A device's memory. `source` completes "... 4 GiB", as in "this machine has"."""

    nbytes: int
    source: str

    def refusal(self, need: str) -> OutOfMemory:
        return OutOfMemory(
            f"{need}, but {self.source} {describe_bytes(self.nbytes)}. Use smaller inputs, check "
            "the values that decide sizes, or allow more memory."
        )


def describe_bytes(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20)):
        if count >> shift:
            return f"{count:,} bytes ({count / (1 << shift):,.1f} {unit})"
    return f"{count:,} bytes"


@functools.cache
def host_capacity() -> Capacity:
    """The memory with its swap space, or the container's share of it."""
    limits = [_ADDRESSABLE]
    # Where swap space grows on demand, a failed allocation is the only sign.
    if (swap := system.swap_bytes()) is not None:
        limits.append(system.memory_bytes() + swap)
        limits += [limit + swap for limit in memory_limits()]
    return Capacity(min(limits), "this machine has")
