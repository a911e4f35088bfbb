"""How much memory a device has, so that a run which cannot fit is refused before it allocates."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from lockstep.errors import OutOfMemory
from lockstep.runtime.cgroups import memory_limits

_ADDRESSABLE = 1 << 47


@dataclass(frozen=True)
class Capacity:
    """`source` completes the sentence "... 4 GiB", as in "this machine has"."""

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
    # Elsewhere swap space grows on demand, and a failed allocation is the only sign.
    with contextlib.suppress(OSError, ValueError, KeyError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        swap = 1024 * int(fields["SwapTotal:"])
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + swap)
        limits += [limit + swap for limit in memory_limits()]
    return Capacity(min(limits), "this machine has")
