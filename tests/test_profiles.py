"""Reading profiles, finding them, and combining them with flags."""

from pathlib import Path

import pytest

from specdec_cli.config.options import Settings
from specdec_cli.config.profiles import (
    MAX_PROFILE_BYTES,
    BrokenProfile,
    Profile,
    build_settings,
    list_profiles,
    load_profile,
    user_profile_folder,
)
from specdec_cli.errors import UsageError
from specdec_cli.models.reference import HubReference, parse_reference

CLEAN = """\
description: Café
measured: true
model: owner/big:Q8_0
model_draft: owner/small
model_stage: owner/tiny
temp: 0.5
top_k: 20
system: |
  Be brief.
  Be kind.
stop: ["###", END]
"""


@pytest.fixture(autouse=True)
def no_user_profiles(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("SPECDEC_PROFILE", raising=False)
    monkeypatch.chdir(tmp_path)


def write(content: str | bytes, path: Path = Path("pair.yaml")) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("top_k", "Top-K").replace("model_draft", "MODEL-DRAFT"),
        CLEAN.replace("20", "020").replace("0.5", "5e-1"),
        CLEAN + "seed:\n",
    ],
    ids=["clean", "crlf", "bom", "utf-16", "key-spelling", "number-spelling", "blank-value"],
)
def test_a_profile_reads_the_same_however_it_was_saved(content: str | bytes) -> None:
    models = {"model": "owner/big:Q8_0", "model_draft": "owner/small", "model_stage": "owner/tiny"}
    values = models | {"temp": 0.5, "top_k": 20, "system": "Be brief.\nBe kind.\n", "stop": ("###", "END")}
    assert load_profile(write(content)) == Profile("pair", Path("pair.yaml"), "Café", True, values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\ntemperature: 1", "line 2: unknown key 'temperature'. Did you mean temp?"),
        ("draft_model: a.gguf", "Did you mean model_draft?"),
        ("draft: a.gguf", "Did you mean model_draft?"),
        ("topk: 1", "Did you mean top_k?"),
        ("[a]: 1", "unknown key"),
        ("top_k: 1\nTop-K: 2", "line 2: top_k is set twice"),
        ("seed: 1\n\ttemp: 1", "line 2: not valid YAML"),
        ("seed: 1\n---\nseed: 2", "line 2: not valid YAML"),
        ("seed:\xa01\ntemp: 1", "Retype the no-break spaces"),
        ("", "must hold `key: value` lines"),
        ("- model", "must hold `key: value` lines"),
        ("[" * 3000, "must hold `key: value` lines"),
        ("system: Café".encode("cp1252"), "Save it as UTF-8"),
        ("#" * (MAX_PROFILE_BYTES + 1), "over 256 KiB"),
        ("top_p: most", "top_p must be a number from 0 to 1"),
        ("temp: .nan", "temp must be a number"),
        ("max_tokens: 1:30", "max_tokens must be a whole number"),
        ("stop: no", "stop must be text"),
        ("stop: &loop [*loop]", "stop must be a plain value"),
        ("system: {a: b}", "system must be a plain value"),
        ("system: !!python/name:os.getcwd", "system must be a plain value"),
        ("measured: maybe", "measured must be true or false"),
        ("description: [a]", "description must be text"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_profile_gets_a_short_message_that_names_the_file(content: str | bytes, message: str) -> None:
    with pytest.raises(UsageError) as error:
        load_profile(write(content))
    assert str(error.value).startswith("pair.yaml") and message in str(error.value)
    assert len(str(error.value)) < 160


def test_model_paths_are_relative_to_the_profile(tmp_path: Path) -> None:
    write("", Path("pairs/blobs/sha256-01"))
    file = write("model: big.gguf\nmodel_draft: blobs/sha256-01\nmodel_stage: ~/tiny.gguf", Path("pairs/pair.yml"))
    assert load_profile(file).values == {
        "model": str(tmp_path / "pairs/big.gguf"),
        "model_draft": str(tmp_path / "pairs/blobs/sha256-01"),
        "model_stage": str(tmp_path / "home/tiny.gguf"),
    }


def test_a_missing_profile_names_the_file_or_the_choices() -> None:
    with pytest.raises(UsageError, match=r"Cannot read the profile gone\.yaml"):
        load_profile("gone.yaml")
    with pytest.raises(UsageError, match=r"no profile named 'smol'.*smollm2, smollm2-360m"):
        load_profile("smol")


def test_every_built_in_profile_names_a_pair_on_the_hub() -> None:
    profiles = list_profiles()
    assert {"smollm2", "smollm2-360m", "qwen3-8b"} <= {profile.name for profile in profiles}
    for profile in profiles:
        assert isinstance(profile, Profile) and profile.description
        assert all(isinstance(parse_reference(profile.values[key]), HubReference) for key in ("model", "model_draft"))


def test_names_ignore_case_and_hyphens() -> None:
    assert load_profile("SmolLM2_360M") == load_profile("smollm2-360m")


def test_a_user_profile_shadows_a_built_in_one_and_a_broken_one_stops_nothing() -> None:
    write("model: mine/own", user_profile_folder() / "SmolLM2.yml")
    write("modle: a.gguf", user_profile_folder() / "broken.yaml")
    write("Not a profile.", user_profile_folder() / "notes.txt")
    listed = {profile.name: profile for profile in list_profiles()}
    assert "smollm2" not in listed and "notes" not in listed
    assert listed["SmolLM2"] == load_profile("smollm2")
    assert isinstance(listed["broken"], BrokenProfile) and "Did you mean model?" in listed["broken"].error
    assert build_settings({}, None).model == "mine/own"


def test_flags_override_the_profile_which_overrides_the_defaults() -> None:
    settings = build_settings({"temp": 0, "top_k": None}, write(CLEAN))
    assert (settings.temp, settings.top_k, settings.accept) == (0, 20, Settings().accept)


def test_with_no_model_the_default_profile_runs(monkeypatch: pytest.MonkeyPatch) -> None:
    assert build_settings({"model": None}, None) == Settings(**load_profile("smollm2").values)
    monkeypatch.setenv("SPECDEC_PROFILE", write(CLEAN))
    assert build_settings({}, None).model == "owner/big:Q8_0"
    assert build_settings({}, "smollm2") == Settings(**load_profile("smollm2").values)


def test_a_bad_default_profile_names_the_variable(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SPECDEC_PROFILE", "gone")
    with pytest.raises(UsageError, match="SPECDEC_PROFILE: There is no profile"):
        build_settings({}, None)


def test_a_model_flag_alone_uses_no_profile(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SPECDEC_PROFILE", write(CLEAN))
    assert build_settings({"model": "a.gguf"}, None) == Settings(model="a.gguf")


def test_a_model_flag_keeps_a_profiles_settings_but_not_its_drafts() -> None:
    settings = build_settings({"model": "a.gguf"}, write(CLEAN))
    assert (settings.model, settings.model_draft, settings.model_stage, settings.temp) == ("a.gguf", None, None, 0.5)
    assert build_settings({"model": "a.gguf", "model_draft": "b.gguf"}, write(CLEAN)).model_draft == "b.gguf"


def test_a_profile_without_a_model_needs_the_flag() -> None:
    with pytest.raises(UsageError, match=r"pair\.yaml names no model"):
        build_settings({}, write("temp: 1"))
    assert build_settings({"model": "a.gguf"}, "pair.yaml") == Settings(model="a.gguf", temp=1)


def test_raw_and_llama_cpps_unlimited_values_set_a_profile_aside() -> None:
    profile = write("model: a.gguf\nsystem: Be brief.\nmax_tokens: 9\nseed: 1\nctx_size: 99\n")
    flags = {"raw": True, "max_tokens": "-1", "seed": "-1", "ctx_size": "0", "gpu_layers": "all"}
    settings = build_settings(flags, profile)
    assert (settings.system, settings.max_tokens, settings.seed, settings.ctx_size) == (None, None, None, None)
    assert settings.gpu_layers == -1
