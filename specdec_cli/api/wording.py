"""Messages are written for the command line. This rewords one for a caller who passes arguments."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from specdec_cli.config.options import ACCEPT_RULES, KERNELS, PARSERS, STRATEGIES, flag_name
from specdec_cli.errors import SpecdecError

Reword = Callable[[str], str]

_ARGUMENTS = {flag_name(key): key for key in (*PARSERS, "profile", "schema")} | {
    "-m": "model",
    "-md": "draft",
    "--model-draft": "draft",
    "-n": "max_tokens",
    "-c": "ctx_size",
    "-t": "threads",
    "-ngl": "gpu_layers",
    "-ngld": "gpu_layers_draft",
    "-ctk": "cache_type_k",
    "-ctv": "cache_type_v",
    "--grammar-file": "grammar",
}
_SWITCHES = ("raw", "fast_math", "no_draft")
_WORDS = "|".join(map(re.escape, (*STRATEGIES, *ACCEPT_RULES, *KERNELS, "off")))
_FLAG = re.compile(
    rf"(?<![^ (])(?:generate )?(--?[a-z][a-z-]*)(?![\w/=])(?: (?:({_WORDS})\b|(\d+(?:\.\d+)?)|[A-Z]{{4,}}))?"
)


def in_arguments(message: str) -> str:
    def argument(match: re.Match[str]) -> str:
        flag, word, number = match.groups()
        if (name := _ARGUMENTS.get(flag)) is None:
            return match[0]
        value = f'"{word}"' if word else number or ("True" if name in _SWITCHES else "")
        return f"{name}={value}" if value else name

    return _FLAG.sub(argument, message)


@contextmanager
def rewording(reword: Reword) -> Iterator[None]:
    try:
        yield
    except SpecdecError as error:
        error.args = (reword(str(error)),)
        raise
