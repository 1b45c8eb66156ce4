"""How many threads run."""

import os
import sys

import psutil
import pytest

from specdec_cli.llama.library import llama_cpp
from specdec_cli.llama.placement import threads
from tests.running import settings_for
from tests.tiny_zoo import engine_for

# Three performance cores of two threads each, and then efficiency cores.
HYBRID = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}\n" for cpu in range(6)}
HYBRID["cpu_core/cpus"] = "0-3,4,5\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A 16-core machine. Takes the CPUs of the affinity mask, and the files of the cgroup tree."""

    def make(allowed, files):
        (tmp_path / "own").write_text("0::/pod/job\n3:cpu,cpuacct:/old\n")
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(threads, "CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(threads, "DEVICES", tmp_path)
        monkeypatch.setattr(threads, "OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(allowed)))
        monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)

    return make


@pytest.mark.skipif(sys.platform != "linux", reason="affinity masks and cgroups are Linux's")
@pytest.mark.parametrize(
    ("allowed", "files", "asked", "expected"),
    [
        (32, {"cpu.max": "max 100000\n"}, None, 16),
        (2, {}, None, 2),
        (32, HYBRID, None, 3),
        (4, HYBRID, None, 2),
        (32, HYBRID, 8, 8),
        (32, {"cpu.max": "200000 100000\n"}, None, 2),
        (32, {"pod/cpu.max": "350000 100000\n", "pod/job/cpu.max": "max 100000\n"}, None, 3),
        (32, {"pod/job/cpu.max": "50000 100000\n"}, None, 1),
        (32, {"cpu/old/cpu.cfs_quota_us": "400000\n", "cpu/old/cpu.cfs_period_us": "100000\n"}, None, 4),
        (32, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 24, 24),
        (32, {"cpu.max": "200000 100000\n"}, 8, 2),
    ],
)
def test_both_thread_counts_of_both_models_keep_within_the_limits(tiny, host, allowed, files, asked, expected):
    host(allowed, files)
    settings = settings_for(tiny(), model_draft=tiny(seed=1), threads=asked)
    with engine_for(settings) as engine:  # No pass runs, so no thread starts.
        for loaded in (engine.target, engine.drafts_for(settings)[0].loaded):
            handle = loaded.model.context.handle
            assert llama_cpp.llama_n_threads(handle) == llama_cpp.llama_n_threads_batch(handle) == expected
