"""Checks OpenAI-style messages, and puts them in the one form that templates are given."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from specdec_cli.errors import UsageError

# It has a role, and its content is a string. A call's arguments are a dict, and a tool's result names the tool.
Message = dict[str, Any]

MAX_DEPTH = 64
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNSUPPORTED = ("audio", "function_call", "images")


def read_messages(given: Any) -> list[Message]:
    if not isinstance(given, Sequence) or isinstance(given, str | bytes) or not given:
        raise UsageError('"messages" must be a list such as [{"role": "user", "content": "Hello"}].')
    messages = []
    tool_names: dict[str, str] = {}
    for index, item in enumerate(given):
        message = _message(item, f"messages[{index}]")
        tool_names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and message.get("tool_call_id") in tool_names:
            message["name"] = tool_names[message["tool_call_id"]]
        messages.append(message)
    return messages


def text_of(content: Any, place: str) -> str:
    """From a string or a list of text parts."""
    if isinstance(content, str):
        if _SURROGATE.search(content):
            raise UsageError(f"{place} holds half of a surrogate pair, which UTF-8 cannot spell. Remove it.")
        return content
    if isinstance(content, list | tuple):
        texts = [
            part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else None for part in content
        ]
        if all(isinstance(text, str) for text in texts):
            return text_of("\n".join(map(str, texts)), place)
    raise UsageError(f'{place} must be a string, or a list of {{"type": "text", "text": ...}}. Only text is supported.')


def _message(item: Any, place: str) -> Message:
    if not isinstance(item, Mapping) or not (role := _ROLES.get(str(item.get("role")).lower())):
        raise UsageError(f"{place} must be an object whose role is one of {', '.join(_ROLES)}.")
    if field := next(filter(item.get, _UNSUPPORTED), None):
        raise UsageError(f"{place}.{field} is not supported. Give text in content, and calls in tool_calls.")
    content = "" if item.get("content") is None and role == "assistant" else item.get("content")
    message: Message = {"role": role, "content": text_of(content, f"{place}.content")}
    for key in ("name", "tool_call_id", "reasoning_content"):
        if item.get(key):
            message[key] = text_of(item[key], f"{place}.{key}")
    if calls := item.get("tool_calls"):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise UsageError(f"{place}.tool_calls must be a list, in a message from the assistant.")
        message["tool_calls"] = [_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=0)


def _call(call: Any, place: str) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
        if _depth(arguments) > MAX_DEPTH:
            raise UsageError(f"{place} has arguments that are nested over {MAX_DEPTH} deep. Flatten them.")
    except TypeError, KeyError, AttributeError, ValueError, RecursionError:
        name = arguments = None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise UsageError(f"{place} needs a function with a name, and with arguments that are a whole JSON object.")
    return {"id": str(call.get("id") or place), "type": "function", "function": {"name": name, "arguments": arguments}}
