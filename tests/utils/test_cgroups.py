"""Thread counts and the memory budget, under made-up control groups."""

import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from vggnet.nn.devices import half_of_free
from vggnet.utils import cgroups
from vggnet.utils.threads import thread_count

UNLIMITED = 9223372036854771712


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """Puts the process, on a host with 64 cores and 10,000 free bytes, in groups with the given files."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10_000))
    for name in ("cpu_quota", "free_memory"):
        monkeypatch.setattr(cgroups, name, partial(getattr(cgroups, name), tmp_path))

    def write(memberships, files, root="/"):
        (tmp_path / "cgroup").write_text(memberships)
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw - ext4 /dev/sda rw\n"
            f"21 20 0:1 {root} {tmp_path}/v\\0402 rw shared:1 - cgroup2 cgroup2 rw\n"
            f"22 20 0:2 {root} {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"23 20 0:3 {root} {tmp_path}/memory rw - cgroup cgroup rw,memory\n"
        )
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("memberships", "root", "files", "expected"),
    [
        ("0::/", "/", {"v 2/cpu.max": "max 100000"}, 64),
        ("0::/", "/", {"v 2/cpu.max": "250000 100000"}, 3),
        ("0::/", "/", {"v 2/cpu.max": "10000 100000"}, 1),
        ("0::/", "/", {"v 2/cpu.max": "9000000 100000"}, 64),
        ("0::/a/b", "/", {"v 2/a/b/cpu.max": "800000 100000", "v 2/a/cpu.max": "200000 50000"}, 4),
        ("0::/a", "/", {"v 2/other/cpu.max": "100000 100000"}, 64),
        ("4:cpu,cpuacct:/a/b\n0::/", "/", v1_quota("cpu/a/b", -1) | v1_quota("cpu/a", 500_000), 5),
        ("4:cpu,cpuacct:/docker/1", "/docker/1", v1_quota("cpu", 200_000), 2),
    ],
)
def test_threads_keep_to_the_quota(confine, memberships, root, files, expected):
    confine(memberships, files, root)
    assert (thread_count(None), thread_count(7)) == (expected, 7)


@pytest.mark.parametrize(("setting", "expected"), [("3", 3), (" 4,2", 4), ("", 64), ("0", 64), ("-1", 64), ("x", 64)])
def test_threads_follow_openmp(confine, monkeypatch, setting, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert (thread_count(None), thread_count(7)) == (expected, 7)


@pytest.mark.parametrize(
    ("memberships", "files", "free"),
    [
        ("0::/", {"v 2/memory.max": "max"}, 10_000),
        ("0::/", {"v 2/memory.max": 5000, "v 2/memory.stat": "anon 800\nfile 3000\nshmem 200"}, 4000),
        ("0::/", {"v 2/memory.max": "max", "v 2/memory.high": 600}, 600),
        ("0::/", {"v 2/memory.max": 500, "v 2/memory.stat": "anon 800"}, 0),
        ("0::/a/b", {"v 2/a/b/memory.max": 3000, "v 2/a/memory.max": 5000, "v 2/a/memory.stat": "anon 4000"}, 1000),
        ("5:memory:/a", {"memory/a/memory.limit_in_bytes": UNLIMITED}, 10_000),
        ("5:memory:/a", {"memory/a/memory.limit_in_bytes": 900, "memory/a/memory.stat": "rss 1\ntotal_rss 100"}, 800),
        ("5:memory:/", {"memory/memory.stat": "hierarchical_memory_limit 700\ntotal_rss 100"}, 600),
    ],
)
def test_the_budget_keeps_to_the_tightest_limit(confine, memberships, files, free):
    confine(memberships, files)
    assert half_of_free(torch.device("cpu")) == free // 2
