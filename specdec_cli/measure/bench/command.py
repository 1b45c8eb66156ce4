"""The shortest `specdec generate` command that runs with given settings."""

import json
import shlex
from dataclasses import fields, replace
from typing import Any

from specdec_cli.config.options import USE_NO_DRAFT, Settings, flag_name
from specdec_cli.config.profiles import build_settings
from specdec_cli.measure.bench.arms import PLAIN

_OF_ONE_JOB = ("system", "max_tokens", "stop", "seed", "cache", "finds_draft")
_SHORT_FLAGS = {"model_draft": "-md"}


def generate_command(wanted: Settings, profile: str | None, names_model: bool) -> str:
    """`profile` is the one in force, if the user chose it. `names_model` says that they passed -m."""
    words = ["specdec", "generate", *(["--profile", profile] if profile else [])]
    given = None if names_model else build_settings({}, profile)
    # No flag takes a profile's draft away, except -m.
    if given is None or (given.model_draft and not wanted.model_draft and wanted.method not in USE_NO_DRAFT):
        words += ["-m", str(wanted.model)]
        given = build_settings({"model": wanted.model}, profile)
        if not (names_model or profile):  # Alone, -m would find a draft by itself.
            wanted = replace(wanted, no_draft=True)
    given = replace(given, strategy=given.strategy or "auto")
    idle = [*_OF_ONE_JOB, *(["draft_max"] if wanted.method == PLAIN else [])]
    idle += ["model_stage"] if wanted.method != "staged" else []
    for key in (setting.name for setting in fields(Settings)):
        value = getattr(wanted, key)
        if key not in idle and value is not None and value != getattr(given, key):
            words += _flag(key, value)
    return shlex.join(words)


def _flag(key: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag_name(key if value else f"no_{key}")]
    if isinstance(value, tuple):
        value = ",".join(item if isinstance(item, str) else "=".join(item) for item in value)
    return [_SHORT_FLAGS.get(key, flag_name(key)), json.dumps(value) if isinstance(value, dict) else str(value)]
