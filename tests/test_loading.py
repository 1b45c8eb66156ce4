"""Files that must load, files that must be refused, and the memory that a run takes."""

from dataclasses import replace

import pytest

from specdec_cli.engine import loader as lineup
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.library import llama_cpp
from tests.running import answer, generate, settings_for, specdec
from tests.tiny_models import write_model
from tests.tiny_zoo import engine_for


def test_a_model_trained_for_128k_starts_small(tiny):
    model = tiny(context_length=131072)
    settings = settings_for(model, model_draft=model, strategy="fixed", max_tokens=8)
    for variant in (settings, replace(settings, ctx_size=131072)):
        with engine_for(variant) as engine:
            answer(engine, variant, "Hello")
            models = engine.target.model, engine.drafts_for(variant)[0].loaded.model
            assert engine.context_limit == 131072 and all(model.context.cells <= 1024 for model in models)


@pytest.mark.parametrize("failing", [1, 2])
def test_a_cache_that_cannot_be_made_names_the_model_and_the_flags(tiny, monkeypatch, failing):
    files, create = (tiny(), tiny(seed=1)), llama_cpp.llama_init_from_model
    settings = settings_for(files[0], model_draft=files[1], strategy="fixed", max_tokens=8)
    with engine_for(settings) as engine:
        doomed = (engine.target, engine.drafts_for(settings)[0])[failing - 1].weights.handle
        monkeypatch.setattr(
            llama_cpp, "llama_init_from_model", lambda model, params: None if model == doomed else create(model, params)
        )
        with pytest.raises(SpecdecError, match=f"{files[failing - 1].name}.*Lower -c.*-ngld"):
            answer(engine, settings, "Hello")


def test_an_unfit_draft_is_refused_before_any_weights_load(tiny, monkeypatch):
    monkeypatch.setattr(lineup, "load_weights", lambda *arguments: pytest.fail("weights were loaded"))
    with pytest.raises(SpecdecError, match=r"cannot draft .* the MTP head of another model"):
        generate(tiny(), "Hello", model_draft=tiny("qwen35", mtp="head-only"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"metadata": {"general.architecture": "llama9"}}, "unknown model architecture"),
        ({"extra_tensor": "v.blk.0.weight"}, "wrong number of tensors"),
        ({"metadata": {"llama.block_count": 0}}, "makes llama.cpp crash"),
    ],
)
def test_a_file_that_llama_cpp_rejects_gives_its_reason(tmp_path, options, reason):
    run = specdec("generate", "-m", write_model(tmp_path / "odd.gguf", **options), "-t", 1, "-p", "Hello")
    message = " ".join(run.stderr.decode().split())
    assert run.returncode == 1 and not run.stdout and "Traceback" not in message
    assert "odd.gguf" in message and reason in message and "try another GGUF" in message


def test_shards_load_and_a_missing_one_is_named(tiny, tmp_path):
    first = write_model(tmp_path / "split.gguf", "qwen35", mtp="built-in", shards=3)
    values = {"strategy": "mtp", "max_tokens": 24}
    split, whole = generate(first, "Hello", **values), generate(tiny("qwen35", mtp="built-in"), "Hello", **values)
    assert (split.token_ids, split.stats.accepted) == (whole.token_ids, whole.stats.accepted)
    with pytest.raises(SpecdecError, match="Pass the first"):
        generate(tmp_path / "split-00002-of-00003.gguf", "Hello")
    (tmp_path / "split-00003-of-00003.gguf").unlink()
    with pytest.raises(SpecdecError, match="00003-of-00003"):
        generate(first, "Hello")
