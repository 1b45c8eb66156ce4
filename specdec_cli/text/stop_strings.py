"""Ends an answer at a stop string, and holds back text that may turn out to begin one."""

from collections import deque
from collections.abc import Sequence

from specdec_cli.decoding.tree import Source


class StopStrings:
    """Its work in Python grows with the text that it releases, and not with the text that it holds."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.has_matched = False
        self._strings = strings
        self._held = ""
        self._pieces: deque[tuple[str, Source | None]] = deque()  # Of the held text. None marks a control token.

    def add(self, text: str, source: Source) -> None:
        self._hold(text, source)

    def add_control_token(self, spelling: str) -> None:
        """It is never shown, so it counts only if a stop string spells it whole."""
        if any(spelling in string for string in self._strings):
            self._hold(spelling, None)

    def release(self, is_last: bool) -> list[tuple[str, Source]]:
        """The text that is now safe to show."""
        starts = [start for string in self._strings if (start := self._held.find(string)) >= 0]
        self.has_matched = bool(starts)
        count = (
            min(starts) if starts else len(self._held) if is_last else start_of_partial_match(self._held, self._strings)
        )
        self._held, released = self._held[count:], []
        while count > 0:
            text, source = self._pieces.popleft()
            if text[count:]:
                self._pieces.appendleft((text[count:], source))
            if source:
                released.append((text[:count], source))
            count -= len(text)
        return released

    def _hold(self, text: str, source: Source | None) -> None:
        if text:
            self._held += text
            self._pieces.append((text, source))


def start_of_partial_match(text: str, strings: Sequence[str]) -> int:
    """Where the longest end of the text starts that is the beginning of one of the strings."""
    starts = (start for start in range(len(text)) for string in strings if string.startswith(text[start:]))
    return next(starts, len(text))
