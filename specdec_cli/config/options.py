"""Every option, with its default and its allowed values.

Each is named after its long flag. None leaves the choice to the model, the machine or the strategy.
"""

import difflib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from specdec_cli.config import values
from specdec_cli.config.values import INT32_MAX, Parser
from specdec_cli.errors import UsageError

STRATEGIES = ("auto", "plain", "fixed", "threshold", "tree", "staged", "lookup", "mtp")
TREES, USE_NO_DRAFT = ("tree", "staged"), ("plain", "lookup")
ACCEPT_RULES = ("match", "rejection", "relaxed")
RULES_REFUSED = {"auto": ("rejection", "relaxed"), "plain": ("rejection", "relaxed"), "lookup": ("relaxed",)}
CACHE_TYPES = ("f16", "f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "f8_e4m3")
KERNELS = ("specdec", "llama.cpp")
MAX_TREE_NODES = 32


def _setting(parse: Parser, default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class LoadOptions:
    """What is fixed when the target loads."""

    model: str | None = _setting(values.model_reference)
    chat_template_file: str | None = _setting(values.file_path)

    ctx_size: int | None = _setting(values.or_else(("0",), None, values.between(int, 2, 2**24)))
    threads: int | None = _setting(values.or_else(("-1", "0"), None, values.between(int, 1, 512)))
    kernels: str | None = _setting(values.one_of(KERNELS))
    gpu_layers: int | None = _setting(values.gpu_layers)
    gpu_layers_draft: int | None = _setting(values.gpu_layers)
    cache_type_k: str = _setting(values.one_of(CACHE_TYPES), "f16")
    cache_type_v: str = _setting(values.one_of(CACHE_TYPES), "f16")
    cpu_moe: bool = _setting(values.switch, False)
    n_cpu_moe: int = _setting(values.between(int, 0, INT32_MAX), 0)
    override_tensor: tuple[tuple[str, str], ...] = _setting(values.tensor_overrides, ())
    rpc: tuple[str, ...] = _setting(values.peers, ())

    cache: bool = _setting(values.switch, False)
    cache_size: float = _setting(values.between(float, 0, 100_000), 4.0)  # GB.
    cache_ram: int | None = _setting(values.or_else(("-1",), INT32_MAX, values.between(int, 0, INT32_MAX)))  # MiB.


@dataclass(frozen=True)
class DraftOptions:
    """Where guesses come from, and how they are judged."""

    model_draft: str | None = _setting(values.model_reference)
    no_draft: bool = _setting(values.switch, False)
    model_stage: str | None = _setting(values.model_reference)

    strategy: str | None = _setting(values.one_of(STRATEGIES))
    draft_max: int | None = _setting(values.between(int, 0, 256))
    draft_threshold: float = _setting(values.between(float, 0, 1), 0.4)
    tree_width: int = _setting(values.between(int, 1, 8), 2)
    tree_depth: int = _setting(values.between(int, 1, 16), 4)
    accept: str = _setting(values.one_of(ACCEPT_RULES), "match")
    relaxed_threshold: float = _setting(values.between(float, 0.001, 1), 0.3)
    fast_math: bool = _setting(values.switch, False)

    @property
    def method(self) -> str:
        """The strategy that runs. Where the text depends on the draft, it must be one that ignores timing."""
        return self.strategy or ("auto" if self.accept == "match" else "fixed")

    def check_drafting(self) -> None:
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


@dataclass(frozen=True)
class RequestOptions:
    """What each request may set for itself."""

    system: str | None = _setting(values.text)
    raw: bool = _setting(values.switch, False)
    chat_template_kwargs: Mapping[str, Any] | None = _setting(values.template_options)
    reasoning: str | None = _setting(values.on_or_off)
    max_tokens: int | None = _setting(values.or_else(("-1", "-2"), None, values.between(int, 1, INT32_MAX)))
    stop: tuple[str, ...] = _setting(values.stop_strings, ())

    temp: float | None = _setting(values.clamped(float, 0, 100))
    top_k: int | None = _setting(values.clamped(int, 0, INT32_MAX))
    top_p: float | None = _setting(values.clamped(float, 0, 1))
    min_p: float | None = _setting(values.clamped(float, 0, 1))
    repeat_penalty: float | None = _setting(values.between(float, 0.01, 100))
    repeat_last_n: int | None = _setting(values.or_else(("-1",), INT32_MAX, values.between(int, 0, INT32_MAX)))
    presence_penalty: float | None = _setting(values.between(float, -100, 100))
    frequency_penalty: float | None = _setting(values.between(float, -100, 100))
    seed: int | None = _setting(values.or_else(("-1",), None, values.between(int, 0, 2**64 - 1)))

    def check_request(self, has_grammar: bool = False) -> None:
        if self.raw and self.system is not None:
            raise UsageError("--raw uses no chat template, so no --system. Drop one of them.")
        if has_grammar and self.stop:
            raise UsageError("A stop string would cut the document short. Drop --stop, or the schema or grammar.")


@dataclass(frozen=True)
class Settings(RequestOptions, DraftOptions, LoadOptions):
    """All that flags and a profile can give."""

    finds_draft: bool = field(default=False, compare=False)  # The target was named with no profile.

    def check_combination(self, has_grammar: bool = False) -> None:
        self.check_drafting()
        self.check_request(has_grammar)
        if self.raw and self.chat_template_file:
            raise UsageError("--raw uses no chat template, so no --chat-template-file. Drop one of them.")


REQUEST_KEYS = tuple(option.name for option in fields(RequestOptions))
PARSERS: dict[str, Parser] = {
    setting.name: setting.metadata["parse"] for setting in fields(Settings) if setting.metadata
}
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


def nearest_key(key: str, known: Collection[str], cutoff: float = 0.75) -> str | None:
    # Reversed too, so that draft_model leads to model_draft.
    spellings = {"_".join(reversed(name.split("_"))): name for name in known}
    spellings |= {other: name for other, name in OTHER_NAMES.items() if name in known} | {name: name for name in known}
    return next((spellings[close] for close in difflib.get_close_matches(key, spellings, 1, cutoff)), None)


def unknown_key(key: str, known: Collection[str]) -> str:
    close = nearest_key(key, known)
    return f'There is no option "{key}". ' + (f'Did you mean "{close}"?' if close else "Check its spelling.")


def parse_values(given: Mapping[str, Any], describe: Callable[[str], str] = flag_name) -> dict[str, Any]:
    """Check the values of known keys and drop the unset ones. `describe` says where the user wrote a key."""
    parsed = {}
    for key, value in given.items():
        if value is None:
            continue
        try:
            parsed[key] = PARSERS[key](value)
        except ValueError as expected:
            raise UsageError(f"{describe(key)} must be {expected}, not {value!r:.60}.") from None
    return parsed
