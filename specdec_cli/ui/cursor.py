"""Predicts where text leaves a terminal's cursor.

Terminals disagree about the width of some characters, so the answer is a set of possible columns.
"""

import unicodedata
from functools import lru_cache
from typing import NamedTuple

_JOINER = "\u200d"
_TAB_STOP = 8
_MOST_COLUMNS = 8  # Beyond this many possibilities, the cursor counts as lost.


class Cursor(NamedTuple):
    width: int
    # `width` itself means that the next character will wrap. Empty means lost, until the next newline.
    columns: frozenset[int] = frozenset({0})
    row: int = 0  # Goes up whenever the cursor may have left its row.
    joined: bool = False

    @property
    def can_move(self) -> bool:
        """Moving away and back forgets a pending wrap, and the next character would overwrite the last."""
        return bool(self.columns) and self.width not in self.columns

    def resized(self, width: int) -> Cursor:
        """Some terminals rewrap their text and some do not."""
        return self._replace(width=width, columns=self.columns if self.columns == {0} else frozenset())

    def after(self, text: str) -> Cursor:
        """`text` holds no control character but newline and tab."""
        width, columns, row, joined = self
        if "\n" in text:
            columns, row, joined = frozenset({0}), row + 1, False
            text = text.rpartition("\n")[2]
        if text.isascii() and "\t" not in text and columns and max(columns) + len(text) <= width:
            return Cursor(width, frozenset(column + len(text) for column in columns), row, joined and not text)
        for character in text:
            reached: set[int] = set()
            for column in columns:
                if character == "\t":
                    reached |= {min(column + _TAB_STOP - column % _TAB_STOP, width - 1)} | ({column} & {width})
                    continue
                for cells in (0, *_cells(character)) if joined else _cells(character):
                    if column + cells <= width:
                        reached.add(column + cells)
                        continue
                    row += 1
                    reached.add(cells)
                    if column < width:  # Most terminals wrap a wide character early, but a few squeeze it in.
                        reached.add(width)
            columns = frozenset(reached if len(reached) <= _MOST_COLUMNS else ())
            joined = character == _JOINER
        return Cursor(width, columns, row, joined)


@lru_cache(maxsize=4096)
def _cells(character: str) -> tuple[int, ...]:
    """Every width that a terminal may give this character."""
    category = unicodedata.category(character)
    # Newer than Python's tables, private, half of a flag, or a skin tone.
    if (
        category in ("Cn", "Co")
        or "\U0001f1e6" <= character <= "\U0001f1ff"
        or "\U0001f3fb" <= character <= "\U0001f3ff"
    ):
        return (0, 1, 2)
    # Spacing marks, invisible formatting, the selector that widens an emoji, and the tail of a Hangul syllable.
    if category in ("Mc", "Cf", "Zl", "Zp") or character == "\ufe0f" or "\u1160" <= character <= "\u11ff":
        return (0, 1)
    if category in ("Mn", "Me"):
        return (0,)
    return (2,) if unicodedata.east_asian_width(character) in "WF" else (1,)
