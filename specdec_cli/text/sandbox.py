"""Renders Jinja templates in a child process, within limits on time, memory and length."""

import atexit
import json
import os
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specdec_cli.system.processes import python_command

MAX_SECONDS = 4
MAX_MEGABYTES = 400
OWN_CHARACTERS = 2**20  # What a template may add to twice the text that it is given.

_LIMITS = {
    "other": "the process that ran it crashed or was killed",
    "time": f"it ran for over {MAX_SECONDS} s",
    "memory": f"it took over {MAX_MEGABYTES} MB of memory",
    "length": f"it wrote over {OWN_CHARACTERS:,} characters of its own",
}


class TemplateError(Exception):
    """The template raised an error, or is not valid Jinja."""


class LimitExceeded(Exception):
    pass


class Sandbox:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._worker: subprocess.Popen[bytes] | None = None
        self._process = os.getpid()
        atexit.register(self.stop)

    def start(self) -> subprocess.Popen[bytes]:
        """Returns at once. Called early, it hides the child's start behind other work."""
        with self._lock:
            if self._worker is None or self._process != os.getpid() or self._worker.poll() is not None:
                self.stop()
                self._worker = subprocess.Popen(
                    python_command("specdec_cli.text.template_worker", "serve", MAX_SECONDS, MAX_MEGABYTES * 10**6),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is ours to handle.
                )
            return self._worker

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        is_ours, self._process = self._process == os.getpid(), os.getpid()  # After a fork, it is the parent's.
        if worker and is_ours:
            with suppress(OSError), worker:
                worker.kill()

    def render(self, source: str, variables: Mapping[str, Any]) -> str:
        max_characters = 2 * len(json.dumps(variables)) + OWN_CHARACTERS
        answer = self._ask(json.dumps([source, variables, max_characters]).encode() + b"\n")
        if "exceeded" in answer:
            raise LimitExceeded(_LIMITS[answer["exceeded"]])
        if "error" in answer:
            raise TemplateError(answer["error"])
        return answer["text"]

    def _ask(self, question: bytes) -> dict[str, str]:
        with self._lock:
            worker, line, started = self.start(), b"", time.monotonic()
            assert worker.stdin and worker.stdout
            try:
                with suppress(BrokenPipeError):
                    worker.stdin.write(question)
                    worker.stdin.flush()
                    line = worker.stdout.readline()
            finally:
                if not line:  # Also after Ctrl-C, or the next question would get this one's answer.
                    self.stop()
        if line:
            return dict(json.loads(line))
        return {"exceeded": "time" if time.monotonic() - started >= MAX_SECONDS else "other"}


SANDBOX = Sandbox()
