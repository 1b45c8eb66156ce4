"""From a request to what the loop starts with: the prompt's tokens, the sampler and the acceptance rule."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from specdec_cli.config.options import PARSERS, Settings
from specdec_cli.decoding.acceptance import MatchRule, RejectionRule, RelaxedRule
from specdec_cli.decoding.constraint import Guide, Pending
from specdec_cli.decoding.sampler import Sampler
from specdec_cli.engine.grammars import Grammars
from specdec_cli.engine.request import Request
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.llama.weights import Weights
from specdec_cli.system.inputs import read_text_file
from specdec_cli.text.chat_template import ChatTemplate, Message
from specdec_cli.text.thinking import Thinking, after_thinking

# The sampler settings that a GGUF can recommend, with their names there.
_RECOMMENDED = {
    "temp": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}
SAMPLER_SETTINGS = (*_RECOMMENDED, "presence_penalty", "frequency_penalty")


class PromptTooLong(SpecdecError):
    pass


class Prompt(NamedTuple):
    tokens: list[int]
    thinking: Thinking | None
    vocabulary: Vocabulary  # For the answer: it prints the control tokens that a grammar names.


class Prompter:
    def __init__(self, weights: Weights, settings: Settings, context_limit: int) -> None:
        self._weights = weights
        self._context_limit = context_limit
        self._origin = settings.chat_template_file or str(weights.header.path)
        self._source = weights.header.metadata.get("tokenizer.chat_template")
        if settings.chat_template_file:
            self._source = read_text_file(Path(settings.chat_template_file), "chat template")
            if not self._source.strip():
                raise UsageError(f"The chat template {self._origin} is empty. Check the path.")
        self._templates: dict[str, ChatTemplate] = {}
        self._grammars = Grammars(weights.vocabulary)

    def close(self) -> None:
        """Call it before the model is freed."""
        self._grammars.close()

    @property
    def has_template(self) -> bool:
        return bool(self._source)

    def check(self, request: Request) -> None:
        """Raise now what would fail for every prompt, whatever its turns."""
        if not request.settings.raw:
            self._template(request.settings).tokenize([Message("user", "Hello")])
        if request.grammar:
            self._grammars.set_up(request.grammar).start.result()

    def prompt(self, request: Request) -> Prompt:
        settings, vocabulary = request.settings, self._weights.vocabulary
        named = self._grammars.set_up(request.grammar).named_tokens if request.grammar else ()
        if settings.raw:
            tokens, thinking = (
                vocabulary.with_bos(vocabulary.tokenize("".join(request.turns), parse_control=True)),
                None,
            )
        else:
            messages = [Message(("user", "assistant")[index % 2], text) for index, text in enumerate(request.turns)]
            system = [] if settings.system is None else [Message("system", settings.system)]
            template = self._template(settings)
            tokens = template.tokenize(system + messages)
            thinking = template.thinking(tokens)
        self._check_length(len(tokens))
        if named:
            vocabulary = vocabulary.printing(named)
            thinking = thinking and thinking._replace(markers=replace(thinking.markers, vocabulary=vocabulary))
        return Prompt(tokens, thinking, vocabulary)

    def rule(self, request: Request, prompt: Prompt) -> MatchRule:
        settings, sampler = request.settings, self.sampler(request.settings)
        if request.grammar:
            start = after_thinking(Pending(self._grammars.set_up(request.grammar).start), prompt.thinking)
            sampler = replace(sampler, guide=Guide(start, len(prompt.tokens)))
        if settings.accept == "relaxed":
            return RelaxedRule(sampler, settings.relaxed_threshold)
        return RejectionRule(sampler) if settings.accept == "rejection" else MatchRule(sampler)

    def sampler(self, settings: Settings) -> Sampler:
        values: dict[str, Any] = {}
        for key, name in _RECOMMENDED.items():
            with suppress(ValueError):  # Absent, or out of range.
                values[key] = PARSERS[key](self._weights.header.metadata.get(f"general.sampling.{name}"))
        values |= {key: value for key in SAMPLER_SETTINGS if (value := getattr(settings, key)) is not None}
        seed = secrets.randbits(32) if settings.seed is None else settings.seed
        return Sampler(**values, seed=seed, suppressed=self._weights.vocabulary.suppressed)

    def _template(self, settings: Settings) -> ChatTemplate:
        if not isinstance(self._source, str) or not self._source:
            raise UsageError(f"{self._origin} has no chat template. Pass --raw, or --chat-template-file FILE.")
        options = dict(settings.chat_template_kwargs or {})
        if settings.reasoning:
            options["enable_thinking"] = settings.reasoning == "on"
        if (key := repr(options)) not in self._templates:
            self._templates = {key: ChatTemplate(self._weights.vocabulary, self._source, self._origin, options)}
        return self._templates[key]

    def _check_length(self, tokens: int) -> None:
        if not tokens:
            raise UsageError("The prompt holds no tokens. Give some text, and check the chat template if you set one.")
        if tokens >= self._context_limit:
            trained = self._weights.trained_context
            remedy = f"Shorten it: the model was trained for {trained:,}, though -c {tokens + 256} would force it."
            if tokens < trained:
                remedy = f"Pass -c {min(trained, tokens + 256)} or more, or leave -c out."
            raise PromptTooLong(
                f"The prompt has {tokens:,} tokens, and the context holds {self._context_limit:,} with the answer. "
                + remedy
            )
