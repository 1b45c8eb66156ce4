"""Turns messages into prompt tokens through a chat template. Control-token text in a message stays text."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.text.arrangements import arrangements, forms
from specdec_cli.text.markers import is_marker, start_of_thinking
from specdec_cli.text.messages import Message
from specdec_cli.text.sandbox import SANDBOX, LimitExceeded, TemplateError
from specdec_cli.text.thinking import Thinking
from specdec_cli.text.tools.formats import FORMATS, ToolFormat, find_format

_RESERVED_OPTIONS = {"messages", "raise_exception", "self", "strftime_now"}
_WITHOUT_BRACKETS = dict.fromkeys("<[\u3008", "(")
_SAMPLE_TEXT = "7306418295"  # Shows where a template puts a message.


class _Unsuited(SpecdecError):
    """The template fails on these messages, or leaves one out. It may still take others."""


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, template: str, origin: str, options: Mapping[str, Any]) -> None:
        if reserved := sorted(_RESERVED_OPTIONS.intersection(options)):
            raise SpecdecError(f"The template option {reserved[0]!r} is set by specdec itself. Leave it out.")
        self._vocabulary = vocabulary
        self._template = template
        self._origin = origin
        self._options = options
        self._tool_format = find_format(template)

    def tool_format(self) -> ToolFormat:
        if self._tool_format is None:
            families = "; ".join(format.family for format in FORMATS)
            raise UsageError(
                f"The chat template of {self._origin} has no format for tool calls that specdec knows. "
                f"Leave the tools out, or use a model of one of these families: {families}."
            )
        return self._tool_format

    def tokenize(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = ()) -> list[int]:
        # While the template runs, special-token text is swapped for marks that no tokenizer knows.
        found = self._vocabulary.special_tokens_in("\n".join(_strings([messages, tools])))
        special = {text: token for text, token in found.items() if self._is_markup(text, token)}
        marks = {text: _new_mark() for text in special}
        rendered, harmless = self._render(_escaped(messages, marks), _escaped(tools, marks))
        self._refuse_forgery(rendered, harmless)
        if marks:
            # llama.cpp finds a user-defined token even in plain text, unless it gets the spelling in two parts.
            cut = _new_mark()
            marked = {
                marks[text]: text if self._vocabulary.is_control(token) else f"{text[0]}{cut}{text[1:]}"
                for text, token in special.items()
            }
            tokens = self._tokenize_around_marks(rendered, marked, cut)
        else:
            tokens = self._vocabulary.tokenize(rendered, parse_control=True)
        return self._vocabulary.with_bos(tokens)

    def thinking(self, prompt: Sequence[int]) -> Thinking | None:
        """Where the output after this template's `prompt` starts. None unless the model has thinking markers."""
        return start_of_thinking(self._vocabulary, self._own_text, self._sample.rpartition(_SAMPLE_TEXT)[2], prompt)

    def _is_markup(self, spelling: str, token: int) -> bool:
        """User-defined tokens include turn markers, but also indents, letters and HTML tags, which are plain text."""
        if self._vocabulary.is_control(token):
            return True
        is_tag = re.fullmatch(r"[^\w\s].+[^\w\s]", spelling) is not None
        return is_tag and (spelling in self._own_text or "|" in spelling or "\uff5c" in spelling or is_marker(spelling))

    @cached_property
    def _sample(self) -> str:
        try:
            return self._render([{"role": "user", "content": _SAMPLE_TEXT}], ())[0]
        except _Unsuited:
            return ""

    @property
    def _own_text(self) -> str:
        """The source alone would miss the tags that a template puts together."""
        return self._template + self._sample

    def _render(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> tuple[str, str]:
        """In the first way that the template takes whole, as a trial with a mark on each part shows.

        Also returns that trial, in which the messages have lost every character that could begin a special token.
        """
        faults, harmless = [], _escaped(messages, _WITHOUT_BRACKETS)
        ways = (arrangements(version, self._tool_format) for version in (messages, harmless))
        for arranged, arranged_trial in zip(*ways, strict=False):
            marked, marked_tools, parts = _with_marks(arranged_trial, tools)
            for trial, variables in zip(forms(marked), forms(arranged), strict=True):
                try:
                    rendered = self._run(trial | ({"tools": marked_tools} if tools else {}))
                    if not (lost := [part for mark, part in parts.items() if mark not in rendered]):
                        return self._run(variables | ({"tools": tools} if tools else {})), rendered
                    faults.append(f"it leaves out {lost[0]}")
                except TemplateError as error:
                    faults.append(str(error).rstrip("."))
        raise _Unsuited(self._failure(faults[0]))

    def _refuse_forgery(self, rendered: str, harmless: str) -> None:
        """A template that deletes a word, such as /think, can join two halves of a special token's spelling."""
        for spelling, token in self._vocabulary.special_tokens_in(rendered).items():
            if rendered.count(spelling) > harmless.count(spelling) and self._is_markup(spelling, token):
                raise UsageError(
                    f"The chat template would turn text of a message into the token {spelling}. Remove it."
                )

    def _run(self, variables: Mapping[str, Any]) -> str:
        usual = dict.fromkeys(("tools", "tool_choice", "functions", "function_call")) | {
            "bos_token": self._vocabulary.spelling(self._vocabulary.bos),
            "eos_token": self._vocabulary.spelling(self._vocabulary.eos),
            "add_generation_prompt": True,
        }
        try:
            return SANDBOX.render(self._template, {**usual, **variables, **self._options})
        except LimitExceeded as limit:
            raise SpecdecError(self._failure(str(limit))) from None

    def _failure(self, cause: str) -> str:
        return f"The chat template of {self._origin} failed: {cause}. Pass --chat-template-file, or use generate --raw."

    def _tokenize_around_marks(self, rendered: str, marked: Mapping[str, str], cut: str) -> list[int]:
        """Split at the template's own control tokens, as llama.cpp does, and read what lies between as text."""
        controls = self._vocabulary.control_tokens_in(rendered)
        parts = re.split(f"({_any_of(controls)})", rendered)  # Text, control token, text, ...
        tokens = []
        for index in range(0, len(parts), 2):
            text, following = parts[index], [controls[spelling] for spelling in parts[index + 1 : index + 2]]
            if index and self._vocabulary.strips_space(controls[parts[index - 1]])[1]:
                text = text.lstrip()
            if following and self._vocabulary.strips_space(following[0])[0]:
                text = text.rstrip()
            for number, part in enumerate(_replace_all(text, marked).split(cut)):
                tokens += self._vocabulary.tokenize(part, continues=number > 0)
            tokens += following
        return tokens


def _with_marks(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
) -> tuple[list[Message], list[Any], dict[str, str]]:
    """Copies with a mark on each part that must reach the prompt, and what each mark stands for."""
    parts: dict[str, str] = {}

    def marked(holder: Mapping[str, Any], key: str, part: str) -> dict[str, Any]:
        parts[mark := f"{len(parts):06}{_SAMPLE_TEXT[::-1]}"] = part
        return {**holder, key: holder[key] + mark}

    def with_name(holder: Mapping[str, Any], part: str) -> dict[str, Any]:
        return {**holder, "function": marked(holder["function"], "name", part)}

    def turn(message: Message) -> Message:
        if "tool_calls" in message:  # Many templates show the calls in place of any text.
            return message | {"tool_calls": [with_name(call, "a tool call") for call in message["tool_calls"]]}
        part = f"the text of a message from the {message['role']}"
        return marked(message, "content", part) if message["content"].strip() else message

    return list(map(turn, messages)), [with_name(tool, "the tools") for tool in tools], parts


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _escaped(value: Any, marks: Mapping[str, str]) -> Any:
    if marks and isinstance(value, Mapping):
        return {_escaped(key, marks): _escaped(item, marks) for key, item in value.items()}
    if marks and isinstance(value, list | tuple):
        return [_escaped(item, marks) for item in value]
    return _replace_all(value, marks) if isinstance(value, str) else value


def _new_mark() -> str:
    """Digits, because a template may change the case of letters, and escape other characters."""
    return f"{int.from_bytes(os.urandom(12), 'big'):029}"


def _any_of(texts: Mapping[str, object]) -> str:
    """A pattern that prefers the longest text, and matches nothing when there is none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _replace_all(text: str, replacements: Mapping[str, str]) -> str:
    return re.sub(_any_of(replacements), lambda match: replacements[match[0]], text)
