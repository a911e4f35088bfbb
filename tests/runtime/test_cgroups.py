"""Limits of control groups, read from a made-up /proc and /sys."""

import pytest

from lockstep.runtime import cgroups, processor

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


@pytest.fixture
def system(tmp_path, monkeypatch):
    def make(group, kind, files, root="/"):
        (tmp_path / "cgroup").write_text(f"3:cpuset:/elsewhere\n{group}\n")
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
            f"30 22 0:26 {root} {tmp_path}/fs rw,nosuid shared:4 master:2 - {kind}\n"
        )
        for name, text in files.items():
            (path := tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr("lockstep.system.allowed_cores", lambda: 64)
    return make


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("group", "kind", "files", "root", "threads"),
    [
        ("0::/", V2, {"cpu.max": "250000 100000"}, "/", 3),
        ("0::/", V2, {"cpu.max": "max 100000"}, "/", 64),
        ("0::/a/b", V2, {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, "/", 4),
        ("0::/a/b", V2, {"a/cpu.max": "400000 100000", "a/b/cpu.max": "1000 50000"}, "/", 1),
        ("0::/a", V2, {"other/cpu.max": "100000 100000"}, "/", 64),
        ("4:cpu,cpuacct:/docker/1f", V1, quota(".", 200_000), "/docker/1f", 2),
        ("4:cpu,cpuacct:/pod/1f", V1, quota("pod", 600_000) | quota("pod/1f", -1), "/", 6),
        ("4:cpu,cpuacct:/pod/1f/job", V1, quota(".", -1) | quota("job", 500_000), "/pod/1f", 5),
        ("4:cpu,cpuacct:/", V1, quota(".", -1), "/", 64),
    ],
)
def test_the_tightest_quota_bounds_the_threads(system, group, kind, files, root, threads):
    system(group, kind, files, root)
    assert processor.default_threads() == threads


def test_without_control_groups_every_core_counts(system):
    assert processor.default_threads() == 64


def test_memory_limits_of_outer_groups_count(system):
    system("0::/a/b", V2, {"a/memory.max": 1 << 30, "a/b/memory.max": "max"})
    assert cgroups.memory_limits() == [1 << 30]
