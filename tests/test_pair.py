"""`specdec pair`: where it looks, its verdicts, its predictions and the profile that it saves."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from specdec_cli.cli.app import app
from specdec_cli.config.profiles import load_profile
from specdec_cli.decoding.costs import CostTable
from specdec_cli.errors import UsageError
from specdec_cli.llama.gguf.header import Header
from specdec_cli.measure.pair import trials
from specdec_cli.measure.pair.discovery import find_candidates
from specdec_cli.measure.pair.screening import screen_all
from specdec_cli.reporting import Reporter
from tests.racing import write_prompts
from tests.running import specdec
from tests.tiny_models import DRAFT_NOISE, write_model

WIDTHS = range(1, 17)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    target = write_model(folder / "target.gguf", weights="F32")
    write_model(folder / "good.gguf", noise=DRAFT_NOISE)
    write_model(folder / "useless.gguf", seed=1, shards=2)
    write_model(folder / "large.gguf", weights="F32", seed=2)
    write_model(folder / "large-family.gguf", weights="F32", shuffled=True)
    write_model(folder / "[red]\x1b[2Jfamily.gguf", tokenizer="llama")
    write_model(folder / "mmproj-f16.gguf", metadata={"general.architecture": "clip"})
    write_model(folder / "mtp-head.gguf", "qwen35", mtp="head-only")
    write_model(folder / "unloadable.gguf", extra_tensor="strange.weight")
    write_model(folder / "headless.gguf", shards=2).unlink()
    write_model(folder / "tailless.gguf", shards=2)
    (folder / "tailless-00002-of-00002.gguf").unlink()
    (folder / "cut.gguf").write_bytes(target.read_bytes()[:-1000])
    (folder / "page.GGUF").write_text("<html>")
    (folder / "dangling.gguf").symlink_to("gone")
    (folder / "loop").symlink_to(folder)
    (folder / "notes.txt").touch()
    write_prompts(folder / "prompts.jsonl", {"prompt": "Tell me about herons."}, {"prompt": "And cats?"})
    return folder


@pytest.fixture
def pair(folder, capsys, monkeypatch):
    """Runs the command on a machine where extra rows are nearly free, and a draft step costs a twentieth."""
    write_answers, listen_to_draft = trials.write_answers, trials.listen_to_draft

    def costed(machine, seconds):
        return machine._replace(costs=CostTable({width: seconds * (0.95 + width / 20) for width in WIDTHS}))

    def write(settings, *arguments):
        sample = write_answers(replace(settings, max_tokens=32), *arguments)
        return sample._replace(machine=costed(sample.machine, 0.1))

    def listen(*arguments):
        recordings, machine = listen_to_draft(*arguments)
        return recordings, costed(machine, 0.005)

    def run(*arguments):
        usual = [folder / "target.gguf", "--prompts", folder / "prompts.jsonl", "-t", 1, "-q"]
        app(["pair", *map(str, [*usual, *arguments])], standalone_mode=False)
        return capsys.readouterr().out

    monkeypatch.setattr(trials, "write_answers", write)
    monkeypatch.setattr(trials, "listen_to_draft", listen)
    return run


def test_every_file_gets_a_verdict_and_a_reason_best_first(pair, folder):
    candidates = json.loads(pair(folder, folder / "missing.gguf", "--json"))
    expected = {
        "good.gguf": ("faster", "a step costs 5% of the target's"),
        "useless-00001-of-00002.gguf": ("no gain", "it is right"),
        "large.gguf": ("too large", "100% of the target's size"),
        "large-family.gguf": ("too large", "100% of"),
        "[red]\x1b[2Jfamily.gguf": ("faster", "it is right"),
        "mmproj-f16.gguf": ("incompatible", "a vision projector"),
        "mtp-head.gguf": ("incompatible", "the MTP head of another model"),
        "unloadable.gguf": ("incompatible", "tensors"),
        "headless-00002-of-00002.gguf": ("incompatible", "one shard"),
        "tailless-00001-of-00002.gguf": ("incompatible", "tailless-00002-of-00002.gguf"),
        "cut.gguf": ("incompatible", "it is cut off"),
        "page.GGUF": ("incompatible", "it is not a GGUF"),
        "dangling.gguf": ("incompatible", "No such file"),
        "missing.gguf": ("incompatible", "There is no file"),
    }
    names = [Path(candidate["draft"]).name for candidate in candidates]
    assert names[1:3] == list(expected)[:2] and sorted(names) == sorted(expected)
    for name, candidate in zip(names, candidates, strict=True):
        verdict, words = expected[name]
        assert (candidate["verdict"], candidate["compatible"]) == (verdict, verdict != "incompatible")
        assert words in candidate["reason"]
    good, useless = candidates[1:3]
    assert good["agreement"] > 0.4 > useless["agreement"]
    assert good["predicted_speedup"] > good["lookup_speedup"] > 0.9
    assert good["size_ratio"] == pytest.approx(0.27, abs=0.02)


def test_the_table_shows_lookup_as_the_figure_to_beat(pair, folder):
    lines = pair(folder / "[red]\x1b[2Jfamily.gguf", folder / "good.gguf").splitlines()
    rows = [line.split("  ")[0] for line in lines if "x  " in line or line.endswith("x")]
    assert rows == [r"[red]\x1b[2Jfamily.gguf", "good.gguf", "lookup alone"]
    assert any(line.startswith(r"[red]\x1b[2Jfamily.gguf: faster") for line in lines)
    assert lines[-1] == f"  specdec generate -m {folder / 'target.gguf'} -md '{folder}/[red]\\x1b[2Jfamily.gguf'"


def test_a_large_model_is_tried_if_named_however_its_folder_is_spelled(folder):
    found, _ = find_candidates(
        [str(folder / "loop"), str(folder / "large.gguf")], folder / "target.gguf", Reporter(), 1
    )
    screened = screen_all(Header(folder / "target.gguf"), found, threads=2)
    assert [bool(header) for candidate, header in screened if candidate.name == "large.gguf"] == [True]


def test_files_of_one_name_are_told_apart_and_nothing_loads_for_them(pair, folder, tmp_path, monkeypatch):
    monkeypatch.delattr(trials, "write_answers")
    (copy := tmp_path / "cut.gguf").write_bytes((folder / "cut.gguf").read_bytes()[:-1])
    text = pair(folder / "cut.gguf", copy, shutil.copy(copy, tmp_path / "same.gguf"))
    assert "same.gguf" not in text
    assert f"{copy}: incompatible" in text
    assert text.endswith(f"specdec generate -m {folder / 'target.gguf'}\n")


def test_the_targets_own_head_is_compatible(tmp_path):
    target, head = (
        write_model(tmp_path / "t.gguf", "qwen35"),
        write_model(tmp_path / "h.gguf", "qwen35", mtp="head-only"),
    )
    [(candidate, header)] = screen_all(Header(target), find_candidates([str(head)], target, Reporter(), 1)[0], 1)
    assert (candidate.compatible, candidate.verdict, header) == (True, "not measured", None)


def test_save_overwrites_nothing_unasked_and_the_profile_runs(pair, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    pair("cut.gguf", "--save", "mine")
    for name in ("mine", "smollm2", load_profile("mine").path):
        with pytest.raises(UsageError, match="--force"):
            pair("good.gguf", "--save", name)
    assert "model_draft" not in load_profile("mine").values
    pair("good.gguf", "--save", "mine", "--force")
    done = specdec(
        "generate", "--profile", "mine", "--strategy", "fixed", "-t", 1, "-n", 8, "--json", "Hi", cwd=tmp_path
    )
    assert json.loads(done.stdout)["stats"]["drafted"] > 0


def test_a_name_from_another_tools_store_is_saved_so_that_it_loads(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(folder))
    done = specdec("pair", "target.gguf", "cut.gguf", "--save", "mine.yaml", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert load_profile(str(tmp_path / "mine.yaml")).values["model"] == str(folder / "target.gguf")


def test_with_no_candidates_it_looks_where_other_tools_keep_models(folder, tmp_path):
    def put(path):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes((folder / "large.gguf").read_bytes() + str(path).encode())
        return tmp_path / path

    repo = tmp_path / ".cache/huggingface/hub/models--org--repo"
    for commit in ("old", "new"):
        (repo / "snapshots" / commit / "Q8").mkdir(parents=True)
        (repo / "snapshots" / commit / "Q8/hub.gguf").symlink_to(put(repo / "blobs/abc"))
    for path in (
        ".cache/llama.cpp/org_repo_flat.gguf",
        "llama-cache/moved.gguf",
        ".lmstudio/models/org/model/studio.gguf",
        ".cache/lm-studio/models/org/model/older.gguf",
        "studio/models/org/model/pointed.gguf",
        ".ollama/models/blobs/sha256-12",
    ):
        put(path)
    (tmp_path / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'studio'}\n")
    (manifests := tmp_path / ".ollama/models/manifests/registry.ollama.ai/library/qwen").mkdir(parents=True)
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": "sha256:12"} for kind in ("x", "model")]
    (manifests / "0.5b").write_text(json.dumps({"layers": layers}))
    (manifests / "broken").write_text('{"layers": [3]}')

    env = {"HOME": tmp_path, "XDG_CACHE_HOME": tmp_path / ".cache", "LLAMA_CACHE": tmp_path / "llama-cache"}
    env |= {"HF_HUB_CACHE": repo.parent, "OLLAMA_MODELS": ""}
    done = specdec("pair", folder / "target.gguf", "-t", 1, "--json", env={key: str(env[key]) for key in env})
    ours = [one for one in json.loads(done.stdout) if one["draft"].startswith(str(tmp_path))]
    names = ["org/repo:Q8/hub", "moved.gguf", "org_repo_flat.gguf", "qwen:0.5b"]
    names += [f"org/model/{stem}.gguf" for stem in ("older", "pointed", "studio")]
    assert sorted(one["name"] for one in ours) == sorted(names)
    assert done.returncode == 0
    assert all(one["compatible"] for one in ours)
