"""Every setting that a flag or a profile key can give, with its default and its allowed values."""

import json
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from specdec_cli.errors import UsageError

STRATEGIES = ("auto", "plain", "fixed", "threshold", "tree", "staged", "lookup", "mtp")
TREES, USE_NO_DRAFT = ("tree", "staged"), ("plain", "lookup")
ACCEPT_RULES = ("match", "rejection", "relaxed")
RULES_REFUSED = {"auto": ("rejection", "relaxed"), "plain": ("rejection", "relaxed"), "lookup": ("relaxed",)}
CACHE_TYPES = ("f16", "f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "f8_e4m3")
KERNELS = ("specdec", "llama.cpp")
ON_WORDS, OFF_WORDS = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
MAX_TREE_NODES = 32
INT32_MAX = 2**31 - 1

# Takes a value as the user gave it. Returns it clean, or raises ValueError with what was expected.
Parser = Callable[[Any], Any]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text (put it in quotes)")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("UTF-8 text") from None
    return value


def _model(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("a GGUF path or a Hugging Face repo[:quant]")
    return value


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = tuple(map(_text, value if isinstance(value, list | tuple) else [value]))
    if "" in strings:
        raise ValueError("text that is not empty")
    return strings


def _template_options(value: Any) -> dict[str, Any]:
    try:
        options = json.loads(_text(value))
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise ValueError("""a JSON object in quotes, such as '{"enable_thinking": false}'""")
    return options


def _file(value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("the path of a file")
    return value


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _on_or_off(value: Any) -> str | None:
    word = str(value).lower()
    if word not in (*ON_WORDS, *OFF_WORDS, "auto", "-1"):
        raise ValueError("one of on, off, auto")
    return "on" if word in ON_WORDS else "off" if word in OFF_WORDS else None


def _one_of(choices: tuple[str, ...]) -> Parser:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value.lower()

    return parse


def _between(kind: type[int] | type[float], low: float, high: float) -> Parser:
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


def _clamped(kind: type[int] | type[float], low: float, high: float) -> Parser:
    """llama.cpp's sampler takes any number, and one beyond these ends acts as the end does."""

    def parse(value: Any) -> float:
        try:
            return kind(max(low, min(high, _between(kind, -sys.float_info.max, sys.float_info.max)(value))))
        except ValueError:
            return float(_between(kind, low, high)(value))  # For its message.

    return parse


def _or(spellings: tuple[str, ...], meaning: int | None, parse: Parser) -> Parser:
    """Adds llama.cpp's ways to say "no limit", "all" or "you choose"."""
    return lambda value: meaning if str(value).lower().removesuffix(".0") in spellings else parse(value)


_gpu_layers = _or(("auto",), None, _or(("all", "-2"), -1, _between(int, -1, INT32_MAX)))


def _setting(parse: Parser, default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    """Each field is named after its long flag. None leaves the choice to the model, the machine or the strategy."""

    model: str | None = _setting(_model)
    model_draft: str | None = _setting(_model)
    no_draft: bool = _setting(_switch, False)
    model_stage: str | None = _setting(_model)

    system: str | None = _setting(_text)
    raw: bool = _setting(_switch, False)
    chat_template_file: str | None = _setting(_file)
    chat_template_kwargs: Mapping[str, Any] | None = _setting(_template_options)
    reasoning: str | None = _setting(_on_or_off)
    max_tokens: int | None = _setting(_or(("-1", "-2"), None, _between(int, 1, INT32_MAX)))
    stop: tuple[str, ...] = _setting(_stop_strings, ())

    temp: float | None = _setting(_clamped(float, 0, 100))
    top_k: int | None = _setting(_clamped(int, 0, INT32_MAX))
    top_p: float | None = _setting(_clamped(float, 0, 1))
    min_p: float | None = _setting(_clamped(float, 0, 1))
    repeat_penalty: float | None = _setting(_between(float, 0.01, 100))
    repeat_last_n: int | None = _setting(_or(("-1",), INT32_MAX, _between(int, 0, INT32_MAX)))
    presence_penalty: float | None = _setting(_between(float, -100, 100))
    frequency_penalty: float | None = _setting(_between(float, -100, 100))
    seed: int | None = _setting(_or(("-1",), None, _between(int, 0, 2**64 - 1)))

    strategy: str | None = _setting(_one_of(STRATEGIES))
    draft_max: int | None = _setting(_between(int, 0, 256))
    draft_threshold: float = _setting(_between(float, 0, 1), 0.4)
    tree_width: int = _setting(_between(int, 1, 8), 2)
    tree_depth: int = _setting(_between(int, 1, 16), 4)
    accept: str = _setting(_one_of(ACCEPT_RULES), "match")
    relaxed_threshold: float = _setting(_between(float, 0.001, 1), 0.3)
    fast_math: bool = _setting(_switch, False)

    ctx_size: int | None = _setting(_or(("0",), None, _between(int, 2, 2**24)))
    threads: int | None = _setting(_or(("-1", "0"), None, _between(int, 1, 512)))
    kernels: str | None = _setting(_one_of(KERNELS))
    gpu_layers: int | None = _setting(_gpu_layers)
    gpu_layers_draft: int | None = _setting(_gpu_layers)
    cache_type_k: str = _setting(_one_of(CACHE_TYPES), "f16")
    cache_type_v: str = _setting(_one_of(CACHE_TYPES), "f16")

    cache: bool = _setting(_switch, False)
    cache_size: float = _setting(_between(float, 0, 100_000), 4.0)  # GB.

    @property
    def method(self) -> str:
        """The strategy that runs. Where the text depends on the draft, it must be one that ignores timing."""
        return self.strategy or ("auto" if self.accept == "match" else "fixed")

    def check_combination(self) -> None:
        method = self.method
        if self.accept in RULES_REFUSED.get(method, ()):
            why = {
                "auto": "drafts by the clock, so a seed would not repeat",
                "plain": "has no guesses to accept",
                "lookup": "has only lookup guesses, and those are never relaxed",
            }[method]
            raise UsageError(
                f"--accept {self.accept} cannot go with --strategy {method}, which {why}. Pass --strategy fixed."
            )
        if method in ("fixed", "threshold", "tree", "staged") and not self.model_draft:
            asked = f"--strategy {method}" if self.strategy else f"--accept {self.accept}"
            raise UsageError(f"{asked} needs a draft model. Pass -md DRAFT, or use --strategy lookup.")
        if self.no_draft and method not in ("auto", *USE_NO_DRAFT):
            raise UsageError(f"--strategy {method} needs a draft, which --no-draft turns off. Drop one of them.")
        if method in TREES and self.tree_width * self.tree_depth > MAX_TREE_NODES:
            raise UsageError(f"--tree-width times --tree-depth must be at most {MAX_TREE_NODES}. Lower one of them.")
        if self.raw and (self.system is not None or self.chat_template_file):
            raise UsageError("--raw uses no chat template, so no --system or --chat-template-file. Drop one of them.")


PARSERS: dict[str, Parser] = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}
MODEL_KEYS = ("model", "model_draft", "model_stage")
# Other tools' names that spelling alone would lead to the wrong key.
OTHER_NAMES = {
    "draft": "model_draft",
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_ctx": "ctx_size",
    "n_predict": "max_tokens",
    "ngl": "gpu_layers",
    "num_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "stop_sequences": "stop",
    "system_prompt": "system",
    "target": "model",
    "target_model": "model",
    "temperature": "temp",
}


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def parse_values(values: Mapping[str, Any], describe: Callable[[str], str] = flag_name) -> dict[str, Any]:
    """Check the values of known keys and drop the unset ones. `describe` says where the user wrote a key."""
    parsed = {}
    for key, value in values.items():
        if value is None:
            continue
        try:
            parsed[key] = PARSERS[key](value)
        except ValueError as expected:
            raise UsageError(f"{describe(key)} must be {expected}, not {value!r:.60}.") from None
    return parsed
