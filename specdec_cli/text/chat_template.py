"""Turns messages into prompt tokens through a chat template. Control-token text in a message stays text."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from specdec_cli.errors import SpecdecError
from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.text.markers import is_marker, start_of_thinking
from specdec_cli.text.sandbox import SANDBOX, LimitExceeded, TemplateError
from specdec_cli.text.thinking import Thinking

_RESERVED_OPTIONS = {"messages", "raise_exception", "self", "strftime_now"}
_SAMPLE_TEXT = "7306418295"  # Shows where a template puts a message.


class Message(NamedTuple):
    role: str
    content: str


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

    def tokenize(self, messages: Sequence[Message]) -> list[int]:
        # While the template runs, a message's special-token text is swapped for marks that no tokenizer knows.
        found = (item for message in messages for item in self._vocabulary.special_tokens_in(message.content).items())
        special = {text: token for text, token in found if self._is_markup(text, token)}
        marks = {text: _new_mark() for text in special}
        escaped = [Message(role, _replace_all(content, marks)) for role, content in messages]
        rendered = self._render(self._without_unread_system(escaped))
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
        return self._try_render([Message("user", _SAMPLE_TEXT)])

    @property
    def _own_text(self) -> str:
        """The source alone would miss the tags that a template puts together."""
        return self._template + self._sample

    def _without_unread_system(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Where a template refuses or ignores the system message, that text leads the first user message."""
        if [message.role for message in messages[:2]] != ["system", "user"] or self._reads_system:
            return messages
        return [Message("user", f"{messages[0].content}\n\n{messages[1].content}"), *messages[2:]]

    @cached_property
    def _reads_system(self) -> bool:
        rendered = self._try_render([Message("system", _SAMPLE_TEXT), Message("user", "Hello")])
        return _SAMPLE_TEXT in rendered or _SAMPLE_TEXT not in self._sample

    def _try_render(self, messages: Sequence[Message]) -> str:
        try:
            return self._render(messages)
        except _Unsuited:
            return ""

    def _render(self, messages: Sequence[Message]) -> str:
        """In the first form that the template takes whole. A mark at the end of each message shows that it does."""
        marks = [
            f"{index:06}{_SAMPLE_TEXT[::-1]}" if content.strip() else "" for index, (_, content) in enumerate(messages)
        ]
        marked = [Message(role, content + mark) for (role, content), mark in zip(messages, marks, strict=True)]
        faults = []
        for trial, variables in zip(_forms(marked), _forms(messages), strict=True):
            try:
                rendered = self._run(trial)
                lost = next(
                    (message for message, mark in zip(messages, marks, strict=True) if mark not in rendered), None
                )
                if lost is None:
                    return self._run(variables)
                faults.append(f"it leaves out the text of a message from the {lost.role}")
            except TemplateError as error:
                faults.append(str(error).rstrip("."))
        raise _Unsuited(self._failure(faults[0]))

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


def _forms(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """Some templates want content as a list of parts, or fail without a field that would change others' prompts."""
    for in_parts, field in product((False, True), (None, "reasoning_content", "tools")):
        turns = [
            {"role": role, "content": [{"type": "text", "text": content}] if in_parts else content}
            | ({"reasoning_content": ""} if field == "reasoning_content" and role == "assistant" else {})
            for role, content in messages
        ]
        yield {"messages": turns} | ({"tools": []} if field == "tools" else {})


def _new_mark() -> str:
    """Digits, because a template may change the case of letters."""
    return f"\ue000{int.from_bytes(os.urandom(8), 'big')}\ue001"


def _any_of(texts: Mapping[str, object]) -> str:
    """A pattern that prefers the longest text, and matches nothing when there is none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _replace_all(text: str, replacements: Mapping[str, str]) -> str:
    return re.sub(_any_of(replacements), lambda match: replacements[match[0]], text)
