"""Drafting with the target's own head. Any draft gives the right text, so these compare the guesses."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from http.client import HTTPConnection

import numpy as np
import pytest

from specdec_cli.engine import Request
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.library import llama_cpp
from tests.bare_llama import BareModel
from tests.running import answer, generate, settings_for
from tests.tiny_zoo import BOTH_KERNELS, SAMPLERS, engine_for, letters, make_drafting_pay

SERVER = os.environ.get("SPECDEC_TEST_LLAMA_SERVER") or shutil.which("llama-server")
PROMPT = letters(40)


@pytest.fixture
def built_in(tiny):
    return tiny("qwen35", mtp="built-in")


@pytest.mark.parametrize("separate", [False, True])
def test_the_head_drafts_and_the_text_is_plain(tiny, built_in, separate):
    target = tiny("qwen35") if separate else built_in
    values = {"raw": True, "max_tokens": 64, "model_draft": tiny("qwen35", mtp="head-only") if separate else None}
    settings = settings_for(target, **values)
    with engine_for(settings) as engine:
        for sampler in SAMPLERS:
            plain = generate(target, letters(150), strategy="plain", **values, **sampler)
            for strategy in ("mtp", "auto", *(("fixed", "threshold", "tree", "staged") if separate else ())):
                result = answer(engine, replace(settings, strategy=strategy, **sampler), letters(150))
                assert result.token_ids == plain.token_ids and result.stats.draft_device == "CPU"
                assert strategy == "auto" or 0 < result.stats.accepted < result.stats.drafted


def test_auto_uses_a_head_that_pays(built_in, monkeypatch):
    settings = settings_for(built_in, raw=True, max_tokens=64)
    with engine_for(settings) as engine:
        make_drafting_pay(engine, monkeypatch)
        rounds = list(engine.run(Request.of_text(settings, PROMPT)))
        plain = answer(engine, replace(settings, strategy="plain"), PROMPT)
    assert [token for round in rounds for token in round.token_ids] == plain.token_ids
    assert any(span.source == "draft" for round in rounds for span in round.spans)


def test_the_head_follows_a_growing_context(built_in):
    results = [generate(built_in, PROMPT, raw=True, max_tokens=480, strategy=name) for name in ("plain", "mtp")]
    assert results[0].token_ids == results[1].token_ids and results[1].stats.accepted > 100


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_the_guesses_are_those_of_the_bare_binding(tiny, kernels):
    built_in = tiny("qwen35", mtp="built-in", weights="F32")  # Quantised inputs would magnify every rounding.
    settings = settings_for(built_in, raw=True, max_tokens=24, strategy="mtp", kernels=kernels)
    text, steps = list(PROMPT.encode()), []
    with engine_for(settings) as engine:
        engine.get_ready(settings)
        head = engine.drafts_for(settings)[0].head
        step = head.step

        def recording(token):
            steps.append((len(text), token, step(token).copy()))
            return steps[-1][2]

        head.step = recording
        for round in engine.run(Request.of_text(settings, PROMPT)):
            text += round.token_ids
    errors = []
    with BareModel(built_in) as target, BareModel(built_in, head_of=target) as bare:
        hidden, previous = target.hidden_rows(text), None
        llama_cpp.llama_set_embeddings_nextn(bare.context, True, False)
        for length, token, logits in steps:
            if length != previous:
                rows = bare.logits(text[:length], hidden[:length])
            else:
                own = np.ctypeslib.as_array(llama_cpp.llama_get_embeddings_nextn(bare.context), (len(rows), 64))
                rows = bare.feed([token], own[-1:].copy())
            errors.append(np.abs(rows[-1] - logits).max())
            previous = length
    assert len(errors) > 12 and max(errors) < 0.05


@contextmanager
def llama_server(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path, body=None):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return json.load(connection.getresponse())

    command = [SERVER, *arguments, "-t", 1, "-ngl", 0, "-np", 1, "-c", 512, "--host", "127.0.0.1", "--port", port]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None, "llama-server did not start"
                with suppress(ConnectionError):
                    if ask("/health").get("status") == "ok":
                        break
                time.sleep(0.05)
            yield ask
        finally:
            process.kill()


@pytest.mark.skipif(not SERVER, reason="needs llama-server on PATH or in SPECDEC_TEST_LLAMA_SERVER")
@pytest.mark.parametrize("depth", [1, 3])
def test_the_guesses_are_those_of_llama_server(built_in, depth):
    with llama_server("-m", built_in, "--spec-type", "draft-mtp", "--spec-draft-n-max", depth) as ask:
        for seed in range(3):
            prompt = letters(40, seed)
            ours = generate(built_in, prompt, raw=True, max_tokens=96, strategy="mtp", draft_max=depth)
            job = {"prompt": prompt, "n_predict": 96, "temperature": 0, "cache_prompt": False, "return_tokens": True}
            theirs = ask("/completion", job)
            assert ours.token_ids == theirs["tokens"]
            counts = theirs["timings"]["draft_n"], theirs["timings"]["draft_n_accepted"]
            assert (ours.stats.drafted, ours.stats.accepted) == counts
            assert 0 < ours.stats.accepted < ours.stats.drafted


def test_a_declared_head_that_is_missing(tiny):
    model = tiny("qwen35", mtp="declared")
    with pytest.raises(UsageError, match=r"declares an MTP head, but .* not in the file.*-md"):
        generate(model, PROMPT, strategy="mtp")
    (notice,) = generate(model, PROMPT, max_tokens=4).stats.notices
    assert "lookup alone" in notice
    with_head = generate(model, PROMPT, max_tokens=24, strategy="mtp", model_draft=tiny("qwen35", mtp="head-only"))
    assert with_head.stats.accepted > 0 and not with_head.stats.notices


@pytest.mark.parametrize("mtp", ["declared", "built-in"])
@pytest.mark.parametrize("strategy", ["plain", "lookup"])
def test_strategies_without_a_head_do_not_mention_it(tiny, mtp, strategy):
    stats = generate(tiny("qwen35", mtp=mtp), PROMPT, max_tokens=4, strategy=strategy).stats
    assert not stats.notices and stats.draft_device is None


def test_a_head_in_the_wrong_place(tiny):
    head = tiny("qwen35", mtp="head-only")
    with pytest.raises(SpecdecError, match="not a whole model"):
        generate(head, PROMPT)
    with pytest.raises(SpecdecError, match="MTP head of another model"):
        generate(tiny(), PROMPT, model_draft=head)
    with pytest.raises(UsageError, match="has no MTP head"):
        generate(tiny(), PROMPT, strategy="mtp")
