"""Local paths, and GGUF downloads from a mock hub."""

import shutil
import socket
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from specdec_cli.errors import SpecdecError
from specdec_cli.models import resuming, stores
from specdec_cli.models.resolve import resolve_model
from specdec_cli.reporting import Reporter
from tests.mock_hub import MockHub, RecordingReporter, hub_fixture, limit_file_size, resolve_in_child  # noqa: F401

REPO = "owner/model-GGUF"
FIRST, SECOND = "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"
FILES = {"m-Q4_K_M.gguf": b"4" * 300_000, FIRST: b"1" * 400_000, SECOND: b"2" * 100_000}


def resolve(reference: str) -> Path:
    return resolve_model(reference, Reporter(), 1)


@pytest.fixture(autouse=True)
def published(hub: MockHub) -> None:
    hub.repos[REPO] = dict(FILES)


@pytest.mark.parametrize("name", ["model.gguf", "sha256-0a1b", REPO, f"{REPO}:Q8_0"])
def test_an_existing_file_is_used_whatever_its_name(hub: MockHub, name: str) -> None:
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).touch()
    assert resolve(name) == Path(name)
    assert hub.requests == []


def test_the_home_folder_expands(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model.gguf").touch()
    assert resolve("~/model.gguf") == tmp_path / "model.gguf"


@pytest.mark.parametrize(
    "reference",
    [
        *("secret/model.gguf", "secret/model.GGUF", "secret/model.gguf ", "secret/model.gguf:Q8_0", "secret/model.bin"),
        *("model", "./secret", "../secret", "/no/such", "~/no-such", "~nobody-at-all/model", "a/b/c", r"C:\a\model"),
        "existing/mistyped",
    ],
)
def test_a_missing_path_is_never_sent_anywhere(hub: MockHub, reference: str) -> None:
    Path("existing").mkdir()
    with pytest.raises(SpecdecError, match="There is no file"):
        resolve(reference)
    assert hub.requests == []


def test_a_folder_suggests_a_model_in_it() -> None:
    Path("models").mkdir()
    Path("models/small.gguf").touch()
    with pytest.raises(SpecdecError, match=r"models is a folder.*small\.gguf"):
        resolve("models")


def test_every_shard_lands_in_the_usual_cache_with_size_and_progress(hub: MockHub) -> None:
    reporter = RecordingReporter()
    path = resolve_model(f"{REPO}:q8_0", reporter, 1)
    assert str(path) == try_to_load_from_cache(REPO, FIRST)
    assert (path.read_bytes(), path.with_name(SECOND).read_bytes()) == (FILES[FIRST], FILES[SECOND])
    assert hub.downloads == [FIRST, SECOND]
    assert reporter.notices == [f"Downloading 2 files from {REPO} (0.5 MB)"]
    [(total, amounts)] = reporter.tasks.values()
    assert total == sum(amounts) == 500_000


def test_a_download_prints_nothing_itself() -> None:
    output, errors = resolve_in_child(REPO).communicate()
    assert (Path(output.strip()).name, errors) == ("m-Q4_K_M.gguf", "")


def test_a_cached_model_makes_no_request_and_imports_nothing_heavy(hub: MockHub) -> None:
    path = resolve(REPO)
    hub.requests.clear()
    heavy = "{'huggingface_hub.file_download', 'huggingface_hub.hf_api', 'gguf', 'numpy', 'filelock', 'llama_cpp'}"
    output, _ = resolve_in_child(REPO, after=f"print(sorted({heavy} & sys.modules.keys()))").communicate()
    assert output.splitlines() == [str(path), "[]"]
    assert hub.requests == []


def test_the_only_model_of_a_repo_is_cached_without_a_quant(hub: MockHub) -> None:
    hub.repos[REPO] = {"m-Q8_0.gguf": b"8"}
    path = resolve(REPO)
    hub.requests.clear()
    assert (resolve(REPO), hub.requests) == (path, [])


def test_a_model_that_another_tool_fetched_is_cached(hub: MockHub) -> None:
    path = Path(hf_hub_download(REPO, "m-Q4_K_M.gguf"))
    hub.requests.clear()
    assert (resolve(REPO), hub.requests) == (path, [])


@pytest.mark.parametrize("fetched_by_specdec", [True, False])
def test_the_only_cached_quant_does_not_stand_in_for_the_default(hub: MockHub, fetched_by_specdec: bool) -> None:
    hub.repos[REPO] = {"m-Q4_K_M.gguf": b"4", "m-Q8_0.gguf": b"8"}
    if fetched_by_specdec:
        resolve(f"{REPO}:Q8_0")
    else:
        hf_hub_download(REPO, "m-Q8_0.gguf")
    assert resolve(REPO).read_bytes() == b"4"


def test_a_quant_added_later_is_found_and_the_old_one_stays_cached(hub: MockHub) -> None:
    old = resolve(REPO)
    hub.repos[REPO]["m-Q2_K.gguf"] = b"2"
    assert resolve(f"{REPO}:Q2_K").read_bytes() == b"2"
    hub.requests.clear()
    assert (resolve(REPO), hub.requests) == (old, [])


def test_a_killed_download_is_finished_by_the_next_run(hub: MockHub, tmp_path: Path) -> None:
    hub.stall_on = SECOND
    child = resolve_in_child(f"{REPO}:Q8_0")
    assert hub.stalled.wait(60)
    child.kill()
    child.communicate()
    assert list(tmp_path.rglob("*.incomplete"))
    hub.resume.set()
    assert resolve(f"{REPO}:Q8_0").with_name(SECOND).read_bytes() == FILES[SECOND]
    assert hub.downloads == [FIRST, SECOND, SECOND]
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_large_download_carries_on_from_where_it_stopped(
    hub: MockHub, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, is_damaged: bool
) -> None:
    def interrupt(amount: float) -> None:
        if next(chunks) == 3:
            raise KeyboardInterrupt

    hub.repos[REPO]["m-Q4_K_M.gguf"] = data = bytes(range(256)) * 4
    monkeypatch.setattr(resuming, "LEAST_BYTES", 1)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100)
    chunks, reporter = count(), Reporter()
    monkeypatch.setattr(reporter, "task", lambda *given: nullcontext(interrupt))
    with pytest.raises(KeyboardInterrupt):
        resolve_model(REPO, reporter, 1)
    resolve(f"{REPO}:Q8_0")
    [left] = stores.leftovers()
    assert (left.name, left.size) == (f"{REPO}:unfinished", 300)
    if is_damaged:
        left.files[0].write_bytes(b"x" * 300)
        with pytest.raises(SpecdecError, match="damaged"):
            resolve(REPO)
    assert resolve(REPO).read_bytes() == data
    assert hub.resumed_at == [300] and not list(tmp_path.rglob("*.incomplete"))


def test_a_side_file_is_fetched_by_its_own_name(hub: MockHub) -> None:
    hub.repos[REPO]["mtp-m-Q4_K_M.gguf"] = b"head"
    for _ in range(2):
        assert resolve(f"hf.co/{REPO}/mtp-m-Q4_K_M.gguf").read_bytes() == b"head"
    assert resolve(f"{REPO}:Q4_K_M").name == "m-Q4_K_M.gguf" and len(hub.downloads) == 2


def test_a_download_leaves_another_one_under_way_alone(hub: MockHub) -> None:
    hub.stall_on = SECOND
    child = resolve_in_child(f"{REPO}:Q8_0")
    assert hub.stalled.wait(60)
    assert resolve(REPO).read_bytes() == FILES["m-Q4_K_M.gguf"]
    hub.resume.set()
    assert Path(child.communicate()[0].strip()).with_name(SECOND).read_bytes() == FILES[SECOND]


def test_a_missing_repo_says_so() -> None:
    with pytest.raises(SpecdecError, match="owner/typo is neither a file nor a public Hugging Face repo"):
        resolve("owner/typo")


def test_a_gated_repo_says_how_to_get_in(hub: MockHub) -> None:
    hub.gated.add(REPO)
    with pytest.raises(SpecdecError, match=r"is gated.*HF_TOKEN"):
        resolve(REPO)


def test_no_network_says_so(monkeypatch: pytest.MonkeyPatch) -> None:
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(SpecdecError, match=r"Could not reach.*Check the network"):
            resolve(REPO)


def test_offline_mode_is_named(hub: MockHub, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SpecdecError, match="HF_HUB_OFFLINE is set"):
        resolve(REPO)
    assert hub.requests == []


def test_too_little_space_is_found_before_downloading(hub: MockHub, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(SpecdecError, match=r"needs 0\.3 MB.*0\.1 MB free"):
        resolve(REPO)
    assert hub.downloads == []


def test_a_disk_that_fills_during_a_download_leaves_nothing(tmp_path: Path) -> None:
    _, errors = resolve_in_child(REPO, before=limit_file_size(100_000)).communicate()
    assert errors.startswith(f"Could not save {REPO}") and errors.count("\n") == 1
    assert not list(tmp_path.rglob("blobs/*"))


def test_an_unwritable_hub_cache_names_the_variable(tmp_path: Path) -> None:
    (tmp_path / "hf").touch()  # A file in the way stops root too, which permissions would not.
    with pytest.raises(SpecdecError, match=r"Could not save.*HF_HUB_CACHE"):
        resolve(REPO)


def test_a_gguf_needs_no_specdec_cache_folder(hub: MockHub, tmp_path: Path) -> None:
    (tmp_path / "cache").touch()
    path = resolve(REPO)
    hub.requests.clear()
    assert (resolve(REPO), hub.requests) == (path, [])
