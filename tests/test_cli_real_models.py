"""The smallest real pair, from the profile's name to the answer. The first run downloads about 1 GB."""

import json

import pytest
from huggingface_hub import constants

from specdec_cli.system.storage import cache_folder
from tests.running import specdec

# Read on import, before the fixtures move the cache folder, so that the models are fetched only once.
KEPT_MODELS, KEPT_DOWNLOADS = cache_folder() / "models", constants.HF_HUB_CACHE

PROMPT = "Repeat this sentence exactly: The quick brown fox jumps over the lazy dog, and then it runs into the forest."


@pytest.mark.real_models
def test_auto_drafts_and_gives_the_text_of_plain_decoding(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", KEPT_DOWNLOADS)
    if not (models := cache_folder() / "models").exists():
        KEPT_MODELS.mkdir(parents=True, exist_ok=True)
        models.parent.mkdir(parents=True, exist_ok=True)
        models.symlink_to(KEPT_MODELS)

    def generate(*flags):
        done = specdec("generate", "--profile", "smollm2-360m", "-t", 1, "-n", 24, "--json", *flags, PROMPT)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    auto, plain = generate(), generate("--strategy", "plain")
    assert auto["token_ids"] == plain["token_ids"]
    assert "quick brown fox" in auto["text"]
    assert auto["stats"]["drafted"] >= auto["stats"]["accepted"] > 0 == plain["stats"]["drafted"]
