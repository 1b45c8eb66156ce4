"""Refuses an answer that cannot be the file that was asked for."""

import ast
import difflib
import json
import re
import tomllib
import warnings
from collections.abc import Callable
from pathlib import PurePath

from specdec_cli.editing.instruction import may_shorten, replace_word, sole_rename
from specdec_cli.errors import SpecdecError

_ELISION = re.compile(
    r"^\W*\.\.\.\W*$|^\W+.*\b(rest of (the )?(code|file)|remains? (the same|unchanged))\b", re.IGNORECASE | re.MULTILINE
)
_PARSERS: dict[str, Callable[[str], object]] = {".py": ast.parse, ".json": json.loads, ".toml": tomllib.loads}
LEAST_LOST_LINES = 4  # In the middle of a file, where a replacement may well be shorter than what it replaces.


def check_edit(name: str, old: str, new: str, instruction: str) -> None:
    if not new.strip():
        raise refusal("wrote an empty file", "Reword the instruction.")
    if new == old:
        raise refusal("copied the file as it was", "Quote the old text and the new, or try a larger model with -m.")
    if len(_ELISION.findall(new)) > len(_ELISION.findall(old)) and len(new) < len(old):
        raise refusal("left part of the file out")
    if not may_shorten(instruction) and (lost := _lost_lines(old, new)):
        raise refusal(
            f"left out {lost} line{'s' * (lost != 1)} of the file",
            'If that was meant, put "remove" in the instruction. If not, try a larger model with -m.',
        )
    if did_more_than_rename(old, new, instruction):
        raise refusal("changed more than the name")
    if new.count("\ufffd") > old.count("\ufffd"):
        raise refusal("garbled a character")
    if _parses(name, old) and not _parses(name, new):
        raise refusal(f"broke the syntax of {name}")


def did_more_than_rename(old: str, new: str, instruction: str) -> bool:
    """Which uses of the name were meant is left to the model."""
    names = sole_rename(instruction)
    return bool(names and replace_word(old, *names) != replace_word(new, *names))


def refusal(fault: str, remedy: str | None = None) -> SpecdecError:
    remedy = remedy or "Reword the instruction, or try a larger model with -m."
    return SpecdecError(f"The model {fault}, so nothing was changed. {remedy}")


def _lost_lines(old: str, new: str) -> int:
    """Small models often close the file early, or answer with the changed part alone. Moved lines are not lost."""
    before, after = ([line.strip() for line in text.split("\n") if line.strip()] for text in (old, new))
    if (lost := len(before) - len(after)) > 0 and len("".join(after)) < len("".join(before)):
        for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
            is_at_an_end = start == 0 or end == len(before)
            if (end - start) - (new_end - new_start) >= (1 if is_at_an_end else LEAST_LOST_LINES):
                return lost
    return 0


def _parses(name: str, text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            _PARSERS.get(PurePath(name).suffix.lower(), str)(text)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return False
    return True
