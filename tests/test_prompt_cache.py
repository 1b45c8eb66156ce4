"""--cache, and what the cache folder may do to a run."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from specdec_cli.llama.cache import prompt_files as prompt_cache
from specdec_cli.llama.cache.prompt_files import PromptCache, list_entries, prompt_folder
from specdec_cli.llama.cpu.kernel_choice import choose_kernels
from specdec_cli.llama.placement.offload import ON_CPU
from specdec_cli.system.storage import cache_folder
from tests.running import answer, settings_for
from tests.tiny_models import ARCHITECTURES, DRAFT_NOISE
from tests.tiny_zoo import (
    BOTH_KERNELS,
    SAMPLERS,
    engine_for,
    letters,
    needs_our_kernels,
    record_logits,
    resumes_anywhere,
)

DOCUMENT = letters(300)
WHOLE = 299 if choose_kernels(None, ON_CPU, print) == "specdec" else 256  # What a second run of it reuses, by default.


@pytest.fixture(autouse=True)
def empty_cache(private_folders):
    prompt_cache.clear()
    yield
    prompt_cache.clear()


@pytest.fixture
def settings(tiny):
    return settings_for(tiny(), raw=True, max_tokens=16, cache=True, strategy="plain", **SAMPLERS[1])


def run(settings, prompt=DOCUMENT):
    with engine_for(settings) as engine:
        logits = record_logits(engine)
        return answer(engine, settings, prompt), logits[-1]


def checked_run(settings, prompt=DOCUMENT):
    """The figures of a run whose text and logits are those of one without --cache."""
    (result, logits), (fresh, expected) = run(settings, prompt), run(replace(settings, cache=False), prompt)
    assert result.token_ids == fresh.token_ids and np.array_equal(logits, expected)
    return result.stats


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_a_second_question_skips_the_document_in_both_models(tiny, settings, architecture, kernels):
    draft = str(tiny(architecture, noise=DRAFT_NOISE))
    settings = replace(settings, model=str(tiny(architecture)), model_draft=draft, strategy="tree", kernels=kernels)
    assert run(settings, DOCUMENT + "first?")[0].stats.cached_tokens == 0
    assert len({entry.model for entry in list_entries()}) == 2
    questions = letters(400, 1), letters(400, 1), "?" + letters(200, 2)
    cached = [checked_run(settings, DOCUMENT + question).cached_tokens for question in questions]
    assert cached == ([300, 699, 300] if resumes_anywhere(architecture, kernels) else [256, 640, 256])


@needs_our_kernels
def test_prompts_may_part_at_any_token_on_our_kernels(settings):
    settings = replace(settings, kernels="specdec")
    run(settings)
    partings = [37, 63, 65, 128, 255, 298]
    assert [checked_run(settings, DOCUMENT[:length] + "?!").cached_tokens for length in partings] == partings


@pytest.mark.parametrize("strategies", [("mtp", "plain"), ("lookup", "mtp"), ("mtp", "mtp")])
def test_with_an_mtp_head(tiny, settings, strategies):
    settings = replace(settings, model=str(tiny("qwen35", mtp="built-in")), max_tokens=40)
    assert not run(replace(settings, strategy=strategies[0]))[0].stats.notices
    stats = checked_run(replace(settings, strategy=strategies[1]))
    assert stats.cached_tokens == 256 and not stats.notices
    assert (stats.accepted > 0) == (strategies[1] == "mtp")


def test_a_window_that_does_not_line_up_with_the_passes(tiny, settings):
    settings = replace(settings, model=str(tiny("gemma3", window=24)))
    run(settings)
    assert checked_run(settings).cached_tokens == 0


def test_an_entry_longer_than_the_context(settings):
    run(settings, DOCUMENT + letters(900, 1))
    assert [checked_run(replace(settings, ctx_size=320)).cached_tokens for _ in range(2)] == [0, WHOLE]


def test_nothing_is_stored_unasked_and_what_is_stored_is_private(settings):
    run(replace(settings, cache=False))
    assert not list_entries("*")
    run(settings)
    (entry,) = list_entries("*")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (prompt_folder(), entry.path)] == [0o700, 0o600]


def test_the_least_recently_used_goes_when_the_cap_is_reached(settings):
    run(settings)
    (first,) = list_entries()
    settings = replace(settings, cache_size=2.5 * first.size / 1e9)
    run(settings, letters(300, 1))
    for age, entry in enumerate(list_entries()):
        os.utime(entry.path, (1000 - age, 1000 - age))
    run(settings)
    run(settings, letters(300, 2))
    assert len(list_entries()) == 2 and first.path.exists()
    (notice,) = checked_run(settings, letters(900, 3)).notices
    assert "--cache-size" in notice and len(list_entries()) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: data[100:],
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[:-8] + b"\xff" * 8,
        lambda data: data[:-12] + b"\xff" * 4 + data[-8:],
    ],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(settings, damage):
    run(settings)
    (entry,) = list_entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert checked_run(settings).cached_tokens == 0
    assert run(settings)[0].stats.cached_tokens == WHOLE


@pytest.mark.parametrize("change", ["weights", "cache type"])
def test_a_foreign_file_is_a_miss_even_under_the_right_name(tiny, settings, change):
    run(replace(settings, model=str(tiny(seed=1))) if change == "weights" else replace(settings, cache_type_k="bf16"))
    (foreign,) = list_entries()
    assert checked_run(settings).cached_tokens == 0
    (own,) = (entry for entry in list_entries() if entry.path != foreign.path)
    foreign.path.replace(own.path)
    assert checked_run(settings).cached_tokens == 0


def test_a_partial_file_is_never_read_and_goes_once_it_is_old(settings):
    run(settings)
    (entry,) = list_entries()
    recent = entry.path.rename(f"{entry.path}.1.partial")
    old = recent.with_name(f"{entry.path.name}.2.partial")
    old.write_bytes(recent.read_bytes())
    os.utime(old, (0, 0))
    assert checked_run(settings).cached_tokens == 0
    assert recent.exists() and not old.exists()


def test_concurrent_writers_leave_whole_files(tmp_path):
    notices = []
    cache = PromptCache(tmp_path / "model.gguf", "0123", 10**9, notices.append)

    def store(writer):
        for turn in range(6):
            cache.store([turn] * 64, 10_000, lambda path: path.write_bytes(bytes([writer]) * 10_000), True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store, range(4)))
    assert not notices and len(list_entries("*")) == 6
    assert all(cache.is_whole(entry) and len(set(entry.path.read_bytes()[:10_000])) == 1 for entry in cache.entries())


def test_an_unwritable_folder_costs_a_notice_and_a_probe(settings, tmp_path, monkeypatch):
    expected, _ = run(settings)
    (tmp_path / "file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    result, _ = run(replace(settings, strategy="auto"))
    assert result.token_ids == expected.token_ids
    assert ["not cached" in notice for notice in result.stats.notices] == [True]


@pytest.mark.parametrize("content", [b"", b'{"widths": [[1, 0.0', b"[]", b"\xff\x00", b'{"widths": [[0, -1, 0]]}'])
def test_a_damaged_cost_file_costs_a_probe(settings, tmp_path, monkeypatch, content):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = replace(settings, strategy="auto")
    expected, _ = run(settings)
    (costs,) = (cache_folder() / "costs").iterdir()
    costs.write_bytes(content)
    assert run(settings)[0].token_ids == expected.token_ids and costs.read_bytes() != content


def test_a_drafts_state_never_pushes_out_the_targets(tiny, settings):
    run(settings)
    (entry,) = list_entries()
    prompt_cache.clear()
    tight = replace(
        settings, model_draft=str(tiny(noise=DRAFT_NOISE)), strategy="fixed", cache_size=1.5 * entry.size / 1e9
    )
    assert [run(tight)[0].stats.cached_tokens for _ in range(3)] == [0, WHOLE, WHOLE]


def test_a_long_entry_is_not_loaded_for_a_few_tokens(settings):
    document = letters(1500)
    run(settings, document)
    assert run(settings, document[:70])[0].stats.cached_tokens == 0
