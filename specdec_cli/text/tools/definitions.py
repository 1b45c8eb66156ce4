"""The tools that a request offers, and which of them the model may or must call."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from specdec_cli.errors import UsageError

if TYPE_CHECKING:
    from specdec_cli.text.schema import Schema

MAX_TOOLS = 128
_EXAMPLE = '{"type": "function", "function": {"name": "get_time", "parameters": {...}}}'


class Tools(NamedTuple):
    definitions: list[dict[str, Any]]  # All that the template shows.
    schemas: dict[str, Schema]  # Of those that may be called, by name.
    required: bool
    parallel: bool


def read_tools(given: Any, choice: Any, parallel: Any) -> Tools | None:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`. None if nothing may be called."""
    if not isinstance(parallel, bool):
        raise UsageError('"parallel_tool_calls" must be true or false.')
    if choice == "none" or (not given and choice in (None, "auto")):
        return None
    if not isinstance(given, list | tuple) or not 0 < len(given) <= MAX_TOOLS:
        raise UsageError(f'"tools" must be a list of 1 to {MAX_TOOLS} objects such as {_EXAMPLE}.')
    functions = [_function(tool, f"tools[{index}]") for index, tool in enumerate(given)]
    schemas = {
        function["name"]: _schema(json.dumps(function["parameters"]), function["name"]) for function in functions
    }
    if len(schemas) < len(functions):
        raise UsageError('Two of the "tools" have the same name. Rename one.')
    if choice not in (None, "auto", "required"):
        function = choice.get("function") if isinstance(choice, Mapping) else None
        name = str(function.get("name")) if isinstance(function, Mapping) else ""
        if name not in schemas:
            raise UsageError(
                '"tool_choice" must be "auto", "none", "required", '
                'or {"type": "function", "function": {"name": ...}} with the name of one of the tools.'
            )
        schemas, parallel = {name: schemas[name]}, False
    definitions = [{"type": "function", "function": function} for function in functions]
    return Tools(definitions, schemas, choice not in (None, "auto"), parallel)


def _function(tool: Any, place: str) -> dict[str, Any]:
    try:
        function = json.loads(json.dumps(tool["function"], allow_nan=False))
        name, description = function["name"], function.get("description") or ""
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        is_sound = re.fullmatch(r"[\w.:-]{1,128}", name, re.ASCII) and parameters.get("type", "object") == "object"
    except TypeError, KeyError, AttributeError, ValueError, RecursionError:
        is_sound = False
    if not is_sound or not isinstance(description, str):
        raise UsageError(
            f"{place} must be like {_EXAMPLE}: a name of letters, digits, _ and -, and the schema of an object."
        )
    return {"name": name, "description": description, "parameters": {"type": "object"} | parameters}


@lru_cache(maxsize=MAX_TOOLS)  # An agent sends the same tools with every request.
def _schema(parameters: str, name: str) -> Schema:
    from specdec_cli.text.schema import read_schema  # Slow to import.

    return read_schema(parameters, f"the parameters of {name}")
