"""Parses a schema's text, and takes the schema out of an API's wrapper."""

import json
import math
from typing import Any

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 128

# Where OpenAI's, Anthropic's and MCP's requests keep a schema, and what they call the object around it.
_WRAPPER_KEYS = ("schema", "json_schema", "response_format", "parameters", "input_schema", "inputSchema", "function")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_SCHEMA_KEYS = {"$schema", "$ref", "properties", "items", "enum", "const", "allOf", "anyOf", "oneOf"}


class BadSchema(Exception):
    """Says what is wrong, and how to mend it."""


def quote(text: str, limit: int = 60) -> str:
    return json.dumps(text if len(text) <= limit else f"{text[:limit]}...", ensure_ascii=False)


def parse(source: Any) -> Any:
    """A private copy of a schema that is given as JSON text, or already parsed."""
    try:
        text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise BadSchema(f"it is not JSON ({error}). Correct it.") from None
    if len(text) > MAX_CHARACTERS:
        raise BadSchema(f"it is longer than {MAX_CHARACTERS:,} characters. Keep only the part that the answer needs.")
    if not text.strip():
        raise BadSchema('it is empty. For any JSON object, write {"type": "object"}.')
    try:
        value = json.loads(
            text.removeprefix("\ufeff"),
            object_pairs_hook=_without_duplicates,
            parse_constant=_finite,
            parse_float=_finite,
            parse_int=lambda digits: int(digits) if _finite(digits) else 0,
        )
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise BadSchema(f"it is not JSON ({error.msg.removesuffix(' at')} at {place}). Correct it.") from None
    _check_depth(value)
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadSchema("it holds half of a surrogate pair, which is no character. Remove that.") from None
    return _unwrap(value)


def _unwrap(value: Any) -> Any:
    """A wrapper's keys are unknown keywords, so as a schema it would allow anything."""
    if not isinstance(value, dict) or value.get("type") not in _WRAPPER_TYPES or value.keys() & _SCHEMA_KEYS:
        return value
    for key in _WRAPPER_KEYS:
        if isinstance(value.get(key), dict):
            return _unwrap(value[key])
    return {"type": "object"} if value.get("type") == "json_object" else value


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
        level = [member for members in containers for member in members]
    if level:
        raise RecursionError


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise BadSchema(f"{text[:20]} is not a finite number. Replace it with one.")
    return number


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = {}
    for key, member in pairs:
        if key in value:
            raise BadSchema(f"the key {quote(key)} appears twice in one object. Remove one.")
        value[key] = member
    return value
