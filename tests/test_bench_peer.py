"""Racing a llama-server, played by a script."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from specdec_cli.engine import Engine, Request
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.placement import threads
from specdec_cli.measure.bench.arms import Choices
from specdec_cli.reporting import Reporter
from tests.racing import CASES, by_name, race
from tests.running import COMMAND, settings_for
from tests.tiny_models import DRAFT_NOISE, write_model


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    draft = write_model(folder / "draft.gguf", noise=DRAFT_NOISE)
    return settings_for(write_model(folder / "target.gguf"), model_draft=draft, max_tokens=8, temp=0.5, top_k=9)


class Servers:
    def __init__(self, folder):
        self.program, self.logs = folder / "llama-server", folder / "logs"
        self.logs.mkdir()
        script = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("mock_server.py"))])
        self.program.write_text(f'#!/bin/sh\nexec {script} "$@"\n')
        self.program.chmod(0o755)

    def given(self):
        return [list(map(json.loads, path.read_text().splitlines())) for path in self.logs.iterdir()]

    def are_stopped(self):
        logs = list(self.logs.iterdir())
        assert len(logs) == 3
        return wait_for(lambda: not any(is_running(int(path.name)) for path in logs))


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def servers(tmp_path, monkeypatch):
    servers = Servers(tmp_path)
    monkeypatch.setenv("MOCK_SERVER_LOGS", str(servers.logs))
    return servers


def test_servers_get_the_same_files_threads_and_tokens(settings, servers, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_THREADS", "7")
    more = ["", "--spec-type ngram-cache -lcs /home/me/draft-grams.bin"]
    report = race(settings, Choices(["auto"]), server=servers.program, server_arguments=more)
    with Engine([settings], Reporter()) as engine:
        prompts = [engine.prepare(Request.of_text(settings, case.prompt)).prompt.tokens for case in CASES]

    assert servers.are_stopped()
    for start, _warm_up, *requests in servers.given():
        flags = dict(zip(start["arguments"][::2], start["arguments"][1::2], strict=True))
        assert (flags["-m"], flags["-t"], flags["--host"]) == (settings.model, "1", "127.0.0.1")
        assert flags.get("-md") == (settings.model_draft if flags.get("--spec-type") == "draft-simple" else None)
        assert start["environment"] == []
        assert [request["prompt"] for request in requests] == prompts
        same = {"n_predict": 8, "temperature": 0.5, "top_k": 9, "cache_prompt": False}
        assert all(same.items() <= request.items() for request in requests)
    arms = by_name(report)
    names = ["plain", "--spec-type draft-simple", "--spec-type ngram-cache -lcs draft-grams.bin"]
    assert list(arms["auto"]["against"]) == [f"llama-server {name}" for name in names]
    peer = arms["llama-server plain"]
    assert (peer["tokens_per_second"], peer["acceptance_rate"], peer["same_text"]) == (pytest.approx(10), 0.75, False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("--fail", r"did not start \(error: invalid argument: --fail\)"), ("--garbage", "--garbage gave no answer")],
)
def test_a_failure_is_explained_and_stops_every_server(settings, servers, arguments, words):
    with pytest.raises(SpecdecError, match=words):
        race(settings, Choices(["auto"]), server=servers.program, server_arguments=[arguments])
    assert servers.are_stopped()


def test_a_file_that_cannot_run_is_named(settings, servers):
    servers.program.write_bytes(b"\0\1")
    with pytest.raises(SpecdecError, match=r"Cannot run .*llama-server"):
        race(settings, Choices(["auto"]), server=servers.program)


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (signal.SIGINT, 130),
        (signal.SIGTERM, 143),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")),
    ],
)
def test_a_signal_stops_every_server(settings, servers, tmp_path, stop, status):
    arguments = ["bench", "-m", settings.model, "-t", "1", "-n", "8", "--json", "-q"]
    arguments += ["--llama-server", servers.program, "--server-args", "--hang-at 4"]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    ) as process:
        was_hanging = wait_for((tmp_path / "hanging").exists)
        process.send_signal(stop)
        out, errors = process.communicate(timeout=60)
    assert (was_hanging, process.returncode, errors) == (True, status, b"")
    assert servers.are_stopped()
    if stop == signal.SIGINT:
        assert (json.loads(out)["ended_by"], json.loads(out)["prompts"]) == ("interrupt", 2)


def test_servers_make_their_own_choices_and_allocate_no_more_history_than_the_context(settings, servers, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", threads.usable_cpus)
    changes = {"threads": None, "cache_type_k": "bf16", "repeat_penalty": 1.1, "repeat_last_n": 2**31 - 1}
    race(replace(settings, **changes), Choices(["auto"]), server=servers.program)
    for start, *requests in servers.given():
        flags = dict(zip(start["arguments"][::2], start["arguments"][1::2], strict=True))
        assert flags.keys().isdisjoint(["-t", "-ngl", "-ngld"])
        assert flags.get("-ctkd") == ("bf16" if "-md" in flags else None)
        assert {request["repeat_last_n"] for request in requests} == {int(flags["-c"])}
