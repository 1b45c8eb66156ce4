"""What the engine is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from specdec_cli.config.options import DraftOptions, RequestOptions, Settings
from specdec_cli.errors import UsageError
from specdec_cli.text.messages import Message
from specdec_cli.text.tools.definitions import Tools

if TYPE_CHECKING:
    from specdec_cli.text.schema import Schema


class Gbnf(NamedTuple):
    text: str
    origin: str  # What messages call it, such as its file.


type Grammar = "Gbnf | Schema"


@dataclass(frozen=True)
class Request:
    options: RequestOptions
    messages: Sequence[Message]
    prediction: str = ""
    answer_start: str = ""  # Put in the model's mouth. The output carries on from it, with no thinking.
    grammar: Grammar | None = None
    tools: Tools | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # How many alternatives to list for each token.
    notices: Sequence[str] = ()  # From reading it.
    drafting: DraftOptions | None = None  # One of the variants that the engine was loaded for. By default, the first.

    def __post_init__(self) -> None:
        self.options.check_request(has_grammar=bool(self.grammar))
        if self.tools and (self.grammar or self.options.raw):
            raise UsageError('Tools cannot go with a schema, a grammar or a raw prompt. Set "tool_choice" to "none".')

    @classmethod
    def of_text(cls, settings: Settings, text: str, **fields: Any) -> Request:
        """One user message, run as these settings say."""
        return cls(settings, [{"role": "user", "content": text}], drafting=settings, **fields)
