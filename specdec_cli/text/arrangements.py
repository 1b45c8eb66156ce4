"""The ways to put one conversation to a chat template, from the most faithful on."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from specdec_cli.text.messages import Message
from specdec_cli.text.tools.formats import CALL_ID_PATTERN, ToolFormat


def arrangements(messages: Sequence[Message], format: ToolFormat | None) -> Iterator[Sequence[Message]]:
    if format and "[TOOL_CALLS]" in format.signs:
        messages = list(map(_with_short_ids, messages))
    with_calls = [messages, list(_one_call_a_turn(messages))]
    if format and format.arguments == "json":
        with_calls.append([_with_calls_as_text(message, format) for message in messages])
    tried = []
    for system_turns, turns in product((None, 1, 0), with_calls):
        arranged = turns if system_turns is None else _with_fewer_systems(turns, system_turns)
        if arranged not in tried:
            tried.append(arranged)
            yield arranged


def forms(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """Some templates want content as a list of parts, or fail without a field that would change others' prompts."""
    for in_parts, field in product((False, True), (None, "reasoning_content", "tools")):
        turns = [
            ({"reasoning_content": ""} if field == "reasoning_content" and message["role"] == "assistant" else {})
            | message
            | ({"content": [{"type": "text", "text": message["content"]}]} if in_parts else {})
            for message in messages
        ]
        yield {"messages": turns} | ({"tools": []} if field == "tools" else {})


def _with_fewer_systems(messages: Sequence[Message], system_turns: int) -> list[Message]:
    """System text beyond the opening turns becomes the user's, and neighbours of one role are joined."""
    turns: list[Message] = []
    for message in messages:
        is_opening = system_turns and all(turn["role"] == "system" for turn in turns)
        role = "user" if message["role"] == "system" and not is_opening else message["role"]
        if turns and turns[-1]["role"] == role != "tool" and "tool_calls" not in turns[-1]:
            message = message | {"content": f"{turns.pop()['content']}\n\n{message['content']}"}
        turns.append(message | {"role": role})
    return turns


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call then comes straight before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            turn = next((one for one in waiting if one["tool_calls"][0]["id"] == message.get("tool_call_id")), None)
            waiting = [one for one in waiting if one is not turn]
            yield from filter(None, [turn, message])
            continue
        yield from waiting
        calls = message.get("tool_calls", ())
        waiting = [
            message | {"tool_calls": [call]} | ({"content": ""} if index else {}) for index, call in enumerate(calls)
        ]
        yield from [message] * (not calls)
    yield from waiting


def _with_calls_as_text(message: Message, format: ToolFormat) -> Message:
    """For a template that offers tools and never shows their calls, as SmolLM3's does."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    written = [format.write(one["name"], json.dumps(one["arguments"], ensure_ascii=False)) for one in functions]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *written]))}


def _with_short_ids(message: Message) -> Message:
    def short(id: str) -> str:
        return id if re.fullmatch(CALL_ID_PATTERN, id) else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message
