"""llama.cpp's own server as an arm: started on loopback with the same files, given the same tokens, always stopped."""

import ctypes
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException
from itertools import pairwise
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NamedTuple

import psutil

from specdec_cli.drafting.drafter import LoadedDraft
from specdec_cli.engine import SAMPLER_SETTINGS
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.placement import threads
from specdec_cli.measure.bench.arms import distinct_names
from specdec_cli.measure.bench.runs import EngineRunner, Job, Run

LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1


class Course(NamedTuple):
    """What a server shares with specdec's arms."""

    baseline: EngineRunner  # Supplies the target, the prompt's tokens and the sampler.
    draft: LoadedDraft | None
    context: int
    reuses_prompts: bool
    seconds_left: Callable[[], float]


@dataclass
class Peer:
    name: str
    _port: int
    _key: str
    _course: Course

    def run(self, job: Job) -> Run:
        baseline = self._course.baseline
        request, _, prompt, rule = baseline.engine.prepare(baseline.request(job))
        sampler = rule.sampler
        body = {key: getattr(sampler, key) for key in SAMPLER_SETTINGS if key != "temp"} | {
            "prompt": prompt.tokens,
            "n_predict": job.max_tokens,
            "temperature": sampler.temp,
            "seed": job.seed % (2**32 - 1),
            "repeat_last_n": min(sampler.repeat_last_n, self._course.context),  # It allocates that many.
            "stop": request.options.stop,
            "cache_prompt": self._course.reuses_prompts,
            "return_tokens": True,
        }
        started = perf_counter()
        try:
            reply = self.ask("/completion", body)
            job_seconds, tokens, timings = perf_counter() - started, reply["tokens"], reply["timings"]
            decode_seconds, accepted = timings["predicted_ms"] / 1000, timings.get("draft_n_accepted", 0)
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            baseline.check()  # The request's time limit is the budget.
            raise SpecdecError(f"{self.name} gave no answer ({error}). Check its arguments and its version.") from None
        first_token_seconds, drafted = job_seconds - decode_seconds, timings.get("draft_n", 0)
        return Run(tokens, decode_seconds, first_token_seconds, job_seconds, drafted, accepted, len(tokens) - accepted)

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        timeout = max(0.01, self._course.seconds_left())
        with closing(HTTPConnection(LOOPBACK, self._port, timeout=timeout)) as connection:
            headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise HTTPException(f"status {response.status}: {response.read(200).decode(errors='replace')}")
            return json.load(response)


def start_peers(program: Path, more_arguments: Sequence[str], course: Course) -> Iterator[AbstractContextManager[Peer]]:
    """Its plain decoding, its default way to draft with what there is, and one server for each of `more_arguments`."""
    draft = course.draft
    kind = draft.llama_server_type if draft else "ngram-simple"
    # A peer serves one client, so under --rpc each server needs arguments that name its own.
    usual = () if course.baseline.arm.settings.rpc else ("", f"--spec-type {kind}")
    arms = list(dict.fromkeys(tuple(shlex.split(text)) for text in (*usual, *more_arguments)))
    # Without folders, because a report gets pasted in public.
    names = distinct_names([" ".join(Path(word).name for word in words) or "plain" for words in arms])
    for name, words in zip(names, arms, strict=True):
        yield _start(f"llama-server {name}", [str(program), *_shared_arguments(course, words), *words], course)


def _shared_arguments(course: Course, own: Sequence[str]) -> list[str]:
    """Threads and layers are passed on only if the user chose them. Otherwise the server makes its own choices."""

    def layers(count: int | None) -> int | str | None:
        return "all" if count == -1 else count

    settings, target, draft = course.baseline.arm.settings, course.baseline.engine.target.weights, course.draft
    flags: dict[str, Any] = {"-m": target.header.path, "-c": course.context, "-np": 1, "--cache-ram": 0}
    flags |= {"-ctk": settings.cache_type_k, "-ctv": settings.cache_type_v, "-ngl": layers(settings.gpu_layers)}
    # The server knows nothing of an affinity mask or a quota, and one thread too many would cripple it.
    if settings.threads or threads.usable_cpus() < (os.cpu_count() or 1):
        flags["-t"] = target.placement.threads
    flags["-ot"] = ",".join(map("=".join, settings.override_tensor)) or None
    flags["-ncmoe"] = target.header.layers if settings.cpu_moe else settings.n_cpu_moe or None
    if any("draft-" in kinds for flag, kinds in pairwise(own) if flag == "--spec-type"):
        flags |= {"-ctkd": settings.cache_type_k, "-ctvd": settings.cache_type_v}
        if draft and draft.weights is not target:
            asked = settings.gpu_layers if settings.gpu_layers_draft is None else settings.gpu_layers_draft
            flags |= {"-md": draft.weights.header.path, "-ngld": layers(asked)}
    return [str(word) for flag, value in flags.items() if value is not None for word in (flag, value)]


@contextmanager
def _start(name: str, command: Sequence[str], course: Course) -> Iterator[Peer]:
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", LOOPBACK, "--port", str(port)]
    # LLAMA_ARG_* would change the race unseen. The key keeps other users of this machine out.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    secret = environment["LLAMA_API_KEY"] = secrets.token_hex(16)
    peer = Peer(name, port, secret, course)
    with tempfile.TemporaryFile() as log, _running(command, environment, log.fileno()) as process:
        while process.poll() is None:
            course.baseline.check()
            with suppress(OSError, HTTPException, ValueError):
                peer.ask("/health")
                break
            sleep(0.05)
        else:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines() or [f"status {process.returncode}"]
            reason = next((line for line in lines if "error" in line.lower()), lines[-1])
            raise SpecdecError(f"{peer.name} did not start ({reason.strip()}). Check its arguments and its version.")
        yield peer


@contextmanager
def _running(command: Sequence[str], environment: dict[str, str], log: int) -> Iterator[subprocess.Popen[bytes]]:
    die_with_us = None
    if sys.platform == "linux":  # There, even kill -9 takes the server along.
        die_with_us = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is ours to handle.
            preexec_fn=die_with_us,
        )
    except OSError as error:
        raise SpecdecError(f"Cannot run {command[0]} ({error.strerror}). Give the path of llama-server.") from None
    try:
        yield process
    finally:
        _kill_with_children(process.pid)  # The path may be a script that starts the server.
        process.wait()


def _kill_with_children(pid: int) -> None:
    with suppress(ProcessLookupError, psutil.NoSuchProcess):
        if sys.platform == "win32":
            for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
                process.kill()
        else:
            os.killpg(pid, signal.SIGKILL)
