"""Breaks text between words, where a terminal would break it in the middle of one."""

import re
import sys
import textwrap

from specdec_cli.ui.console import terminal_width
from specdec_cli.ui.cursor import Cursor

Styled = tuple[str, str]  # Printable text and its style.


def wrapped(note: str) -> str:
    """For stderr. A long path stays whole, so that it can be copied."""
    wrapper = textwrap.TextWrapper(terminal_width(sys.stderr), break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, note.split("\n")))


class WordWrapper:
    """It holds the latest word back until its length is known."""

    def __init__(self) -> None:
        self._line = ""  # What has been shown since the last line break.
        self._space: list[Styled] = []
        self._word: list[Styled] = []

    def add(self, text: str, style: str, width: int) -> list[Styled]:
        shown = []
        for part in re.findall(r"\n|[ \t]+|[^ \t\n]+", text):
            if not part.strip(" \t\n"):
                shown += self.flush(width) if self._word or part == "\n" else []
            if part == "\n":
                self._line = ""
                shown.append((part, style))
            else:
                (self._word if part.strip(" \t") else self._space).append((part, style))
                if sum(len(text) for text, _ in self._word) > width // 3:  # A script without spaces must not wait.
                    shown += self.flush(width)
        return shown

    def flush(self, width: int) -> list[Styled]:
        space, word, self._space, self._word = self._space, self._word, [], []
        text = "".join(text for text, _ in (*space, *word))
        start = Cursor(width).after(self._line)
        if self._line and space and word and Cursor(width).after(self._line + text).row > start.row:
            self._line = "".join(text for text, _ in word)
            return [("\n", ""), *word]
        self._line += text
        return [*space, *word]
