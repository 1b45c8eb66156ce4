"""A file's text as the model sees it, and new text in that file's own encoding and line ends."""

import codecs
import difflib
import re
from collections import Counter
from dataclasses import dataclass

from specdec_cli.system.inputs import decode_text

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_LINE_END = re.compile("\r\n|\r|\n")


@dataclass(frozen=True)
class Document:
    data: bytes
    text: str  # With LF, and without the line ends before and after it, which a model does not reliably copy.

    @classmethod
    def read(cls, data: bytes, name: str) -> Document:
        return cls(data, decode_text(data, name).strip("\n"))

    def with_text(self, text: str) -> bytes:
        """A line that has not changed keeps its own end, and a new one gets the commonest."""
        mark = next((mark for mark in _MARKS if self.data.startswith(mark)), b"")
        encoding = _MARKS.get(mark, "utf-8")
        whole = self.data[len(mark) :].decode(encoding)
        body = whole.strip("\r\n")
        before, _, after = whole.partition(body)
        usual = next(iter(Counter(_LINE_END.findall(whole)).most_common(1)), ("\n",))[0]
        old_ends, lines = _LINE_END.findall(body), text.strip("\n").split("\n")
        ends = [usual] * len(lines)
        for old, new, size in difflib.SequenceMatcher(None, _LINE_END.split(body), lines, False).get_matching_blocks():
            ends[new : new + size] = [*old_ends[old : old + size], usual][:size]
        ends[-1] = after
        return mark + (before + "".join(line + end for line, end in zip(lines, ends, strict=True))).encode(encoding)
