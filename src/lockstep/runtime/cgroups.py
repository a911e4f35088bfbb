"""The limits that Linux's control groups put on this process, in version 1 or 2."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def processor_quotas() -> list[float]:
    """The CPU quotas, in cores, of the process's group and each one above it that has one."""
    limits = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return [quota / period for quota, period in limits if quota > 0]


def memory_limits() -> list[int]:
    """The memory limits, in bytes, of the process's group and each one above it that has one."""
    names = ("memory.max", "memory.limit_in_bytes")
    return [nbytes for name in names for (nbytes,) in _limits("memory", name)]


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files of each group. Where there is no limit, they hold `max`."""
    with contextlib.suppress(OSError):
        for folder in _folders(controller):
            with contextlib.suppress(OSError, ValueError):
                yield [int(x) for name in names for x in (folder / name).read_text().split()]


def _folders(controller: str) -> Iterator[Path]:
    """A container's mount shows only a subtree, whose top is the group that `root` names."""
    groups = {}
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines("mountinfo"):
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            group = groups[kind]
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, folder) for folder in (below, *below.parents))


def _lines(name: str) -> list[str]:
    return os.fsdecode((_PROCESS / name).read_bytes()).split("\n")[:-1]
