"""Parsers for the values of options, which may come from flags, YAML, JSON or Python."""

import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

ON_WORDS, OFF_WORDS = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
INT32_MAX = 2**31 - 1

# Takes a value as the user gave it. Returns it clean, or raises ValueError with what was expected.
Parser = Callable[[Any], Any]


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text (put it in quotes)")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("UTF-8 text") from None
    return value


def model_reference(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("a GGUF path or a Hugging Face repo[:quant]")
    return value


def stop_strings(value: Any) -> tuple[str, ...]:
    strings = tuple(map(text, value if isinstance(value, list | tuple) else [value]))
    if "" in strings:
        raise ValueError("text that is not empty")
    return strings


def peers(value: Any) -> tuple[str, ...]:
    addresses = _comma_separated(value)
    ports = [re.fullmatch(r"[\w.-]+:(\d{1,5})", address, re.ASCII) for address in addresses]
    if not all(port and 0 < int(port[1]) < 2**16 for port in ports) or len(set(addresses)) < len(addresses):
        raise ValueError("different HOST:PORT addresses with commas between them, such as 10.0.0.2:50052")
    return addresses


def tensor_overrides(value: Any) -> tuple[tuple[str, str], ...]:
    overrides = tuple(item.partition("=")[::2] for item in _comma_separated(value))
    try:
        if all(re.compile(pattern).pattern and device for pattern, device in overrides):
            return overrides
    except re.PatternError:
        pass
    raise ValueError("PATTERN=DEVICE, with a regular expression and a device's name, such as exps=CPU")


def _comma_separated(value: Any) -> tuple[str, ...]:
    """From one text or from a list of them."""
    joined = ",".join(map(text, value if isinstance(value, list | tuple) else [value]))
    return tuple(filter(None, map(str.strip, joined.split(","))))


def template_options(value: Any) -> dict[str, Any]:
    try:
        options = json.loads(json.dumps(value) if isinstance(value, Mapping) else text(value))
    except TypeError, ValueError, RecursionError:
        options = None
    if not isinstance(options, dict):
        raise ValueError("""a JSON object in quotes, such as '{"enable_thinking": false}'""")
    return options


def file_path(value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("the path of a file")
    return value


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def on_or_off(value: Any) -> str | None:
    word = str(value).lower()
    if word not in (*ON_WORDS, *OFF_WORDS, "auto", "-1"):
        raise ValueError("one of on, off, auto")
    return "on" if word in ON_WORDS else "off" if word in OFF_WORDS else None


def one_of(choices: tuple[str, ...]) -> Parser:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value.lower()

    return parse


def between(kind: type[int] | type[float], low: float, high: float) -> Parser:
    def parse(value: Any) -> float:
        try:
            # Through text, so that true is no number and 2.5 is no whole one. Data frames write 2 as 2.0.
            number = kind(str(value).removesuffix(".0") if kind is int else str(value))
        except ValueError:
            number = math.nan
        if not low <= number <= high:
            raise ValueError(f"a {'whole ' if kind is int else ''}number from {low} to {high}")
        return number

    return parse


def clamped(kind: type[int] | type[float], low: float, high: float) -> Parser:
    """llama.cpp's sampler takes any number, and one beyond these ends acts as the end does."""

    def parse(value: Any) -> float:
        try:
            return kind(max(low, min(high, between(kind, -sys.float_info.max, sys.float_info.max)(value))))
        except ValueError:
            return float(between(kind, low, high)(value))  # For its message.

    return parse


def or_else(spellings: tuple[str, ...], meaning: int | None, parse: Parser) -> Parser:
    """Adds llama.cpp's ways to say "no limit", "all" or "you choose"."""
    return lambda value: meaning if str(value).lower().removesuffix(".0") in spellings else parse(value)


gpu_layers = or_else(("auto",), None, or_else(("all", "-2"), -1, between(int, -1, INT32_MAX)))
