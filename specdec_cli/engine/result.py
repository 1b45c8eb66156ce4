"""What comes of a request: a piece for each round, and the result that gathers them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specdec_cli.decoding.output import FinishReason, Span
from specdec_cli.decoding.stats import Stats
from specdec_cli.text.tools.calls import ToolCall


@dataclass(frozen=True)
class Logprob:
    """By the model's own distribution, before penalties, filters, a grammar and the temperature."""

    token_id: int
    bytes: bytes
    logprob: float
    top: Sequence[Logprob] = ()  # The likeliest tokens at this position, best first.

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class Piece:
    """What one pass of the target added."""

    token_ids: list[int]
    spans: list[Span]  # The text, by who guessed it.
    stats: Stats  # Of the whole run so far.
    draft_depth: int = 0
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Logprob] = ()
    finish_reason: FinishReason | None = None  # Only the last piece has one.
    error: str | None = None  # Why the answer is cut short, missing or invalid, with the remedy.
    is_invalid: bool = False  # It is complete, and breaks a rule that could not be enforced while decoding.
    stop_string: bool = False  # One of the stop strings ended it.

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans if not span.thinking)

    @property
    def thinking(self) -> str:
        return "".join(span.text for span in self.spans if span.thinking)


@dataclass
class Result:
    text: str = ""
    thinking: str = ""
    token_ids: list[int] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None
    is_invalid: bool = False
    stop_string: bool = False
    stats: Stats = field(default_factory=Stats)

    def add(self, piece: Piece) -> None:
        self.text += piece.text
        self.thinking += piece.thinking
        self.token_ids += piece.token_ids
        self.logprobs += piece.logprobs
        for call in piece.tool_calls:
            is_begun = call.index < len(self.tool_calls)
            self.tool_calls.append(self.tool_calls.pop().extended(call.arguments) if is_begun else call)
        self.finish_reason, self.stats = piece.finish_reason, piece.stats
        self.error, self.is_invalid, self.stop_string = piece.error, piece.is_invalid, piece.stop_string

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's form, to add to the conversation."""
        extra = {"reasoning_content": self.thinking, "tool_calls": [call.as_json() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extra.items() if value}

    def as_json(self) -> dict[str, Any]:
        record = {"text": self.text, "thinking": self.thinking, "token_ids": self.token_ids}
        calls = {"tool_calls": self.message["tool_calls"]} if self.tool_calls else {}
        return {**record, **calls, "finish_reason": self.finish_reason, "stats": self.stats.as_json()}
