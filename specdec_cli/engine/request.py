"""One job for the engine, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from specdec_cli.config.options import Settings
from specdec_cli.decoding.loop import Round
from specdec_cli.decoding.stats import Stats
from specdec_cli.errors import UsageError
from specdec_cli.text.answer import FinishReason

if TYPE_CHECKING:
    from specdec_cli.text.schema import Schema


class Gbnf(NamedTuple):
    text: str
    origin: str  # The file that it came from.


Grammar: TypeAlias = "Gbnf | Schema"


@dataclass(frozen=True)
class Request:
    settings: Settings
    turns: Sequence[str]  # The user's and the model's in turn, beginning and ending with the user's.
    prediction: str = ""
    grammar: "Grammar | None" = None

    def __post_init__(self) -> None:
        if self.grammar and self.settings.stop:
            raise UsageError("A stop string would cut the document short. Drop --stop, or the schema or grammar.")


@dataclass
class Result:
    """Gathers a run's rounds."""

    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stats: Stats = field(default_factory=Stats)
    fits_grammar: bool = False
    _answer: list[str] = field(default_factory=list)
    _thinking: list[str] = field(default_factory=list)

    def add(self, round: Round) -> None:
        self.token_ids += round.tokens
        self.finish_reason, self.stats = round.finish_reason, round.stats
        self.fits_grammar = round.fits_grammar
        for span in round.spans:
            (self._thinking if span.thinking else self._answer).append(span.text)

    @property
    def text(self) -> str:
        return "".join(self._answer)

    def as_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "thinking": "".join(self._thinking),
            "token_ids": self.token_ids,
            "finish_reason": self.finish_reason,
            "stats": self.stats.as_json(),
        }

    def why_incomplete(self, request: Request) -> str | None:
        """Reaching -n is no failure, unless it leaves half a document. A finished one must be valid."""
        if self.finish_reason == "context":
            tokens = self.stats.prompt_tokens + self.stats.generated_tokens
            return f"The context is full at {tokens:,} tokens, so the answer is cut short. Raise -c, or say less."
        if self.finish_reason == "length" and request.grammar and not self.fits_grammar:
            return f"-n cut the output short, so it does not satisfy {request.grammar.origin}. Raise -n."
        schema = None if isinstance(request.grammar, Gbnf) else request.grammar
        if schema and (violation := schema.violation(self.text)):
            return (
                f"The answer does not satisfy {schema.origin}: {violation}. "
                "State that rule in the prompt, or try again with --temp 0.7."
            )
        return None
