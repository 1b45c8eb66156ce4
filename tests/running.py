"""Runs specdec for the tests, in this process or as a user would. Tiny models gain nothing from two threads."""

import os
import subprocess
import sys

from specdec_cli.config.options import Settings
from specdec_cli.engine import Engine, Request, Result
from specdec_cli.reporting import Reporter

COMMAND = [sys.executable, "-c", "from specdec_cli.__main__ import main; main()"]


def settings_for(model, **values):
    paths = {key: str(value) for key, value in values.items() if isinstance(value, os.PathLike)}
    return Settings(model=str(model), **{"threads": 1} | values | paths)


def request_for(settings, turns, **fields):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return Request(settings, messages, drafting=settings, **fields)


def answer(engine, settings, *turns, **request):
    result = Result()
    for round in engine.run(request_for(settings, turns, **request)):
        result.add(round)
    return result


def generate(model, prompt, **values):
    settings = settings_for(model, **values)
    with Engine([settings], Reporter()) as engine:
        return answer(engine, settings, prompt)


def specdec(*arguments, stdin=b"", env=None, **options):
    """Output is bytes."""
    command, environment = [*COMMAND, *map(str, arguments)], os.environ | (env or {})
    return subprocess.run(command, input=stdin, capture_output=True, env=environment, timeout=300, **options)
