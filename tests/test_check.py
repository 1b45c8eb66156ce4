"""`specdec check` passes on every kind of cache, and fails when rollback is broken."""

import json

import pytest
from typer.testing import CliRunner

from specdec_cli.cli.app import app
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.context import Context
from specdec_cli.llama.library import llama_cpp
from specdec_cli.measure.check import check_rollback
from tests.running import settings_for, specdec
from tests.tiny_models import ARCHITECTURES, DRAFT_NOISE
from tests.tiny_zoo import engine_for, needs_our_kernels


def check(*arguments):
    result = CliRunner().invoke(app, ["check", "-t", "1", "--json", "-q", *map(str, arguments)])
    assert result.stdout, result.exception
    return result, {finding["check"]: finding for finding in json.loads(result.stdout)["checks"]}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kind_passes(tiny, architecture):
    result, findings = check("-m", tiny(architecture), "-md", tiny(architecture, noise=DRAFT_NOISE))
    assert result.exit_code == 0 and "bit for bit" in findings["rollback"]["detail"]
    assert "tree equal plain" in findings["same text, sampled"]["detail"]


def test_a_built_in_head_is_made_to_draft(tiny):
    result, findings = check("-m", tiny("qwen35", mtp="built-in"))
    assert result.exit_code == 0 and "mtp equal plain" in findings["same text, greedy"]["detail"]


@needs_our_kernels
def test_the_report_for_a_person(tiny):
    run = specdec("check", "-m", tiny(), "-t", 1, "-c", 200)
    assert run.returncode == 0 and b"(llama) on CPU, bit-exact" in run.stdout and run.stdout.count(b"\nok ") == 4


@needs_our_kernels
def test_both_sets_of_kernels_are_compared_and_timed(tiny):
    result, findings = check("-m", tiny())
    assert result.exit_code == 0 and findings["kernels"]["passed"]
    assert set(json.loads(result.stdout)["kernel_timings"]) == {"specdec", "llama.cpp"}


def test_kernels_that_were_turned_off_are_not_run_for_a_comparison(tiny):
    result, findings = check("-m", tiny(), "--kernels", "llama.cpp")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["kernels"], report["kernel_timings"]) == (0, "llama.cpp", {})
    assert "kernels" not in findings


@needs_our_kernels
def test_it_fails_when_our_kernels_agree_only_with_themselves(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    decode = Context.decode
    monkeypatch.setattr(Context, "decode", lambda own, *given: decode(own, *given) * (-1 if own.lowering else 1))
    result, findings = check("-m", tiny(), "--kernels", "specdec")
    assert [name for name, finding in findings.items() if not finding["passed"]] == ["kernels"]
    assert isinstance(result.exception, SpecdecError) and "--kernels llama.cpp" in str(result.exception)


def keep_rejected_rows(monkeypatch):
    cut = Context.cut

    def move_back_instead(context, sequence, start):
        """Nothing reports an error, since the positions come out right."""
        memory = llama_cpp.llama_get_memory(context.handle)
        last = llama_cpp.llama_memory_seq_pos_max(memory, sequence)
        if sequence or last < start:
            cut(context, sequence, start)
        else:
            llama_cpp.llama_memory_seq_add(memory, sequence, start, -1, start - 1 - last)

    monkeypatch.setattr(Context, "cut", move_back_instead)
    monkeypatch.setattr(Context, "restore", lambda *arguments, **flags: None)


@pytest.mark.parametrize("architecture", ["llama", "moe", "gemma3", "mamba", "lfm2"])
def test_it_fails_when_rejected_rows_stay_in_the_cache(tiny, monkeypatch, architecture):
    keep_rejected_rows(monkeypatch)
    result, findings = check("-m", tiny(architecture))
    assert not findings["rollback"]["passed"]
    assert isinstance(result.exception, SpecdecError) and "--strategy plain" in str(result.exception)


@pytest.mark.parametrize(("architecture", "weights"), [("llama", "F16"), ("llama", "Q4_K_M"), ("mamba", "F16")])
def test_without_bit_exactness_it_tells_rounding_from_a_broken_rollback(tiny, monkeypatch, architecture, weights):
    settings = settings_for(tiny(architecture, weights=weights), fast_math=True, kernels="llama.cpp")
    with engine_for(settings) as engine:
        assert check_rollback(engine, settings).passed
        keep_rejected_rows(monkeypatch)
        assert not check_rollback(engine, settings).passed
