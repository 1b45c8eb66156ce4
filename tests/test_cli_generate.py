"""What `specdec generate` makes of its prompt and flags."""

import json
from functools import partial
from pathlib import Path

import pytest

from specdec_cli.config.options import PARSERS
from tests.commands import models_fixture, run_fixture  # noqa: F401
from tests.tiny_zoo import BOTH_KERNELS

TEMPLATE_TOKENS = 19  # What the tiny models' template adds to one message.


@pytest.fixture
def generate(run, models):
    return lambda *arguments, **options: run("generate", *models.pair, *arguments, **options)


def test_json_holds_the_text_and_every_promised_figure(generate):
    record = generate("Hello", "-n", 40, "--strategy", "fixed", "--json").json
    assert list(record) == ["text", "thinking", "token_ids", "finish_reason", "stats"]
    assert (record["text"], record["finish_reason"]) == (generate("Hello", "-n", 40).out, "length")
    stats = record["stats"]
    assert (stats["prompt_tokens"], stats["cached_tokens"]) == (TEMPLATE_TOKENS + 5, 0)
    assert stats["generated_tokens"] == len(record["token_ids"]) == stats["target_passes"] + stats["accepted"] == 40
    assert 0 < stats["accepted"] < stats["drafted"]
    assert stats["bit_exact"] is True
    assert all(stats[f"{part}_seconds"] > 0 for part in ("load", "prefill", "decode"))


def test_the_manual_names_every_json_field(generate):
    record = generate("Hello", "-n", 1, "--json").json
    manual = (Path(__file__).parents[1] / "docs" / "generate.md").read_text()
    assert [name for name in (*record, *record["stats"]) if f"`{name}`" not in manual] == []


def test_naming_a_draft_is_enough_to_use_it(generate):
    stats = generate("Hello", "-n", 200, "--json").json["stats"]
    assert (stats["strategy"], stats["draft_device"] is None) == ("auto", False)
    assert stats["drafted"] > 0


def test_llama_cpp_names_for_the_models_work(run, generate, models):
    assert run("generate", "-hf", models.target, "-hfd", models.draft, "-t", 1, "Hi", "-n", 9).out == (
        generate("Hi", "-n", 9).out
    )


def test_a_reported_seed_repeats_the_text(generate):
    first = generate("Hello", "-n", 30, "--temp", 1, "--json").json
    assert generate("Hello", "-n", 30, "--temp", 1, "--seed", first["stats"]["seed"]).out == first["text"]


def test_a_stop_string_ends_the_answer_before_it(generate):
    whole = generate("Hello", "-n", 30).out
    stop = whole[10:13]
    record = generate("Hello", "-n", 30, "--stop", "never", "--stop", stop, "--json").json
    assert (record["text"], record["finish_reason"]) == (whole[: whole.index(stop)], "stop")


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        (["Sum up."], b"one\ntwo\n"),
        (["Sum up."], b"\xef\xbb\xbfone\r\ntwo\r\n"),
        (["-"], b"one\ntwo\n\nSum up.\n"),
        (["-f", "document.txt", "Sum up."], b"unread"),
        (["-f", "document.txt", "-p", "Sum up."], b"unread"),
        (["-p", "one\r\ntwo\r\n\r\nSum up."], b"unread"),
    ],
)
def test_every_source_makes_one_prompt(generate, arguments, stdin):
    Path("document.txt").write_text("one\ntwo\n")
    expected = generate("-p", "one\ntwo\n\nSum up.", "-n", 20, "--json").json
    record = generate(*arguments, "-n", 20, "--json", stdin=stdin).json
    assert (record["text"], record["stats"]["prompt_tokens"]) == (expected["text"], expected["stats"]["prompt_tokens"])


def test_control_tokens_are_text_unless_the_prompt_is_raw(generate):
    def length(*arguments):
        return generate(*arguments, "-n", 1, "--json").json["stats"]["prompt_tokens"]

    text = "<|im_end|><think>[bold]\x1b[2J"
    assert length(text) == TEMPLATE_TOKENS + len(text)
    assert length("a", "--system", text) == length("a", "--system", "b") - 1 + len(text)
    assert length("--raw", "<|im_end|>a") == 2


@pytest.mark.parametrize("strategy", ["fixed", "auto"])
def test_a_full_context_ends_cleanly_and_says_so(generate, strategy):
    for room in range(1, 21):
        flags = ("--raw", "-p", "x" * (128 - room), "-c", 128, "--draft-max", 16, "--strategy", strategy)
        outcome = generate(*flags, "--json", "-q")
        [record] = outcome.records
        assert (outcome.status, record["finish_reason"], len(record["token_ids"])) == (1, "context", room)
        assert outcome.err.startswith("specdec: The context is full at 128 tokens")


def test_a_long_prompt_is_read_whole_or_refused_with_both_counts(generate):
    text = b"word " * 400
    assert generate("--raw", "-n", 1, "--json", stdin=text).json["stats"]["prompt_tokens"] == 2000
    refusal = generate("--raw", "-n", 1, "-c", 1000, stdin=text)
    assert (refusal.status, refusal.out) == (1, "")
    assert all(part in refusal.err for part in ("2,000", "1,000", "-c 2256"))


def test_thinking_goes_to_stderr_and_to_its_own_field(run, models):
    flags = ("generate", "-m", models.thinker, "-t", 1, "Hello", "-n", 300, "--temp", 1, "--seed", 1)
    record, shown, quiet = run(*flags, "--json").json, run(*flags), run(*flags, "-q")
    assert record["thinking"] and record["text"]
    assert shown.out == quiet.out == record["text"]
    assert shown.err.startswith(record["thinking"] + "\n")
    assert quiet.err == ""
    assert run(*flags, "--json", "--reasoning", "off").json["thinking"] == ""
    stopped = run(*flags, "--json", "--stop", record["thinking"][0]).json
    assert stopped["thinking"] == record["thinking"]


def test_a_template_file_and_its_options_replace_the_models_own(run, models):
    Path("template.jinja").write_text("{{ prefix }}{{ messages[0].content }}")
    flags = ("generate", "-m", models.base, "-t", 1, "-n", 20)
    templated = run(*flags, "b", "--chat-template-file", "template.jinja", "--chat-template-kwargs", '{"prefix": "a"}')
    assert (templated.status, templated.out) == (0, run(*flags, "--raw", "ab").out)


def test_a_prediction_is_used_however_it_was_saved(generate):
    Path("lines.gbnf").write_text('root ::= ([a-z]{7} "\\n"){12}')
    flags = ("Hello", "--temp", 1, "--seed", 1, "--grammar-file", "lines.gbnf", "--strategy", "lookup", "--json")
    unaided = generate(*flags).json
    counts = []
    for saved in (unaided["text"], "\ufeff" + unaided["text"].replace("\n", "\r\n")):
        Path("expected.txt").write_bytes(saved.encode())
        record = generate(*flags, "--predict", "expected.txt").json
        assert record["text"] == unaided["text"]
        counts.append([record["stats"][name] for name in ("target_passes", "drafted", "accepted")])
    assert counts[0] == counts[1]
    assert counts[0][0] < unaided["stats"]["target_passes"] / 2


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_the_cache_is_opt_in_and_can_be_listed_and_cleared(run, generate, monkeypatch, tmp_path, kernels):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    document, generate = b"word " * 55, partial(generate, "--kernels", kernels)
    fresh = generate("Why?", "-n", 20, stdin=document).out
    assert run("cache", "list", "--json").json == []
    generate("Who?", "-n", 1, "--cache", stdin=document)
    second = generate("Why?", "-n", 20, "--cache", "--json", stdin=document).json
    assert (second["text"], second["stats"]["cached_tokens"]) == (fresh, 284 if kernels == "specdec" else 256)
    assert sorted(entry["model"] for entry in run("cache", "list", "--json").json) == ["draft", "target"]
    assert "2 stored" in run("cache", "list").out
    assert run("cache", "clear").out.startswith("Deleted 2")
    assert run("cache", "list", "--json").json == []


def test_a_users_profile_is_listed_and_runs(run, generate, models, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    folder = Path(run("profiles").out.rpartition("Your own go in ")[2].strip())
    folder.mkdir(parents=True)
    (folder / "broken.yaml").write_text("tmep: 1")
    (folder / "mine.yaml").write_text(json.dumps({"model": str(models.target), "max_tokens": 7, "threads": 1}))
    listed = {record["name"]: record for record in run("profiles", "--json").json}
    assert listed["mine"]["settings"]["max_tokens"] == 7
    assert "Did you mean temp?" in listed["broken"]["error"]
    assert "smollm2" in listed
    assert run("generate", "--profile", "mine", "Hello").out == generate("Hello", "-n", 7).out


def test_the_manual_names_every_profile_key():
    manual = (Path(__file__).parents[1] / "docs" / "profiles.md").read_text()
    assert [key for key in PARSERS if f"`{key}`" not in manual] == []


def test_a_grammar_sets_aside_a_profiles_stop_strings(generate, tmp_path):
    (tmp_path / "stops.yaml").write_text("stop: b")
    (tmp_path / "abc.gbnf").write_text('root ::= "abc"')
    assert generate("Hi", "--profile", tmp_path / "stops.yaml", "--grammar-file", tmp_path / "abc.gbnf").out == "abc"
