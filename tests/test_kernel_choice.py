"""--kernels, its default on each CPU, and libraries that must not be hooked."""

from pathlib import Path

import pytest

from specdec_cli.kernels.instruction_sets import ArmDotprod, Avx2
from specdec_cli.llama import ggml
from specdec_cli.llama.cpu import graph, hook, kernel_choice
from specdec_cli.llama.cpu.kernel_choice import choose_kernels
from specdec_cli.llama.placement.offload import ON_CPU, Offload
from tests.commands import models_fixture, run_fixture  # noqa: F401
from tests.running import answer, generate, settings_for
from tests.tiny_models import DRAFT_NOISE
from tests.tiny_zoo import engine_for, letters, needs_our_kernels

pytestmark = needs_our_kernels


@pytest.fixture
def hooked(monkeypatch):
    """Receives each context whose backends were looked for, which is the first step of any rewrite."""
    contexts, backends = [], hook.backends
    monkeypatch.setattr(hook, "backends", lambda context: contexts.append(context) or backends(context))
    return contexts


@pytest.fixture
def pretend(monkeypatch):
    """Sets what one of ggml's calls returns."""

    def pretend(call, result):
        monkeypatch.setattr(ggml, call, lambda *given: result)
        hook.why_library_is_unknown.cache_clear()

    yield pretend
    hook.why_library_is_unknown.cache_clear()


@pytest.mark.parametrize(
    ("cpu", "asked", "offload", "chosen", "reason"),
    [
        ([Avx2()], None, ON_CPU, "specdec", None),
        ([Avx2()], "llama.cpp", ON_CPU, "llama.cpp", None),
        ([Avx2()], None, Offload((5,)), "llama.cpp", None),
        ([Avx2()], None, Offload((5,), spills=True), "specdec", None),
        ([ArmDotprod()], None, Offload((5,), spills=True), "llama.cpp", None),
        ([Avx2()], "specdec", Offload((5,)), "llama.cpp", "wholly on a GPU"),
        ([ArmDotprod()], None, ON_CPU, "by head", None),
        ([ArmDotprod()], "specdec", ON_CPU, "specdec", None),
        ([ArmDotprod()], "llama.cpp", ON_CPU, "llama.cpp", None),
        ([], None, ON_CPU, "by head", None),
        ([], "specdec", ON_CPU, "by head", "neither AVX2 nor"),
    ],
)
def test_the_choice_on_each_machine(monkeypatch, cpu, asked, offload, chosen, reason):
    monkeypatch.setattr(kernel_choice, "host_instruction_sets", lambda: cpu)
    notices = []
    assert choose_kernels(asked, offload, notices.append) == chosen
    assert [reason in notice for notice in notices] == ([True] if reason else [])


@pytest.mark.parametrize("kernels", ["specdec", "llama.cpp"])
def test_the_setting_reaches_the_target_and_the_draft_and_llama_cpp_touches_no_pass(tiny, hooked, kernels):
    settings = settings_for(
        tiny(), model_draft=tiny(noise=DRAFT_NOISE), strategy="fixed", max_tokens=8, kernels=kernels
    )
    with engine_for(settings) as engine:
        assert answer(engine, settings, "Hello").stats.draft_passes > 0
        models = engine.target.model, engine.drafts_for(settings)[0].loaded.model
        facts = [(model.context.is_covered, model.context.cache_order.is_in_effect) for model in models]
    assert facts == [(kernels == "specdec",) * 2] * 2 and bool(hooked) == (kernels == "specdec")


def test_a_profile_may_set_it_and_the_flag_wins(run, models, hooked):
    Path("theirs.yaml").write_text("kernels: llama.cpp")
    command = ("generate", "--profile", "theirs.yaml", "-m", models.target, "-t", 1, "-n", 3, "Hello")
    assert run(*command).status == 0 and not hooked
    assert run(*command, "--kernels", "specdec").status == 0 and hooked


def test_an_unknown_name_is_refused_with_the_known_ones(run, models):
    outcome = run("generate", *models.pair, "--kernels", "ggml", "Hello")
    assert outcome.status == 2 and all(word in outcome.err for word in ("--kernels", "specdec", "llama.cpp"))


@pytest.mark.parametrize(
    ("call", "result", "reason"),
    [
        ("version", b"1.0.1", "ggml 1.0.1"),
        ("commit", b"0123abc", "0123abc"),
        ("tensor_overhead", ggml.tensor_overhead() + 16, "other sizes"),
        ("graph_overhead", ggml.graph_overhead(0, False) + 16, "other sizes"),
    ],
)
def test_an_unknown_library_is_never_hooked_and_says_so_only_if_asked(tiny, pretend, hooked, call, result, reason):
    values = {"strategy": "plain", "max_tokens": 8}
    expected = generate(tiny(), "Hello", kernels="llama.cpp", **values)
    pretend(call, result)
    unasked, asked = (generate(tiny(), "Hello", kernels=name, **values) for name in (None, "specdec"))
    assert not hooked and unasked.token_ids == asked.token_ids == expected.token_ids
    assert not unasked.stats.notices and [reason in notice for notice in asked.stats.notices] == [True]


@pytest.mark.parametrize("commit", [b"unknown", hook._KNOWN_COMMIT + b"0-dirty"])
def test_the_known_library_may_spell_its_commit_in_other_ways(pretend, commit):
    pretend("commit", commit)
    assert hook.why_library_is_unknown() is None


def test_a_backend_that_is_laid_out_otherwise_is_left_alone(rewritable, monkeypatch):
    monkeypatch.setattr(ggml, "backend_device", lambda backend: 1)
    context = rewritable(kernels="specdec").context
    assert context.rewriter is None and context.leaves_to_ggml(graph.MUL_MAT) and not context.is_covered


def test_a_prompt_cached_on_other_kernels_is_a_miss(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    values = {"raw": True, "cache": True, "strategy": "plain", "max_tokens": 2}
    results = [generate(tiny(), letters(100), kernels=name, **values) for name in ("specdec", "llama.cpp") * 2]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 99, 64]
