"""What the loop needs from whatever turns its tokens into text."""

from typing import Literal, NamedTuple, Protocol

from specdec_cli.decoding.tree import Source

FinishReason = Literal["stop", "length", "context", "tool_calls"]


class Span(NamedTuple):
    text: str
    source: Source
    thinking: bool = False


class Output(Protocol):
    finish_reason: FinishReason | None
    tokens_left: int

    def add(self, token: int, source: Source) -> list[Span]:
        """Take the next token, and return the text that is now safe to show."""
