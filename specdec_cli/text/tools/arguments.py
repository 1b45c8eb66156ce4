"""The ways to write a call's arguments: each has its rules for the grammar, and its way back to JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

from specdec_cli.text.schema import Schema
from specdec_cli.text.schema.lark import scalar_rule, value_rule_name
from specdec_cli.text.tools.literals import ANY_TEXT, Literals, text_without

Choice = dict[str, Any]  # One alternative of a normalised schema.

_OTHER_KEY = "[A-Za-z0-9_.-]+"  # One that the schema allows and does not declare.


class Arguments(Protocol):
    """Those of one call."""

    def __init__(self, schema: Schema) -> None: ...

    def rules(self, name: str, literals: Literals) -> Iterator[str]:
        """In Lark. The rule `name` matches all that lies between the call's head and its tail."""

    def read(self, text: str) -> tuple[str, str | None]:
        """Take more text that the rules allow. Returns more JSON, and once they have ended, the text after them."""


class JsonArguments:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._depth = 0
        self._in_string = self._is_escaped = False

    def rules(self, name: str, literals: Literals) -> Iterator[str]:
        yield f'{name}: " "? {name}_json'
        yield self._schema.lark(f"{name}_json")

    def read(self, text: str) -> tuple[str, str | None]:
        text = text if self._depth else text.lstrip()
        for end, character in enumerate(text, 1):
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return text[:end], text[end:]
        return text, None


class XmlArguments:
    """<parameter=city>, the value and </parameter>, each on a line. A string is bare, and other values are JSON."""

    _VALUE_END, _END = "\n</parameter>\n", "</function>"

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._objects = _objects(schema)
        self._text = ""
        self._values: dict[str, Any] = {}

    def rules(self, name: str, literals: Literals) -> Iterator[str]:
        end = json.dumps(self._VALUE_END)

        def written(value: Choice) -> str:
            choices = _choices(self._schema, value)
            if any(choice.get("type") == "string" for choice in choices):
                return f"{name}_string"
            if all("enum" in choice for choice in choices):
                return literals.one_of(
                    *(f"\n{_bare(item)}{self._VALUE_END}" for one in choices for item in one["enum"])
                )
            return f'"\\n" {value_rule_name(f"{name}_json", value)} {end}'

        def members(choice: Choice) -> str:
            declared = {key: f"{_quoted(f'<parameter={key}>')} {written(value)}" for key, value in _properties(choice)}
            other = choice["additionalProperties"]
            return _members(choice, declared, other=other and f"/<parameter={_OTHER_KEY}>/ {written(other)}")

        yield f"{name}: {' | '.join(map(members, self._objects))}"
        yield rf"{name}_string[lazy]: /\n((?s:.*)\n)?<\/parameter>\n/"  # An empty string may have no line.
        yield self._schema.lark(f"{name}_json")

    def read(self, text: str) -> tuple[str, str | None]:
        self._text += text
        while self._VALUE_END in self._text:
            member, _, self._text = self._text.partition(self._VALUE_END)
            key, _, value = f"{member}\n".removeprefix("<parameter=").partition(">\n")
            self._values[key] = self._value(key, value.removesuffix("\n"))
        return (
            (json.dumps(self._values, ensure_ascii=False), self._text)
            if self._text.startswith(self._END)
            else ("", None)
        )

    def _value(self, key: str, text: str) -> Any:
        """The text is JSON where the schema allows the value that it spells, and otherwise a string."""
        schemas = filter(None, (one["properties"].get(key) or one["additionalProperties"] for one in self._objects))
        choices = [choice for schema in schemas for choice in _choices(self._schema, schema)]
        with suppress(ValueError, RecursionError):
            json.dumps(value := json.loads(text), allow_nan=False)
            kinds = {dict: ["object"], list: ["array"], int: ["integer", "number"], float: ["number"]}.get(
                type(value), []
            )
            if not any(choice.get("type") == "string" for choice in choices):
                return text if any(text in choice.get("enum", ()) for choice in choices) else value
            if any(
                choice.get("type") in kinds or text in map(_not_a_string, choice.get("enum", ())) for choice in choices
            ):
                return value
        return text


class GemmaArguments:
    """JSON with bare keys, and a token in place of each quote. The outer braces belong to the head and the tail."""

    _QUOTE, _END = '<|"|>', "}<tool_call|>"

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._text = ""

    def rules(self, name: str, literals: Literals) -> Iterator[str]:
        def members(choice: Choice) -> str:
            # The template shows the keys sorted, so the model writes them so.
            written = {
                key: f"{_quoted(key + ':')} {value_rule_name(name, value)}"
                for key, value in sorted(_properties(choice), key=lambda item: item[0].lower())
            }
            other = (
                choice["additionalProperties"]
                and f"/{_OTHER_KEY}:/ {value_rule_name(name, choice['additionalProperties'])}"
            )
            return _members(choice, written, '","', other)

        def rule(own_name: str, choice: Choice) -> str:
            if "enum" in choice:
                return f"{own_name}: {literals.one_of(*map(self._written, choice['enum']))}"
            if choice["type"] == "string":
                return f"{own_name}: {quote} {name}_string"
            if choice["type"] == "object":
                return f'{own_name}: "{{" {members(choice)} "}}"'
            if choice["type"] == "array":
                items = " | ".join(
                    value_rule_name(name, item) for item in [*choice["prefixItems"], choice["items"]] if item
                )
                return f'{own_name}: "[" ' + (f'(({items}) ("," ({items}))*)? ' if items else "") + '"]"'
            return scalar_rule(own_name, choice)

        (quote,) = literals.symbols(self._QUOTE)
        if quote.startswith('"'):
            yield f"{name}_string[lazy]: {ANY_TEXT} {quote}"
        else:
            yield f"{name}_string: {name.upper()}_TEXT? {quote}\n{name.upper()}_TEXT: {text_without(self._QUOTE)}"
        yield f"{name}: {' | '.join(map(members, _objects(self._schema)))}"
        for key, definition in self._schema.normalised.schema["$defs"].items():
            value = value_rule_name(name, {"$ref": key})
            choices = {f"{value}_choice{index}": choice for index, choice in enumerate(definition["anyOf"])}
            yield f"{value}: {' | '.join(choices)}"
            yield from (rule(own_name, choice) for own_name, choice in choices.items())

    def read(self, text: str) -> tuple[str, str | None]:
        self._text += text
        if self._END not in self._text:
            return "", None
        parts = self._text.split(self._QUOTE)  # Outside a string, inside one, outside...
        last = next((index for index in range(0, len(parts), 2) if self._END in parts[index]), None)
        if last is None:
            return "", None
        parts[last], _, rest = parts[last].partition(self._END)
        parts[0], rest = "{" + parts[0], self._QUOTE.join([rest, *parts[last + 1 :]])
        written = (
            _quoted(part) if index % 2 else re.sub(r"(?<=[{,])([^{}\[\],]+?):", lambda key: f"{_quoted(key[1])}:", part)
            for index, part in enumerate(parts[: last + 1])
        )
        return "".join(written) + "}", rest

    def _written(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._written(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._written, value))}]"
        return f"{self._QUOTE}{value}{self._QUOTE}" if isinstance(value, str) else json.dumps(value)


SYNTAXES: dict[str, type[Arguments]] = {"json": JsonArguments, "xml": XmlArguments, "gemma": GemmaArguments}


def _choices(schema: Schema, reference: Choice) -> Sequence[Choice]:
    choices: list[Choice] = schema.normalised.schema["$defs"][reference["$ref"].rpartition("/")[2]]["anyOf"]
    return choices


def _objects(schema: Schema) -> list[Choice]:
    return [choice for choice in _choices(schema, schema.normalised.schema) if choice.get("type") == "object"]


def _properties(choice: Choice) -> list[tuple[str, Choice]]:
    return [(key, value) for key, value in choice["properties"].items() if value]


def _members(choice: Choice, members: dict[str, str], separator: str = "", other: str = "") -> str:
    """The required members in order, and the optional ones anywhere among them."""
    required = [member for key, member in members.items() if key in choice["required"]]
    optional = " | ".join(filter(None, [*(member for member in members.values() if member not in required), other]))
    before, after = (f"(({optional}) {separator})*", f"({separator} ({optional}))*") if optional else ("", "")
    if required:
        return f"{before} {f' {after} {separator} '.join(required)} {after}"
    return f"(({optional}) {after})?" if optional else '""'


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _not_a_string(value: Any) -> str | None:
    return None if isinstance(value, str) else _bare(value)
