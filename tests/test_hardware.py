"""Which layers go to a GPU, with mock devices, and how many threads run."""

import os
import sys

import psutil
import pytest

from specdec_cli.engine import Engine
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import REINSTALL, llama_cpp
from specdec_cli.llama.placement import budget, devices, threads
from specdec_cli.llama.placement.budget import WORKSPACE_BYTES, cache_bytes, plan_offload, state_bytes
from specdec_cli.reporting import Reporter
from tests.running import answer, settings_for
from tests.tiny_zoo import engine_for

F16 = ("f16", "f16")


@pytest.fixture
def gpu(tiny, monkeypatch):
    """Gives the machine a GPU with room for this many tiny models, and plans for a target and a draft."""
    header = Header(tiny())
    size = header.weight_bytes + cache_bytes(header, budget.BUDGETED_CONTEXT, F16)

    def plan(models, asked=(None, None), context=None, types=F16):
        free = int(models * size) + WORKSPACE_BYTES * int(models + 0.6)
        monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("CUDA0", "A mock", free)] if models else [])
        notices = []
        return *plan_offload(header, [header], asked, context, types, notices.append), " ".join(notices)

    return plan


@pytest.mark.parametrize(
    ("asked", "expected"),
    [((None, None), (-1, -1)), ((99, None), (99, 99)), ((0, None), (0, 0)), ((None, 0), (-1, 0)), ((1, 2), (1, 2))],
)
def test_with_room_both_models_go_where_they_are_asked(gpu, asked, expected):
    assert gpu(2.1, asked) == (*expected, "")


def test_the_draft_is_dropped_before_a_target_layer(gpu):
    target, drafts, notice = gpu(1.1)
    assert (target, drafts) == (-1, None) and "-ngld 0" in notice
    assert gpu(1.1, (None, 0)) == (-1, 0, "")


def test_a_target_that_does_not_fit_is_split(gpu):
    target, drafts, notice = gpu(0.7)
    assert (target, drafts) == (1, None) and "Only 1 of the target's layers" in notice
    assert gpu(0.7, (99, 99)) == (99, 99, "")


def test_a_draft_that_is_forced_onto_the_gpu_takes_its_room_from_the_target(gpu):
    target, drafts, notice = gpu(1.7, (None, -1))
    assert (target, drafts) == (1, -1) and "Only 1 of the target's layers" in notice


def test_a_smaller_cache_makes_room(gpu):
    assert gpu(1.5)[:2] == (-1, None)
    assert gpu(1.5, context=512)[:2] == gpu(1.5, types=("q4_0", "q4_0"))[:2] == (-1, -1)


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_the_estimate_covers_what_llama_cpp_stores(tiny, architecture):
    settings = settings_for(tiny(architecture), raw=True, max_tokens=1)
    with engine_for(settings) as engine:
        answer(engine, settings, "x" * 1000)
        header, stored = engine.target.weights.header, engine.target.model.context.state_bytes
    assert 0.8 < (cache_bytes(header, 1000, F16) + state_bytes(header, is_target=False)) / stored < 1.6
    assert state_bytes(header, is_target=True) == 8 * state_bytes(header, is_target=False)


@pytest.mark.parametrize("asked", [(99, None), (None, -1)])
def test_asking_for_a_gpu_that_is_not_there_gives_the_reinstall_command(gpu, asked):
    target, drafts, notice = gpu(0, asked)
    assert (target, drafts) == (0, 0) and REINSTALL in notice and "CMAKE_ARGS" in notice
    assert gpu(0) == gpu(0, (0, 0)) == (0, 0, "")


def test_each_model_names_its_device(tiny, gpu):
    gpu(2.1)
    settings = settings_for(tiny(), model_draft=tiny(seed=1), gpu_layers_draft=1)
    with engine_for(settings) as engine:
        assert engine.target.weights.device == "CUDA0"
        assert engine.drafts_for(settings)[0].weights.device == "CUDA0 (1 of 3 layers) and CPU"


def test_a_run_without_its_dropped_draft(tiny, gpu):
    gpu(1.1)
    values, notices, reporter = {"model_draft": tiny(seed=1), "max_tokens": 8}, [], Reporter()
    reporter.notice = notices.append
    with Engine([settings := settings_for(tiny(), **values)], reporter) as engine:
        stats = answer(engine, settings, "Hello").stats
        assert (stats.target_device, stats.draft_device) == ("CUDA0", None) and "left out" in notices[0]
        with pytest.raises(SpecdecError, match="-ngld 0"):
            answer(engine, settings_for(tiny(), strategy="fixed", **values), "Hello")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A 16-core machine. Takes the CPUs of the affinity mask, and the files of the cgroup tree."""

    def make(allowed, files):
        (tmp_path / "own").write_text("0::/pod/job\n3:cpu,cpuacct:/old\n")
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(threads, "CGROUP_ROOT", tmp_path)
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
