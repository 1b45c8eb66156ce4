"""A second try, for an edit of one word. A small model that is copying a file often copies that word too."""

import re
from collections.abc import Callable
from difflib import SequenceMatcher

from specdec_cli.editing.instruction import is_about_spelling, sole_rename
from specdec_cli.editing.prompt import FENCE

LEAST_LIKENESS = 0.8  # Of a misspelt word to its correction.
Complete = Callable[[str, list[str]], str]  # The model's words after this beginning of its answer, up to a stop string.


def find_swap(text: str, instruction: str, complete: Complete) -> tuple[str, str] | None:
    """A word of the text, and the one that can take its place throughout."""
    if names := sole_rename(instruction):
        # After a dot it may be another object's, and only a reader of the code can tell.
        is_doubtful = re.search(rf"(?<!self)(?<!this)\.{names[0]}\b", text)
        return names if _count(names[0], text) and not (is_doubtful or _count(names[1], text)) else None
    if not is_about_spelling(instruction):
        return None
    old = complete(start := 'I will replace "', ['"', "\n"])
    if _count(old, instruction) and (swap := _correction(text, old, complete(f'{start}{old}" with "', ['"', "\n"]))):
        return swap
    old = complete(start := f"The line to change is:\n\n{FENCE}\n", ["\n"])
    return _correction(text, old, complete(f"{start}{old}\n{FENCE}\n\nThe corrected line is:\n\n{FENCE}\n", ["\n"]))


def _correction(text: str, old: str, new: str) -> tuple[str, str] | None:
    """If the two differ in a few letters of one word, which the text has just once."""
    before, after = re.findall(r"\w+", old), re.findall(r"\w+", new)
    changes = [pair for pair in zip(before, after, strict=False) if pair[0] != pair[1]]
    if len(before) != len(after) or len(changes) != 1:
        return None
    wrong, right = changes[0]
    is_close = (wrong + right).isalpha() and SequenceMatcher(None, wrong, right).ratio() >= LEAST_LIKENESS
    return (wrong, right) if is_close and _count(wrong, text) == 1 else None


def _count(word: str, text: str) -> int:
    return len(re.findall(rf"\b{re.escape(word)}\b", text)) if word else 0
