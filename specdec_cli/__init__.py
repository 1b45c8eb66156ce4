"""Speculative decoding for local GGUF models. These names are the public API, and load when they are first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specdec_cli.api.model import Model, Options, load
    from specdec_cli.api.stream import Stream
    from specdec_cli.decoding.stats import Stats
    from specdec_cli.engine import Logprob, Piece, Result
    from specdec_cli.errors import InvalidAnswer, PromptTooLong, SpecdecError, UsageError
    from specdec_cli.text.tools.calls import ToolCall

__version__ = "0.1.0"
__all__ = [
    "InvalidAnswer",
    "Logprob",
    "Model",
    "Options",
    "Piece",
    "PromptTooLong",
    "Result",
    "SpecdecError",
    "Stats",
    "Stream",
    "ToolCall",
    "UsageError",
    "load",
]

_MODULES = ("errors", "text.tools.calls", "decoding.stats", "api.model", "api.stream", "engine")  # Lightest first.


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if found := getattr(import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
