"""The prompts that are measured: the built-in ones, or the user's."""

import random
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from specdec_cli.errors import UsageError
from specdec_cli.system.inputs import clean_text, read_json_lines

BUILT_IN = Path(__file__).with_name("suite.jsonl")
MAX_PROMPTS = 10_000


class Case(NamedTuple):
    line: int
    category: str
    prompt: str


def read_suite(path: Path = BUILT_IN) -> list[Case]:
    """The categories take turns, so that a run which the time budget ends early has still seen each."""
    by_category: dict[str, list[Case]] = defaultdict(list)
    for count, (number, line) in enumerate(read_json_lines(path, "prompts file")):
        if isinstance(line, UsageError):
            raise line
        if count == MAX_PROMPTS:
            raise UsageError(f"{path} has over {MAX_PROMPTS:,} prompts. Give a sample of them.")
        case = _case(line, number, f"prompts file {path}, line {number},")
        by_category[case.category].append(case)
    if not by_category:
        raise UsageError(f'{path} holds no prompts. Give lines such as {{"category": "chat", "prompt": "Hello"}}.')
    return [case for case in chain.from_iterable(zip_longest(*by_category.values())) if case]


def filler(sentences: int) -> str:
    """A log to fill a context with. It shares next to no wording with an answer, so lookup gains nothing from it."""
    pick = random.Random(0)
    vessels = ("trawler", "ferry", "barge", "tanker", "yacht", "tug", "dredger", "schooner")
    deeds = ("docked at", "sailed from", "anchored off", "refuelled at", "drifted past", "unloaded at")
    return " ".join(
        f"At {pick.randrange(24)}:{pick.randrange(60):02} a {pick.choice(vessels)} {pick.choice(deeds)} "
        f"pier {pick.randrange(1, 99)}."
        for _ in range(sentences)
    )


def _case(line: dict[str, Any], number: int, place: str) -> Case:
    turns, category = line.get("turns"), line.get("category") or "other"
    prompt = line.get("prompt", turns[0] if isinstance(turns, list) and turns else None)
    if not isinstance(prompt, str) or not prompt.strip():
        raise UsageError(f'{place} has no prompt. Give it as text in "prompt", or first in the list "turns".')
    if not isinstance(category, str):
        raise UsageError(f'{place} has a "category" that is not text. Put it in quotes.')
    return Case(number, " ".join(category.lower().split()) or "other", clean_text(prompt))
