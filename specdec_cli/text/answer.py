"""Turns tokens into text one at a time and decides where the answer ends, so block boundaries cannot matter."""

import codecs
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby

from specdec_cli.decoding.model import Vocabulary
from specdec_cli.decoding.output import FinishReason, Span
from specdec_cli.decoding.tree import Source
from specdec_cli.text.stop_strings import StopStrings
from specdec_cli.text.thinking import Part, Thinking
from specdec_cli.text.tools.reader import CallReader


class Answer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: Sequence[str],
        max_tokens: int | None,
        context_room: int,
        thinking: Thinking | None = None,
        calls: CallReader | None = None,
    ) -> None:
        self.was_thinking = False  # Whether the latest token was part of the thinking or of its markers.
        self._calls = calls
        self.finish_reason: FinishReason | None = None
        self._vocabulary = vocabulary
        self._stop = StopStrings(stop)
        self._limit_reason: FinishReason = "context" if max_tokens is None or context_room < max_tokens else "length"
        self.tokens_left = min(context_room, max_tokens or context_room)
        self._decoder = _utf8_decoder()
        self._has_text = False
        self._has_thought = thinking is not None and thinking.phase == "inside"
        self._thinking = thinking
        self._thoughts = _Thoughts()
        self._sources: deque[Source] = deque()  # One for each byte that `_thinking` holds.

    def add(self, token: int, source: Source) -> list[Span]:
        """Take the next token, and return the text that is now safe to show."""
        self.tokens_left -= 1
        is_end = self._vocabulary.is_end(token)
        is_last = is_end or self.tokens_left == 0
        thoughts: list[Span] = []
        for (role, text), origin in self._classify(None if is_end else token, source, is_last):
            if role == "answer":
                decoded = self._decoder.decode(text)
                self._stop.add(self._calls.add(decoded) if self._calls else decoded, origin)
            elif role == "thought":
                thoughts += self._thoughts.add(text, origin)
        if self._thinking is not None and self._thinking.phase == "inside":
            self._has_thought = True
            thoughts += self._thoughts.release_space() if is_last else []
        self.was_thinking = self._has_thought and self._thinking is not None and self._thinking.phase != "answer"
        if self._calls and is_last:
            self._stop.add(self._calls.finish(), source)
        if self._is_stray_control_token(token):
            self._stop.add_control_token(self._vocabulary.spelling(token))
        spans = [Span(*piece) for piece in self._stop.release(is_last)]
        self._has_text |= any(span.text.strip() for span in spans)
        if self._stop.has_matched or is_last:
            self.finish_reason = "stop" if is_end or self._stop.has_matched else self._limit_reason
        return thoughts + spans

    @property
    def met_stop_string(self) -> bool:
        return self._stop.has_matched

    @property
    def only_thought(self) -> bool:
        """Whether the output ended with thinking and no answer. A stop string may leave an empty answer on purpose."""
        return bool(self.finish_reason) and self._has_thought and not (self._has_text or self._stop.has_matched)

    def _is_stray_control_token(self, token: int) -> bool:
        """One in the answer, which is not a marker of the thinking."""
        if self._vocabulary.piece(token):
            return False
        thinking = self._thinking
        return (
            thinking is None
            or thinking.phase == "answer"
            or (thinking.phase != "inside" and token not in thinking.markers.symbols)
        )

    def _classify(self, token: int | None, source: Source, is_last: bool) -> Iterator[tuple[Part, Source]]:
        """The text whose role is now known, each run with the source of the token that it came from."""
        piece = b"" if token is None else self._vocabulary.piece(token)
        if self._thinking is None or self._thinking.phase == "answer":
            yield Part("answer", piece), source
            return
        parts: list[Part] = []
        self._sources.extend([source] * len(piece))
        if token is not None:
            self._thinking, parts = self._thinking.step(token)
        if is_last:
            parts.append(self._thinking.held_part())
        labelled = [((role, self._sources.popleft()), byte) for role, text in parts for byte in text]
        for (role, origin), run in groupby(labelled, key=lambda item: item[0]):
            yield Part(role, bytes(byte for _, byte in run)), origin


class _Thoughts:
    """The text of the thinking, less the white space next to its markers."""

    def __init__(self) -> None:
        self._decoder = _utf8_decoder()
        self._has_begun = False
        self._space: list[Span] = []  # Shown only if more thinking follows.

    def add(self, data: bytes, source: Source) -> list[Span]:
        text = self._decoder.decode(data)
        text = text if self._has_begun else text.lstrip()
        spans = []
        if words := text.rstrip():
            self._has_begun = True
            spans = [*self.release_space(), Span(words, source, thinking=True)]
        if space := text[len(words) :]:
            self._space.append(Span(space, source, thinking=True))
        return spans

    def release_space(self) -> list[Span]:
        spans, self._space = self._space, []
        return spans


def _utf8_decoder() -> codecs.IncrementalDecoder:
    """Never flushed: half a character at the end is dropped, not shown as damage."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace")
