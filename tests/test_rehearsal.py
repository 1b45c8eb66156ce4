"""A model's first passes run in a child, so that a fault in our kernels costs a notice and nothing else."""

import pytest

from specdec_cli.errors import SpecdecError
from specdec_cli.llama import loaded
from specdec_cli.llama.placement.rehearsal import rehearse
from specdec_cli.llama.weights import Placement
from tests.running import answer, settings_for
from tests.tiny_models import write_model
from tests.tiny_zoo import engine_for, needs_our_kernels

pytestmark = needs_our_kernels

PREAMBLE = "import os; from specdec_cli.kernels import catalogue; from specdec_cli.llama.cpu.lowering import Lowering\n"
FAULTS = {
    "status -11": "Lowering.rewrite = lambda *given: os.kill(os.getpid(), 11)",
    "logits differed": "own = Lowering._product_steps; Lowering._product_steps = lambda *given: own(*given)[:1]",
    "gave a wrong result": "catalogue.read_checked = lambda path: None; "
    "from specdec_cli.kernels.examples import Example; "
    "Example.is_right = False",
}


@pytest.fixture
def rehearsals(monkeypatch):
    """Receives the outcome of each."""
    outcomes = []
    monkeypatch.setattr(loaded, "rehearse", lambda *given: outcomes.append(rehearse(*given)) or outcomes[-1])
    return outcomes


def run(path, kernels="specdec"):
    """Also returns whether any pass could have been rewritten."""
    settings = settings_for(path, strategy="plain", max_tokens=12, kernels=kernels)
    with engine_for(settings) as engine:
        return answer(engine, settings, "Hello"), bool(engine.target.model.context.rewriter)


def test_a_sound_model_is_rehearsed_once(tmp_path, rehearsals):
    path = write_model(tmp_path / "new.gguf", "moe")
    for result, is_hooked in (run(path), run(path)):
        assert is_hooked and not result.stats.notices
    assert rehearsals == [None]


@pytest.mark.parametrize(
    ("mtp", "kernels"), [("built-in", "specdec"), ("head-only", "specdec"), ("built-in", "by head")]
)
def test_a_sound_head_passes(tiny, mtp, kernels):
    assert rehearse(tiny("qwen35", mtp=mtp), Placement(1, kernels=kernels), True) is None


@pytest.mark.parametrize("reason", FAULTS)
def test_a_fault_in_the_child_is_a_fallback_that_is_remembered(tmp_path, monkeypatch, rehearsals, reason):
    path = write_model(tmp_path / "new.gguf")
    (tmp_path / "sitecustomize.py").write_text(PREAMBLE + FAULTS[reason])  # Python runs it as the child starts.
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        runs = [run(path)]
    runs.append(run(path))
    expected, _ = run(path, "llama.cpp")
    assert len(rehearsals) == 1 and not expected.stats.notices
    for result, is_hooked in runs:
        (notice,) = result.stats.notices
        assert "new.gguf runs on llama.cpp's kernels" in notice and reason in notice
        assert not is_hooked and result.token_ids == expected.token_ids


def test_a_child_that_is_killed_is_not_held_against_the_kernels(tmp_path, monkeypatch):
    path = write_model(tmp_path / "new.gguf")
    (tmp_path / "sitecustomize.py").write_text(PREAMBLE + "Lowering.rewrite = lambda *given: os.kill(os.getpid(), 9)")
    with monkeypatch.context() as patch, pytest.raises(SpecdecError, match="was killed"):
        patch.setenv("PYTHONPATH", str(tmp_path))
        run(path)
    assert run(path)[1]
