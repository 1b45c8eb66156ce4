"""Reads a command line as llama.cpp's users write it, before the parser sees it."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from specdec_cli.config.values import OFF_WORDS, ON_WORDS
from specdec_cli.errors import UsageError

# llama.cpp's other names for the flags that we share. They stay out of --help.
ALIASES = {
    "--model": ("-hfr", "--hf-repo"),
    "--model-draft": ("--spec-draft-model", "--spec-draft-hf", "-hfrd", "--hf-repo-draft"),
    "--system": ("--system-prompt",),
    "--reasoning": ("-rea",),
    "--max-tokens": ("--n-predict",),
    "--stop": ("-r", "--reverse-prompt"),
    "--temp": ("--temperature",),
    "--seed": ("-s",),
    "--draft-max": ("--spec-draft-n-max",),
    "--gpu-layers": ("--n-gpu-layers",),
    "--gpu-layers-draft": ("--n-gpu-layers-draft", "--spec-draft-ngl"),
    "--schema": ("-jf", "--json-schema-file"),
    "--color": ("-co",),
}
_OURS = {alias: flag for flag, aliases in ALIASES.items() for alias in aliases}
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def respell(words: Sequence[str], takes_value: Mapping[str, bool]) -> Iterator[str]:
    """`takes_value` has every flag of the command."""
    remaining = list(reversed(words))
    while remaining and remaining[-1] != "--":
        word = remaining.pop()
        written, equals, value = word.partition("=")
        flag = written.replace("_", "-") if written.startswith("--") else written
        flag = _OURS[flag] if _OURS.get(flag) in takes_value else flag
        if flag not in takes_value:
            _refuse_if_misread(written, takes_value)
            yield word
        elif flag == "--color" and (equals or (remaining and remaining[-1] in (*ON_WORDS, *OFF_WORDS, "auto"))):
            if (value or remaining.pop()) not in OFF_WORDS:  # Colour only ever goes to a terminal, as `auto` asks.
                yield flag
        else:
            yield flag + equals + value
            if takes_value[flag] and not equals and remaining:
                yield remaining.pop()
    yield from reversed(remaining)


def _refuse_if_misread(word: str, takes_value: Mapping[str, bool]) -> None:
    """The parser would read -fa as -f a."""
    if re.fullmatch(r"-[a-z][a-z-]+\d*", word):
        close = difflib.get_close_matches(f"-{word}", takes_value, n=1, cutoff=0.85)
        raise UsageError(f"There is no flag {word}. " + (f"Did you mean {close[0]}?" if close else "See --help."))


def unescape(text: str) -> str:
    r"""llama.cpp's escapes: \n, \r, \t, \', \", \\ and \xHH. Any other backslash stays."""

    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[2].decode()) if escape[2] else _ESCAPES.get(escape[1], escape[1])

    return os.fsdecode(re.sub(rb"""\\(?:([nrt'"\\])|x([0-9A-Fa-f]{2}))""", byte, os.fsencode(text)))
