"""Writes fixed text as Lark, for a vocabulary in which parts of it may be control tokens."""

import json
import re

from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.text.schema.patterns import escape
from specdec_cli.text.tools.formats import CALL_ID, CALL_ID_PATTERN

ANY_TEXT = "/(?s:.*)/"


class Literals:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.named_tokens: set[int] = set()
        self._vocabulary = vocabulary

    def symbols(self, text: str) -> list[str]:
        controls = self._vocabulary.control_tokens_in(text)
        self.named_tokens.update(controls.values())
        special = {spelling: f"<[{token}]>" for spelling, token in controls.items()} | {CALL_ID: f"/{CALL_ID_PATTERN}/"}
        parts = re.split(f"({'|'.join(map(re.escape, special))})", text)
        return [special.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part]

    def one_of(self, *texts: str) -> str:
        choices = [" ".join(self.symbols(text)) for text in texts if text]
        return f"({' | '.join(choices)}){'?' * ('' in texts)}" if choices else ""


def text_without(*texts: str, only_at_start: bool = False) -> str:
    """A terminal for any text that does not hold one of these."""
    forbidden = "|".join("".join(map(escape, text)) for text in texts)
    return f"/(?s:.+)/ & ~/{'' if only_at_start else '(?s:.*)'}({forbidden})(?s:.*)/"
