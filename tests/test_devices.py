"""Models on a back end that is not the CPU's. tools/gpu.py runs these on a real GPU."""

import json
import socket
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from specdec_cli.decoding.model import COMMITTED
from specdec_cli.engine import Engine
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama import ggml, library
from specdec_cli.llama.cpu import graph
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import REINSTALL, llama_cpp
from specdec_cli.llama.model import LlamaModel, RunPlan
from specdec_cli.llama.placement import budget, devices, dry_run, rpc
from specdec_cli.llama.placement.offload import CPU, Offload
from specdec_cli.llama.placement.probe import WIDTHS, agree_up_to_rounding
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.measure.check import check_rollback
from specdec_cli.reporting import Reporter
from tests.commands import ENDLESS, child, run_fixture  # noqa: F401
from tests.gpus import LOCAL_GPUS, free_address, gpu_fixture, peers_fixture, running_peer  # noqa: F401
from tests.running import answer, settings_for, specdec
from tests.tiny_models import ARCHITECTURES, DRAFT_NOISE, write_model
from tests.tiny_zoo import engine_for, letters, logits_in_passes, needs_our_kernels, record_logits

TEXT = list(letters(300).encode())


@pytest.fixture(autouse=True)
def no_rehearsal(monkeypatch):
    monkeypatch.setattr(dry_run, "rehearse", lambda *arguments: None)


def logits_of(settings, widths=(60, 1, 4, 1, 32, 2)):
    with engine_for(settings) as engine:
        engine.get_ready()
        return logits_in_passes(engine.target.model, TEXT, widths), engine.target.weights.device


@pytest.mark.parametrize("layers", [None, 2])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_cache_kind_rolls_back_and_agrees_with_the_cpu(tiny, gpu, architecture, layers):
    settings = settings_for(tiny(architecture), gpu_layers=layers)
    with engine_for(settings) as engine:
        finding, calibration = check_rollback(engine, settings), engine.calibration(settings)
        assert finding.passed, finding.detail
        assert not calibration.bit_exact
        assert calibration.costs.widths == tuple(width for width in WIDTHS if width <= engine.target.model.max_width)
    logits, device = logits_of(settings)
    assert device == gpu.name if layers is None else device.startswith(f"{gpu.name} (2 of ")
    assert agree_up_to_rounding(logits, logits_of(replace(settings, gpu_layers=0))[0])


@pytest.mark.parametrize("strategy", ["fixed", "tree", "staged", "mtp"])
def test_drafts_on_the_gpu_are_accepted_and_rejected(tiny, gpu, monkeypatch, strategy):
    models = {"model": tiny(), "model_draft": tiny(noise=DRAFT_NOISE)}
    if strategy == "mtp":
        models = {"model": tiny("qwen35", mtp="built-in"), "rpc": () if LOCAL_GPUS else (gpu.description,)}
    elif not LOCAL_GPUS:  # Only here does a draft model share a peer with the target.
        monkeypatch.setenv("LLAMA_GRAPH_REUSE_DISABLE", "1")
    settings = settings_for(**models, strategy=strategy, max_tokens=100)
    with engine_for(settings) as engine:
        result = answer(engine, settings, letters(40))
        assert 0 < result.stats.accepted < result.stats.drafted
        assert result.stats.target_device == result.stats.draft_device == gpu.name
        # Rounding may tip a near tie, so each token is checked against a plain pass, and not against another run.
        model = engine.target.model
        text = model.text
        prompt_length = result.stats.prompt_tokens
        logits = logits_in_passes(model, text, [1] * (len(text) - 1))[prompt_length - 1 :]
        shortfall = logits.max(axis=1) - logits[np.arange(len(logits)), text[prompt_length:]]
        assert len(logits) > 90 and shortfall.max() < 0.1 * logits[:, 32:127].std()


def test_a_draft_that_is_padded_forecasts_as_one_that_is_not(tiny, gpu):
    with closing(Weights(Header(tiny()), Placement(1, Offload((3,))))) as weights:
        rows = {}
        for width in (1, 2):
            with closing(LlamaModel(weights, 512, is_target=False)) as model:
                model.prefill(TEXT[:20], lambda amount: None)
                steps = zip(TEXT[20:], [COMMITTED, 0, 1, 0, 3], strict=False)
                rows[width] = [model.extend([token], [parent], width, 1).copy() for token, parent in steps]
                model.commit([0, 3])
                rows[width].append(model.extend([65], [COMMITTED], width, 1).copy())
    assert all(agree_up_to_rounding(*pair) for pair in zip(rows[1], rows[2], strict=True))


def test_trees_of_one_width_share_a_graph(tiny, gpu):
    with engine_for(settings_for(tiny())) as engine:
        model = engine.target.model
        model.prefill(TEXT[:20], lambda amount: None)
        for parents in ([COMMITTED, 0, 0, 0], [COMMITTED, 0, 1, 2], [COMMITTED, 0, 0, 1], [COMMITTED]):
            model.extend(TEXT[: len(parents)], parents, 4, len(parents))
            model.commit([0])
        assert llama_cpp.llama_perf_context(model.context.handle).n_reused == 3


@needs_our_kernels
@pytest.mark.parametrize(
    "values", [{"cpu_moe": True}, {"n_cpu_moe": 1}, {"override_tensor": ((r"blk\.1\.ffn_up", "cpu"),)}]
)
def test_spilled_experts_run_on_our_kernels(tiny, gpu, values):
    settings = settings_for(tiny("moe"), **values)
    with engine_for(settings) as engine:
        assert check_rollback(engine, settings).passed
        lowering = engine.target.model.context.lowering
        assert any(len(plan.products) for plan in lowering._plans.values())
        assert graph.MUL_MAT_ID not in lowering.left_to_ggml
    logits, device = logits_of(settings)
    assert device == f"{gpu.name} and CPU"
    assert agree_up_to_rounding(logits, logits_of(replace(settings, gpu_layers=0))[0])


@needs_our_kernels
@pytest.mark.parametrize("pattern", ["ffn_up", "attn_v"])
def test_a_cache_by_head_survives_a_graph_that_another_back_end_splits(tiny, peers, monkeypatch, pattern):
    """As BLAS does on macOS, by taking some of the products."""
    offload = Offload((1, *[0] * len(LOCAL_GPUS)), ((pattern, 0), ("output", CPU)), peers[:1], spills=True)
    with closing(Weights(Header(tiny()), Placement(1, offload, kernels="specdec"))) as weights:
        found = []
        for by_head in (False, True):
            with closing(LlamaModel(weights, 512, is_target=True)) as model:
                model.start(RunPlan(by_head=by_head))
                found.append(logits_in_passes(model, TEXT, (60, 1, 1, 1, 4, 4, 1)))
                assert model.context.cache_order.is_in_effect == by_head
    assert np.array_equal(*found)


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_stored_prompts_serve_a_gpu(tiny, gpu, architecture):
    settings, found = settings_for(tiny(architecture), cache=True, max_tokens=2), []
    for _ in range(2):
        with engine_for(settings) as engine:
            logits = record_logits(engine)
            found.append((answer(engine, settings, letters(700)).stats.cached_tokens, logits[-1]))
    assert [cached for cached, _ in found] == [0, 512] and agree_up_to_rounding(found[0][1], found[1][1])


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_a_cache_that_outgrows_the_gpu_moves_to_main_memory_and_back(tiny, gpu, architecture):
    settings = settings_for(tiny(architecture), max_tokens=700, strategy="lookup")
    with engine_for(settings) as engine:
        model = engine.target.model
        model.weights.gpu_tokens = 640
        result = answer(engine, settings, letters(200))
        assert len(result.token_ids) == 700 and "outgrew the GPU" in result.stats.notices[-1]
        text = list(model.text)
        moved = model.extend([65], [COMMITTED], 1, 1).copy()
        assert not answer(engine, replace(settings, max_tokens=4), "Hi").stats.notices
        assert agree_up_to_rounding(moved, model.prefill([*text, 65], lambda amount: None)[None])


def test_a_cache_that_cannot_be_allocated_goes_to_main_memory(tiny, gpu, monkeypatch):
    make = llama_cpp.llama_init_from_model

    def full(model, params):
        if params.offload_kqv and params.n_ctx > 1024:
            return library._record(4, b"alloc_tensor_range: failed to allocate a buffer", None)
        return make(model, params)

    settings = settings_for(tiny(), max_tokens=4)
    with engine_for(settings) as engine:
        monkeypatch.setattr(llama_cpp, "llama_init_from_model", full)
        assert "main memory" in answer(engine, settings, letters(1000)).stats.notices[-1]


# Fitting


@pytest.fixture
def plan(tiny, gpu, monkeypatch):
    """Plans for a GPU that has `room` times what the target needs."""
    monkeypatch.setattr(budget, "MARGIN_BYTES", 0)

    def plan(room, architecture="llama", **wishes):
        header, notices = Header(tiny(architecture)), []
        whole = Offload((header.layers,))
        needs = budget._Model(header, dry_run.footprint_of(header, Placement(1, whole), True, False))
        monkeypatch.setattr(
            devices.Gpu, "free_bytes", int(room(needs) if callable(room) else room * needs.load(whole, 1, 4096)[0])
        )
        return budget.plan_offload(header, False, [header], budget.Wishes(**wishes), notices.append), " ".join(notices)

    return plan


@pytest.mark.parametrize(
    ("target", "draft", "expected"),
    [(None, None, (3, 3)), (99, None, (3, 3)), (0, None, (0, 0)), (None, 0, (3, 0)), (1, 2, (1, 2)), (0, -1, (0, 3))],
)
def test_with_room_both_models_go_where_they_are_asked(plan, target, draft, expected):
    found, notice = plan(2.1, target_layers=target, draft_layers=draft)
    assert (sum(found.target.layers), sum(found.drafts[0].layers)) == expected and not notice


def test_the_draft_leaves_before_a_layer_of_the_target_unless_it_is_forced(plan):
    found, notice = plan(1.1)
    assert (found.target.layers, found.drafts[0].uses_gpu) == ((3,), False) and "runs on the CPU" in notice
    found, notice = plan(1.99, draft_layers=-1)
    assert sum(found.target.layers) < 3 and found.drafts[0].layers == (3,) and "target's layers" in notice
    found, notice = plan(0.01, target_layers=99, draft_layers=99)
    assert found.target.layers == found.drafts[0].layers == (3,) and not notice


def test_several_gpus_share_the_target_by_their_room_and_leave_the_draft_its_own(tiny, gpu, monkeypatch):
    header = Header(tiny())
    model = budget._Model(header, dry_run.Footprint([1e9, 1e9, 1e9, 0], [1e9, 1e9, 1e9, 0]))
    for room in ([2.1e9, 1.1e9], [1.5e9, 0.75e9]):  # In the second, it does not fit.
        assert model.force(Offload(), 3, np.array(room), 1).layers == (2, 1)

    def footprint_of(header, placement, is_target, with_head):
        sizes = [1e9, 1e9, 1e9, 0] if is_target else [3e8, 3e8, 3e8, 0]
        return dry_run.Footprint(sizes, sizes)

    monkeypatch.setattr(budget, "footprint_of", footprint_of)
    monkeypatch.setattr(devices, "gpus", lambda peers=(): [gpu, gpu])
    monkeypatch.setattr(devices.Gpu, "free_bytes", 2.05e9 + budget.MARGIN_BYTES)
    found = budget.plan_offload(header, False, [header], budget.Wishes(), pytest.fail)
    assert (found.target.layers, found.drafts[0].layers) == ((1, 2), (3, 0))


def test_experts_leave_before_whole_layers(plan):
    def room_for(spilled):
        offload = Offload((3,), budget.experts_on_cpu(range(spilled)))
        return lambda needs: needs.load(offload, 1, 4096)[0] + 1

    found, notice = plan(room_for(2), "moe")
    assert found.target.layers == (3,) and found.target.spills and "experts of 2" in notice
    fewer, _ = plan(lambda needs: room_for(2)(needs) - 2, "moe")
    assert fewer.target.layers == (2,) and fewer.target.overrides == found.target.overrides
    assert fewer.target.lasting_part == found.target.lasting_part  # So costs and --cache files serve both.


def test_a_smaller_cache_makes_room_and_spare_room_allows_a_longer_text(plan):
    assert plan(0.99)[0].target.spills and not plan(0.99, context=512)[0].target.spills
    assert 4096 <= plan(1.001, draft_layers=0)[0].gpu_tokens < 4200 < plan(2, draft_layers=0)[0].gpu_tokens


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "qwen35"])
def test_the_dry_run_finds_what_llama_cpp_stores_in_each_layer(tiny, gpu, architecture):
    """Of these, lfm2 lists its cached heads layer by layer."""
    settings = settings_for(tiny(architecture), raw=True, max_tokens=1)
    with engine_for(settings) as engine:
        answer(engine, settings, "x" * 4000)
        header, stored = engine.target.weights.header, engine.target.model.context.state_bytes
    footprint = dry_run.footprint_of(header, Placement(1, Offload((header.layers,))), False, False)
    caches, workspace = footprint.at(4000)
    assert 1 <= caches.sum() / stored < 1.2 and workspace > 0
    assert (caches[0] < caches[1] / 10) == (architecture in ("lfm2", "qwen35"))


def test_a_device_that_is_not_there(tiny, monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda peers=(): [])
    reporter, notices = Reporter(), []
    reporter.notice = notices.append
    with Engine([settings_for(tiny(), gpu_layers=99, cpu_moe=True)], reporter) as engine:
        assert engine.target.weights.device == "CPU" and REINSTALL in notices[0] and "CMAKE_ARGS" in notices[0]
    with pytest.raises(UsageError, match=r"CUDA0\. Use one of those here: CPU"):
        engine_for(settings_for(tiny(), override_tensor=(("exps", "CUDA0"),)))


# Several machines

NO_LOCAL_GPU = {"CUDA_VISIBLE_DEVICES": "", "GGML_VK_VISIBLE_DEVICES": ""}


def test_the_target_is_spread_over_the_peers_and_the_draft_stays_here(tiny, peers):
    flags = ("-m", tiny(), "-md", tiny(noise=DRAFT_NOISE), "-t", 1, "-n", 40, "--json", "--strategy", "tree", "Hello")
    remote, local = (
        json.loads(specdec("generate", *flags, *more, env=NO_LOCAL_GPU).stdout)
        for more in (("--rpc", ",".join(peers)), ("--kernels", "llama.cpp"))
    )
    assert (remote["stats"]["target_device"], remote["stats"]["draft_device"]) == ("RPC0+RPC1", "CPU")
    assert remote["stats"]["accepted"] and remote["text"][:10] == local["text"][:10]


def test_a_peer_that_is_down_or_silent_and_a_build_without_rpc(run, tiny, peers, monkeypatch):
    def error(address):
        outcome = run("generate", "-m", tiny(), "--rpc", address, "Hello")
        assert outcome.status == 1 and not outcome.out
        return outcome.err

    assert f"Cannot use the peer {(address := free_address())}" in error(address)
    monkeypatch.setattr(rpc, "PATIENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "one client at a time" in error(f"127.0.0.1:{silent.getsockname()[1]}")
    monkeypatch.setattr(ggml, "backend_by_name", lambda name: None)
    assert "-DGGML_RPC=on" in error(peers[0])


def test_a_peer_that_has_gone_since_it_was_last_used_is_not_taken_for_a_full_one(tiny):
    with running_peer() as peer:
        settings = settings_for(tiny(), rpc=(peer.address,))
        engine_for(settings).close()
    with pytest.raises(SpecdecError, match="Cannot use the peer"):
        engine_for(settings)


def test_one_peer_under_two_names_and_a_pattern_that_only_python_reads(run, tiny, peers):
    twice = f"{peers[0]},{peers[0].replace('127.0.0.1', 'localhost')}"
    assert "one peer twice" in run("generate", "-m", tiny(), "--rpc", twice, "Hello").err
    outcome = run("generate", "-m", tiny(), "--rpc", peers[0], "-ot", "(?i)FFN=CPU", "Hello")
    assert outcome.status == 2 and "pattern of -ot" in outcome.err


def test_a_peer_that_dies_in_mid_answer(tiny):
    with (
        running_peer() as peer,
        child("generate", "-m", tiny(), "--rpc", peer.address, "-t", 1, *ENDLESS, "Hi", env=NO_LOCAL_GPU) as process,
    ):
        process.stdin.close()
        assert len(process.stdout.read(50)) == 50
        peer.process.kill()
        process.stdout.read()
        error = process.stderr.read().decode()
        assert process.wait() == 1 and f"Lost the peer {peer.address}" in error and "Traceback" not in error


@pytest.mark.parametrize("flags", ["--rpc host", "--rpc a:1,a:1", "--rpc a:70000", "-ot exps", "-ot (=CPU"])
def test_a_bad_address_or_override_is_a_usage_error(run, tiny, flags):
    outcome = run("generate", "-m", tiny(), *flags.split(), "Hello")
    assert outcome.status == 2 and "must be" in outcome.err


def test_verbose_shows_llama_cpps_log_as_plain_text(tmp_path):
    model = write_model(tmp_path / "model.gguf", metadata={"general.name": "\x1b[2J"})
    run = specdec("generate", "-m", model, "-n", 2, "--verbose", "Hello")
    assert run.returncode == 0 and b"llama_model_loader" in run.stderr and b"\x1b" not in run.stderr
