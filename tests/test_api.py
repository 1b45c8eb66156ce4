"""The Python API, and the examples on its page."""

import math
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import specdec_cli
from specdec_cli import Options, PromptTooLong, UsageError, load
from specdec_cli.config.options import REQUEST_KEYS
from tests.commands import models_fixture, run_fixture  # noqa: F401
from tests.tiny_models import DRAFT_NOISE, write_model
from tests.tiny_zoo import BOTH_KERNELS, letters
from tests.tool_templates import FAMILIES


@pytest.fixture
def model(models):
    with load(models.target, draft=models.draft, threads=1, max_tokens=24) as model:
        yield model


def test_the_text_is_that_of_the_command_and_nothing_is_printed(run, models, capfd, monkeypatch):
    expected = run("generate", *models.pair, "-n", 40, "--temp", 0.8, "--seed", 1, "--json", "Hello").json
    monkeypatch.setattr(signal, "signal", lambda *arguments: pytest.fail("it set a signal handler"))
    with load(models.target, draft=models.draft, threads=1) as model:
        result = model.generate("Hello", max_tokens=40, temp=0.8, seed=1)
        pieces = list(model.stream([{"role": "user", "content": "Hello"}], max_tokens=40, temp=0.8, seed=1))
    monkeypatch.undo()
    assert (result.text, result.token_ids) == (expected["text"], expected["token_ids"])
    assert "".join(piece.text for piece in pieces) == result.text and pieces[-1].finish_reason == "length"
    assert capfd.readouterr() == ("", "")


def test_calls_from_several_threads_wait_their_turn(model):
    prompts = [letters(50, seed) for seed in range(12)]
    expected = [model.generate(prompt).text for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert [result.text for result in pool.map(model.generate, prompts)] == expected


def test_a_call_during_the_same_threads_stream_fails_and_a_dropped_stream_frees_the_model(model):
    expected = model.generate("Hello").text
    for _ in model.stream("Other"):
        with pytest.raises(UsageError, match="stream of this model open"):
            model.generate("Hello")
        break
    assert model.generate("Hello").text == expected


def test_a_thread_may_outlive_the_main_one_and_a_forked_child_may_load(models):
    script = f"""
import os, threading, specdec_cli
def ask():
    with specdec_cli.load({str(models.target)!r}, threads=1) as model:
        print(model.generate("Hi", grammar='root ::= "ok"').text, flush=True)
ask()
if not os.fork():
    ask(), os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), ask())).start()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=100).stdout == b"ok\n" * 3


def test_a_stream_that_waits_for_its_turn_can_be_cancelled(model):
    waiting, running = model.stream("Hello"), model.stream("Other")
    next(running)
    with ThreadPoolExecutor(1) as pool:
        pieces = pool.submit(list, waiting)
        waiting.cancel()
        assert pieces.result(timeout=60) == []


def test_a_closed_model_raises(model):
    stream = model.stream("Hello")
    next(stream)
    model.close()
    for call in (lambda: next(stream), lambda: model.generate("Hello"), lambda: model.tokenize("Hello")):
        with pytest.raises(UsageError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("prompt", "options", "phrase"),
    [
        ("Hi", {"temp": "hot"}, '"temp" must be'),
        ("Hi", {"temperature": 1}, 'Did you mean "temp"'),
        ("Hi", {"ctx_size": 10}, "Pass it to load"),
        ("Hi", {"raw": True, "system": "Be brief"}, "raw=True uses no chat template, so no system."),
        ("Hi", {"schema": {"type": "object"}, "stop": "}"}, "Drop stop,"),
        ("Hi", {"logit_bias": {999: 1}}, "logit_bias"),
        ("Hi", {"logprobs": 21}, "logprobs"),
        (None, {}, '"messages" must be a list'),
        ([{"role": "robot", "content": "Hi"}], {}, r"messages\[0\]"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "Only text"),
    ],
)
def test_errors_name_arguments(model, prompt, options, phrase):
    with pytest.raises(UsageError, match=phrase):
        model.stream(prompt, **options)


def test_errors_of_loading_name_arguments_too(models):
    with pytest.raises(UsageError, match=r'strategy="fixed" needs a draft model. Pass draft, or use strategy="lookup"'):
        load(models.target, strategy="fixed")
    with load(models.target, ctx_size=10, threads=1) as model, pytest.raises(PromptTooLong, match="ctx_size=280"):
        model.generate("Hello")


def test_bias_logprobs_and_a_prediction(model):
    assert model.generate("Hello", logit_bias={model.tokenize("z")[0]: 100}, max_tokens=3).text == "zzz"
    result = model.generate("Hello", logprobs=5)
    assert (
        [one.token_id for one in result.logprobs]
        == [one.top[0].token_id for one in result.logprobs]
        == result.token_ids
    )
    assert all(0.2 < sum(math.exp(other.logprob) for other in one.top) <= 1.0001 for one in result.logprobs)
    predicted = model.generate("Hello", prediction=result.text + "\t\t\t", logprobs=5)
    assert predicted.logprobs == result.logprobs
    assert (predicted.stats.accepted_prediction_tokens, predicted.stats.rejected_prediction_tokens) == (24, 3)


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_other_conversations_wait_in_memory_and_change_no_bit(tiny, architecture, kernels):
    options = {"threads": 1, "kernels": kernels, "max_tokens": 30, "strategy": "tree"}
    options["draft"] = tiny(architecture, noise=DRAFT_NOISE)
    chats = [[{"role": "user", "content": letters(300, seed)}] for seed in range(3)]
    with load(tiny(architecture), cache_ram=64, **options) as model:
        for turn in range(3):
            for messages in chats:
                result = model.generate(messages, logprobs=0)
                with load(tiny(architecture), **options) as fresh:
                    assert result.logprobs == fresh.generate(messages, logprobs=0).logprobs
                assert result.stats.cached_tokens >= 256 * bool(turn)
                messages += [result.message, {"role": "user", "content": "Go on"}]


def test_the_options_are_all_typed_and_the_import_is_light():
    assert set(REQUEST_KEYS) <= Options.__annotations__.keys()
    assert all(getattr(specdec_cli, name).__name__ == name for name in specdec_cli.__all__)
    script = "import sys, specdec_cli.cli.app; sys.exit(bool({'numpy', 'starlette'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_examples_in_the_manual_run(tmp_path, monkeypatch, tiny, capsys):
    write_model(tmp_path / "target.gguf", template=FAMILIES["qwen"].template, ends=True)
    write_model(tmp_path / "draft.gguf", noise=DRAFT_NOISE)
    (tmp_path / "app.py").write_text("def load(): pass\n")
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    monkeypatch.chdir(tmp_path)
    examples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    for example in examples:
        exec(example, names)
    assert len(examples) >= 4 and capsys.readouterr().out
    assert [name for name in Options.__annotations__ if f"`{name}`" not in page] == []
