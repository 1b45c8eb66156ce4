"""From a request to what the loop starts with: the prompt's tokens, the sampler and the acceptance rule."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from specdec_cli.config.options import PARSERS, DraftOptions, LoadOptions, RequestOptions
from specdec_cli.config.values import between
from specdec_cli.decoding.acceptance import MatchRule, RejectionRule, RelaxedRule
from specdec_cli.decoding.constraint import Constraint, Guide, Pending
from specdec_cli.decoding.sampler import Sampler
from specdec_cli.engine.grammars import Grammars, Lark
from specdec_cli.engine.logprobs import MAX_ALTERNATIVES
from specdec_cli.engine.request import Grammar, Request
from specdec_cli.errors import PromptTooLong, UsageError
from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.llama.weights import Weights
from specdec_cli.system.inputs import read_text_file
from specdec_cli.text.chat_template import ChatTemplate
from specdec_cli.text.messages import Message
from specdec_cli.text.thinking import Thinking, after_thinking
from specdec_cli.text.tools.formats import ToolFormat
from specdec_cli.text.tools.grammar import tool_grammar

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


class Prompt(NamedTuple):
    tokens: list[int]
    thinking: Thinking | None
    vocabulary: Vocabulary  # For the answer: it prints the control tokens that a grammar names.
    start: Constraint | None  # Of the grammar.
    tool_format: ToolFormat | None
    notices: tuple[str, ...]
    messages: Sequence[Message]  # For a draft with a template of its own.


class Prompter:
    def __init__(self, weights: Weights, settings: LoadOptions, context_limit: int) -> None:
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
        """Raise now what would fail for every prompt, whatever its messages."""
        if not request.options.raw:
            self._template(request.options).tokenize([{"role": "user", "content": "Hello"}])
        if request.grammar:
            self._grammars.set_up(request.grammar).start.result()

    def prompt(self, request: Request) -> Prompt:
        options, vocabulary = request.options, self._weights.vocabulary
        text = "".join(message["content"] for message in request.messages)
        template = None if options.raw else self._template(options)
        tool_format = template.tool_format() if template and request.tools else None
        grammar: Grammar | Lark | None = request.grammar
        if request.tools and tool_format:
            grammar = Lark(*tool_grammar(request.tools, tool_format, vocabulary), "the tools")
        set_up = self._grammars.set_up(grammar) if grammar else None
        system = [] if options.system is None else [{"role": "system", "content": options.system}]
        if template:
            tokens = template.tokenize([*system, *request.messages], request.tools.definitions if request.tools else ())
            thinking = template.thinking(tokens)
        else:
            tokens, thinking = vocabulary.with_bos(vocabulary.tokenize(text, parse_control=True)), None
        if request.answer_start:
            if thinking and thinking.phase == "inside":
                closing = thinking.markers.closing
                by_symbol = {symbol: vocabulary.spelling(token) for token, symbol in thinking.markers.symbols.items()}
                tokens += vocabulary.tokenize(
                    "".join(by_symbol.get(symbol, symbol) for symbol in closing) + "\n\n", True, continues=True
                )
            tokens, thinking = tokens + vocabulary.tokenize(request.answer_start, continues=True), None
        self._check_length(len(tokens))
        notices = _about_lost_characters(vocabulary.lost_characters(text + (options.system or "")))
        if set_up and set_up.named_tokens:
            vocabulary = vocabulary.printing(set_up.named_tokens)
            thinking = thinking and thinking._replace(markers=replace(thinking.markers, vocabulary=vocabulary))
        start = after_thinking(Pending(set_up.start), thinking) if set_up else None
        messages = [*system, *request.messages] if template and not (request.tools or request.answer_start) else []
        return Prompt(tokens, thinking, vocabulary, start, tool_format, (*request.notices, *notices), messages)

    def rule(self, request: Request, drafting: DraftOptions, prompt: Prompt) -> MatchRule:
        guide = Guide(prompt.start, len(prompt.tokens)) if prompt.start else None
        sampler = replace(self.sampler(request.options), guide=guide, bias=self._bias(request.logit_bias))
        if request.logprobs is not None and (
            type(request.logprobs) is not int or not 0 <= request.logprobs <= MAX_ALTERNATIVES
        ):
            raise UsageError(f'"logprobs" can list from 0 to {MAX_ALTERNATIVES} alternatives for each token.')
        if drafting.accept == "relaxed":
            return RelaxedRule(sampler, drafting.relaxed_threshold)
        return RejectionRule(sampler) if drafting.accept == "rejection" else MatchRule(sampler)

    def _bias(self, given: Mapping[int, float]) -> dict[int, float]:
        last = self._weights.vocabulary.size - 1
        token_id, amount = between(int, 0, last), between(float, -100, 100)
        try:
            return {token_id(token): amount(bias) for token, bias in given.items()}
        except ValueError, AttributeError:
            raise UsageError(f'"logit_bias" must map token ids from 0 to {last} to numbers from -100 to 100.') from None

    def sampler(self, settings: RequestOptions) -> Sampler:
        values: dict[str, Any] = {}
        for key, name in _RECOMMENDED.items():
            with suppress(ValueError):  # Absent, or out of range.
                values[key] = PARSERS[key](self._weights.header.metadata.get(f"general.sampling.{name}"))
        values |= {key: value for key in SAMPLER_SETTINGS if (value := getattr(settings, key)) is not None}
        seed = secrets.randbits(32) if settings.seed is None else settings.seed
        return Sampler(**values, seed=seed, suppressed=self._weights.vocabulary.suppressed)

    def _template(self, settings: RequestOptions) -> ChatTemplate:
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


def _about_lost_characters(characters: Sequence[str]) -> list[str]:
    listed = ", ".join(f"U+{ord(character):04X}" for character in characters[:5]) + ", ..." * (len(characters) > 5)
    return [f"The model's vocabulary cannot spell {listed}, so it did not see that part of the prompt."] * bool(listed)
