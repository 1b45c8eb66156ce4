"""YAML profiles, which name a pair of models and its settings, and how they combine with flags."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import yaml

from specdec_cli.config.options import MODEL_KEYS, PARSERS, Settings, flag_name, nearest_key, parse_values
from specdec_cli.errors import UsageError
from specdec_cli.models.reference import is_name_and_tag, parse_reference
from specdec_cli.models.resolve import find_stored
from specdec_cli.reporting import Reporter
from specdec_cli.system.storage import atomic_path

DEFAULT_PROFILE = "smollm2"
MAX_PROFILE_BYTES = 256 * 1024

_SUFFIXES = (".yaml", ".yml")
_KEYS = (*PARSERS, "description", "measured")
_FLAGS_WITHOUT_KEYS = ("prompt", "file", "predict", "schema", "grammar_file", "json", "quiet", "color", "profile")
_YAML_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Profile:
    name: str
    path: Path
    description: str
    measured: bool
    values: dict[str, Any]  # Parsed, and keyed by Settings field. Model paths are absolute.


@dataclass(frozen=True)
class BrokenProfile:
    name: str
    path: Path
    error: str


def build_settings(flags: Mapping[str, Any], profile: str | None) -> Settings:
    """Flags override the profile, which overrides the defaults. A flag that was not given is None."""
    given = parse_values(flags)
    if given.get("raw"):
        given = {"system": None, "chat_template_file": None} | given
    if "model" in given:
        inherited = load_profile(profile).values if profile is not None else {}
        # A profile's draft belongs to the profile's target, and another target may have another tokenizer.
        return Settings(
            **{key: value for key, value in inherited.items() if key not in MODEL_KEYS} | given,
            finds_draft=profile is None,
        )
    chosen = load_profile(profile) if profile is not None else _default_profile()
    if "model" not in chosen.values:
        raise UsageError(f"{chosen.path} names no model. Add a `model` key to it, or pass -m.")
    return Settings(**chosen.values | given)


def load_profile(name_or_path: str) -> Profile:
    files = _profile_files()
    if path := files.get(_canonical_name(name_or_path)):
        return _read_profile(path)
    path = Path(os.path.expanduser(name_or_path))  # noqa: PTH111  Path.expanduser raises on an unknown ~user.
    if path.suffix.lower() in _SUFFIXES or (name_or_path and (path.name != name_or_path or os.path.lexists(path))):
        return _read_profile(path)
    raise UsageError(f"There is no profile named {name_or_path!r}. Give a YAML file, or one of: {', '.join(files)}.")


def list_profiles() -> list[Profile | BrokenProfile]:
    """Built-in and user profiles, by name."""
    profiles: list[Profile | BrokenProfile] = []
    for path in _profile_files().values():
        try:
            profiles.append(_read_profile(path))
        except UsageError as error:
            profiles.append(BrokenProfile(path.stem, path, str(error)))
    return profiles


def new_profile_path(name_or_path: str, replace: bool) -> Path:
    """Where a profile of this name would be saved."""
    path = Path(name_or_path)
    if path.suffix.lower() not in _SUFFIXES:
        if not re.fullmatch(r"\w[\w.-]*", name_or_path):
            raise UsageError(f"{name_or_path!r} cannot name a profile. Give a plain name, or a path ending in .yaml.")
        taken = _profile_files().get(_canonical_name(name_or_path))
        if taken and not replace:
            raise UsageError(f"The profile {taken} exists. Choose another name, or pass --force.")
        path = taken if taken and taken.parent == user_profile_folder() else user_profile_folder() / f"{path}.yaml"
    if os.path.lexists(path) and not replace:
        raise UsageError(f"{path} exists. Choose another name, or pass --force.")
    return path


def save_profile(path: Path, model: str, draft: str | None, replace: bool) -> None:
    references = {"model": model} | ({"model_draft": draft} if draft else {})
    entries = {"description": "Chosen by specdec pair."} | {
        key: str(parsed.absolute())
        if isinstance(parsed := parse_reference(reference), Path) and parsed.exists()
        else reference
        for key, reference in references.items()
    }
    with atomic_path(new_profile_path(str(path), replace)) as partial:
        partial.write_bytes(yaml.safe_dump(entries, sort_keys=False, allow_unicode=True, encoding="utf-8"))


def user_profile_folder() -> Path:
    return platformdirs.user_config_path("specdec", appauthor=False) / "profiles"


def builtin_profile_folder() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    shipped = package / "builtin_profiles"
    return shipped if shipped.is_dir() else package.parent / "profiles"


def _default_profile() -> Profile:
    if not (name := os.environ.get("SPECDEC_PROFILE")):
        return load_profile(DEFAULT_PROFILE)
    try:
        return load_profile(name)
    except UsageError as error:
        raise UsageError(f"SPECDEC_PROFILE: {error}") from None


def _canonical_name(name: str) -> str:
    return name.lower().replace("_", "-")


def _profile_files() -> dict[str, Path]:
    """A later file shadows an earlier one: the user's over the built-in, and .yaml over .yml."""
    files = {}
    for folder in (builtin_profile_folder(), user_profile_folder()):
        with suppress(OSError):  # The user's folder may be missing, or under someone else's home.
            for path in sorted(folder.iterdir(), reverse=True):
                if path.suffix.lower() in _SUFFIXES and not path.name.startswith("."):
                    files[_canonical_name(path.stem)] = path
    return dict(sorted(files.items()))


def _read_profile(path: Path) -> Profile:
    entries = _read_entries(path)
    description, measured = entries.pop("description", None), entries.pop("measured", None)
    if not isinstance(description, str | None):
        raise UsageError(f"{path}: description must be text (put it in quotes).")
    if not isinstance(measured, bool | None):
        raise UsageError(f"{path}: measured must be true or false.")
    values = parse_values(entries, lambda key: f"{path}: {key}")
    for key in values.keys() & MODEL_KEYS:
        if isinstance(model := parse_reference(values[key], base=path.resolve().parent), Path) and (
            model.exists() or not is_name_and_tag(values[key])
        ):
            values[key] = str(model if model.exists() else find_stored(values[key], Reporter()) or model)
    if template := values.get("chat_template_file"):
        values["chat_template_file"] = str(path.resolve().parent / os.path.expanduser(template))  # noqa: PTH111
    return Profile(path.stem, path, (description or "").strip(), bool(measured), values)


def _read_entries(path: Path) -> dict[str, Any]:
    """Works on YAML's nodes: loading would drop a duplicate key silently, and forget the lines."""
    entries: dict[str, Any] = {}
    for key_node, value_node in _read_mapping(path).value:
        place = f"{path}, line {key_node.start_mark.line + 1}"
        written = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
        key = written.strip().lower().replace("-", "_")
        if key not in _KEYS:
            raise UsageError(f"{place}: unknown key {written!r:.60}. {_advice_on_key(key)}")
        if key in entries:
            raise UsageError(f"{place}: {key} is set twice. Remove one.")
        if isinstance(value_node, yaml.SequenceNode):
            entries[key] = [_scalar(item, f"{place}: {key}") for item in value_node.value]
        else:
            entries[key] = _scalar(value_node, f"{place}: {key}")
    return entries


def _read_mapping(path: Path) -> yaml.MappingNode:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PROFILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the profile {path} ({error.strerror}). Check the path.") from None
    if len(data) > MAX_PROFILE_BYTES:
        raise UsageError(f"{path} is over {MAX_PROFILE_BYTES // 1024} KiB, too big for a profile. A model goes to -m.")
    try:
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line, text = (error.problem_mark.line + 1, error.problem_mark.buffer) if error.problem_mark else (1, "")
        # Text copied from a web page looks right, but YAML does not count these as spaces.
        remedy = "Retype the no-break spaces" if "\xa0" in (text or "") else "Check that line and the one before"
        raise UsageError(f"{path}, line {line}: not valid YAML ({error.problem}). {remedy}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not plain text. Save it as UTF-8.") from None
    except ValueError, OverflowError:
        raise UsageError(f"{path} holds an escape that is no Unicode character. Correct or remove it.") from None
    except RecursionError:
        root = None
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold `key: value` lines, such as `model: target.gguf`.")
    return root


def _scalar(node: yaml.Node, place: str) -> str | bool | None:
    """Numbers stay text for the setting's own parser, because YAML would read 010 as 8 and 1:30 as 90."""
    kind = node.tag.removeprefix(_YAML_TAG)
    if not isinstance(node, yaml.ScalarNode) or kind not in ("str", "int", "float", "timestamp", "bool", "null"):
        raise UsageError(f"{place} must be a plain value. If it is text, put it in quotes.")
    text: str = node.value
    if kind == "bool":
        return yaml.SafeLoader.bool_values.get(text.lower(), text)
    return None if kind == "null" else text


def _advice_on_key(key: str) -> str:
    if key in _FLAGS_WITHOUT_KEYS:
        return f"A profile cannot hold that: pass {flag_name(key)}."
    close = nearest_key(key, _KEYS)
    return f"Did you mean {close}?" if close else "A key is a setting's long flag: see specdec generate --help."
