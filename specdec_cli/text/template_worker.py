"""The process in which chat templates run. It answers each line of JSON on stdin with one on stdout.

A template comes with a model file and is a stranger's program. Jinja's sandbox limits what it can reach, and this
process limits its time and memory. It imports little, so that it is ready before the model has loaded.
"""

import faulthandler
import json
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


@lru_cache(maxsize=4)
def _compile(source: str) -> Template:
    """In the dialect of Hugging Face's transformers, for which templates are written."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    functions = {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, functions)


def _answer(line: bytes) -> dict[str, Any]:
    try:
        source, variables, max_characters = json.loads(line)
        text = _compile(source).render(variables)
    except MemoryError:
        return {"exceeded": "memory"}
    except Exception as error:
        return {"error": str(error)[:500]}
    return {"text": text} if len(text) <= max_characters else {"exceeded": "length"}


def serve(max_seconds: float, max_bytes: int) -> None:
    if sys.platform != "win32":  # Windows has no such limit,
        import resource

        with suppress(ValueError):  # and macOS may refuse it.
            resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    for line in sys.stdin.buffer:
        faulthandler.dump_traceback_later(max_seconds, exit=True)  # Unlike a Python timer, it ends a native call too.
        answer = _answer(line)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)
