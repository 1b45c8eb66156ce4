"""Models by the names that people use, and `specdec models`."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from specdec_cli.config.profiles import load_profile
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.models import cached, fetch
from specdec_cli.models.reference import HubReference, parse_reference
from specdec_cli.models.resolve import resolve_model
from specdec_cli.reporting import Reporter
from tests.commands import run_fixture  # noqa: F401

NAMES = {
    "org/repo:Q8_0": "hub/models--org--repo/snapshots/c/m-Q8_0.gguf",
    "org/source:Q4_0": "cache/specdec/models/org--source/source-Q4_0.gguf",
    "org/studio/m-Q5_K_S.gguf": "chosen/org/studio/m-Q5_K_S.gguf",
    "qwen3:latest": ".ollama/models/blobs/sha256-12",
    "hf.co/org/other:Q4_0": ".ollama/models/blobs/sha256-12",
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    def put(path, text="GGUF"):
        (path := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    for name, value in {"HOME": "", "XDG_CACHE_HOME": "cache", "OLLAMA_MODELS": "none", "LLAMA_CACHE": "none"}.items():
        monkeypatch.setenv(name, str(tmp_path / value))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(fetch, "fetch_model", lambda *arguments: pytest.fail("it asked the Hub"))
    for path in NAMES.values():
        put(path)
    put("hub/models--org--repo/snapshots/c/m-Q8_0.gguf").unlink()
    (tmp_path / NAMES["org/repo:Q8_0"]).symlink_to(put("hub/models--org--repo/blobs/abc"))
    put("hub/models--org--source/snapshots/c/model.safetensors", "weights")
    cached.save_listing(cached.Listing("org/source", "c", ["model.safetensors"]))
    put(".lmstudio/settings.json", json.dumps({"downloadsFolder": str(tmp_path / "chosen")}))
    put(".ollama/models/blobs/sha256-34", json.dumps({"file_type": "Q4_K_M"}))
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:12"}
    layers = json.dumps({"config": {"digest": "sha256:34"}, "layers": [layer]})
    for manifest in ("registry.ollama.ai/library/qwen3/latest", "hf.co/org/other/Q4_0"):
        put(f".ollama/models/manifests/{manifest}", layers)
    return tmp_path


@pytest.mark.parametrize(
    ("reference", "selector"),
    [
        ("hf.co/owner/repo:Q8_0", "Q8_0"),
        ("hf://owner/repo", None),
        ("hf://owner/repo/m-q8_0.gguf", "m-q8_0"),
        ("https://huggingface.co/owner/repo/tree/main/", None),
        ("https://huggingface.co/owner/repo/resolve/main/Q8/my%20m-00001-of-00002.gguf?download=true", "Q8/my m"),
    ],
)
def test_the_hubs_spellings(reference, selector):
    assert parse_reference(reference) == HubReference("owner/repo", selector)


def test_another_revision_is_not_taken_for_main():
    with pytest.raises(UsageError, match="revision"):
        parse_reference("https://huggingface.co/owner/repo/blob/v2/m.gguf")


def test_every_listed_name_loads_without_the_hub(run, home):
    listed = [one for one in run("models", "list", "--json").json if one["path"].startswith(str(home))]
    assert {one["name"] for one in listed} == {*NAMES, "org/source:safetensors"}
    assert {one["name"]: one["quant"] for one in listed}["qwen3:latest"] == "Q4_K_M"
    for name, path in (
        NAMES | {"Qwen3": NAMES["qwen3:latest"], "org/repo/m-Q8_0.gguf": NAMES["org/repo:Q8_0"]}
    ).items():
        assert resolve_model(name, Reporter(), 1) == home / path
    assert "specdec models rm org/source:safetensors" in run("models", "list").out
    assert run("models", "pull", "org/repo:Q8_0").out == f"{home / NAMES['org/repo:Q8_0']}\n"
    for name, path in NAMES.items():
        Path("mine.yaml").write_text(f"model: {name}")
        assert resolve_model(load_profile("mine.yaml").values["model"], Reporter(), 1) == home / path


def test_a_missing_path_is_sent_nowhere():
    with pytest.raises(SpecdecError, match=r"writing hf\.co/owner/repo/m\.gguf$"):
        resolve_model("owner/repo/m.gguf", Reporter(), 1)


def test_rm_asks_and_deletes_only_what_is_ours_to_delete(run, home):
    before = set(home.rglob("*"))
    for arguments in (["org/repo:Q8_0"], ["qwen3", "-y"], ["org/repo:Q8_0", "org/studio/m-Q5_K_S.gguf", "-y"]):
        assert run("models", "rm", *arguments).status == 2
    assert set(home.rglob("*")) == before
    outcome = run("models", "rm", "-y", "hf.co/org/repo:q8_0", "org/source:safetensors", "org/source:Q4_0")
    assert outcome.status == 0 and "other tools share" in outcome.err
    assert {path.name for path in before - set(home.rglob("*"))} == {
        "m-Q8_0.gguf",
        "abc",
        "model.safetensors",
        "source-Q4_0.gguf",
    }


def put_in_hub(home, repo, revision, name, blob):
    folder = home / "hub" / f"models--org--{repo}"
    for path in (blob_path := folder / "blobs" / blob, link := folder / "snapshots" / revision / name):
        path.parent.mkdir(parents=True, exist_ok=True)
    blob_path.write_text("GGUF")
    link.symlink_to(f"../../blobs/{blob}")
    return blob_path


def test_rm_frees_every_revision_and_keeps_a_blob_that_another_name_needs(run, home):
    older = put_in_hub(home, "repo", "b", "m-Q8_0.gguf", "older")
    shared = put_in_hub(home, "repo", "a", "m-Q8_0.gguf", "shared")
    put_in_hub(home, "repo", "a", "m-F16.gguf", "shared")
    assert "write org/repo:F16 or org/repo:Q8_0" in run("models", "rm", "-y", "org/repo").err
    assert "in 3 revisions" in run("models", "rm", "-y", "org/repo:Q8_0").err
    assert "org/repo:Q8_0" not in run("models", "list").out
    assert list(older.parent.iterdir()) == [shared]


def test_rm_frees_the_store_that_repos_share_once_the_last_of_them_goes(run, home):
    for repo in ("one", "two"):
        blob = put_in_hub(home, repo, "c", "m-Q8_0.gguf", "abc")
        publish_blob_to_shared_store(blob_path=str(blob), xet_hash="a" * 64, cache_dir=home / "hub", expected_size=4)
    stored = blob.resolve()
    assert run("models", "rm", "-y", "org/one:Q8_0").status == 0 and stored.exists()
    assert run("models", "rm", "-y", "org/two:Q8_0").status == 0 and not stored.exists()


def test_weights_that_were_never_converted_are_not_offered_for_deletion(run, home):
    put_in_hub(home, "theirs", "c", "model.safetensors", "abc")
    cached.save_listing(cached.Listing("org/theirs", "c", ["model.safetensors"]))
    assert "theirs" not in run("models", "list").out
    assert run("models", "rm", "-y", "org/theirs:safetensors").status == 2


def test_rm_takes_the_exact_name_among_those_that_differ_in_case(run, home):
    other = put_in_hub(home, "Repo", "c", "m-Q8_0.gguf", "abc")
    assert run("models", "rm", "-y", "ORG/REPO:q8_0").status == 2
    assert run("models", "rm", "-y", "org/repo:Q8_0").status == 0 and other.exists()
