"""A normalised schema as rules in llguidance's Lark.

Strings and numbers go to llguidance as `%json`. Objects and arrays are laid out here, because `%json` fixes the order
of properties, so that a model which writes a later one first loses the optional ones before it.
"""

import json
from collections.abc import Iterable
from typing import Any

from specdec_cli.text.schema.decimals import decimals_within
from specdec_cli.text.schema.patterns import escape

FREE_PROPERTIES = 48  # Optional ones that can come in any order. Each takes a bit of a rule's parameter.

_PARAMETER_BITS = 64
_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}

# White space and digits have limits, so that a model cannot go on writing them.
_GAP = r"/ |\n( {1,40}|\t{1,10})?/?"
_COLON = '":" " "?'
_COMMA = f'"," {_GAP}'
_WHOLE = "-?(0|[1-9][0-9]{0,19})"
_UNBOUNDED = {"integer": f"/{_WHOLE}/", "number": rf"/{_WHOLE}(\.[0-9]{{1,17}})?([eE][-+]?[0-9]{{1,2}})?/"}


def schema_rules(schema: dict[str, Any], name: str = "start") -> str:
    """The rule `name` matches a document. The other rules' names begin with it, so several schemas can be combined."""
    return _Layout(name).write(schema)


def value_rule_name(prefix: str, reference: dict[str, Any]) -> str:
    return f"{prefix}_value{reference['$ref'].rpartition('/')[2]}"


def scalar_rule(name: str, schema: dict[str, Any]) -> str:
    if schema.keys() == {"type"} and schema["type"] in _UNBOUNDED:
        return f"{name}: {_UNBOUNDED[schema['type']]}"
    if schema["type"] == "number" and (decimals := decimals_within(schema["allOf"])):
        return _terminal_rule(name, decimals)
    if any("not" in condition for condition in schema.get("allOf", ())):
        return _string_rule(name, [schema])
    return f"{name}: %json {json.dumps(schema | {'x-guidance': _OPTIONS})}"


def _string_rule(name: str, schemas: list[dict[str, Any]], also: Iterable[str] = ()) -> str:
    """`%json` has no negation. These conditions see the text as it is written, so it cannot hold escapes."""

    def conditions(schema: dict[str, Any]) -> str:
        parts = [rf'/[^"\\\x00-\x1f]{{{schema.get("minLength", 0)},{schema.get("maxLength", "")}}}/']
        for part in schema.get("allOf", ()):
            parts.append(f"~/{part['not']['pattern']}/" if "not" in part else f"/{part['pattern']}/")
        return " & ".join([*parts, *also])

    return _terminal_rule(name, f'"\\"" ({" | ".join(map(conditions, schemas))}) "\\""')


def _terminal_rule(name: str, terminal: str) -> str:
    return f"{name}: {name.upper()}\n{name.upper()}: {terminal}"


def _literal(value: Any) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False).replace("\x7f", "\\u007f")


def _repeat(symbols: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"({symbols}){{{least},{'' if most is None else most}}}"


class _Layout:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._rules: list[str] = []
        self._names: dict[str, str] = {}

    def write(self, schema: dict[str, Any]) -> str:
        for key, definition in schema["$defs"].items():
            choices = dict.fromkeys(map(self._choice, definition["anyOf"]))
            self._rules.append(f"{self._value({'$ref': key})}: {' | '.join(choices)}")
        return "\n".join([f"{self._prefix}: {self._value(schema)}", *self._rules, ""])

    def _value(self, schema: dict[str, Any]) -> str:
        return value_rule_name(self._prefix, schema)

    def _choice(self, choice: dict[str, Any]) -> str:
        """The name of its rule, which equal choices share."""
        if (key := json.dumps(choice)) not in self._names:
            name = self._names[key] = f"{self._prefix}_choice{len(self._names)}"
            if "enum" in choice:
                self._rules.append(_terminal_rule(name, " | ".join(map(_literal, choice["enum"]))))
            elif choice["type"] == "array":
                self._array(name, choice)
            elif choice["type"] == "object":
                self._object(name, choice)
            else:
                self._rules.append(scalar_rule(name, choice))
        return self._names[key]

    def _array(self, name: str, schema: dict[str, Any]) -> None:
        items = [*(schema["prefixItems"] or [schema["items"]]), schema["items"]]
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if False in items:
            most = min(items.index(False), len(items) if most is None else most)
        fixed = items[:-1][:most]
        rest = ""
        if most != len(fixed):
            further = f"{_COMMA} {self._value(items[-1])}"
            rest = _repeat(further, max(least - len(fixed), 0), None if most is None else most - len(fixed))
        for index in reversed(range(len(fixed))):
            self._rules.append(f"{name}_item{index}: {_COMMA if index else _GAP} {self._value(fixed[index])} {rest}")
            rest = f"{name}_item{index}{'?' * (index >= max(least, 1))}"
        choices = [f'"[" {rest} {_GAP} "]"'] * bool(fixed) + ['"[" "]"'] * (not least)
        self._rules.append(f"{name}: {' | '.join(choices)}")

    def _object(self, name: str, schema: dict[str, Any]) -> None:
        """Required properties keep their order, which makes their names predictable. Optional ones come anywhere.

        Undeclared ones come after the required, which a model could otherwise put off for ever.
        A rule's parameter holds the place among the ordered members, a count of the others, and a bit for each
        optional property that was written. Optional properties for which no bit is left are ordered too.
        """
        required = set(schema["required"])
        members = {key: value for key, value in schema["properties"].items() if value}
        least, most = schema.get("minProperties", 0) - len(required), schema.get("maxProperties")
        most = None if most is None else most - len(required)
        place_end = max(len(members), 1).bit_length()
        count_end = place_end + max(least, most or 0, 1).bit_length()
        place, count = f"[0:{place_end}]", f"[{place_end}:{count_end}]"
        free = [key for key in members if key not in required][: min(FREE_PROPERTIES, _PARAMETER_BITS - count_end)]
        ordered = [key for key in members if key not in free]

        def member(key: str, rest: str = f"{name}_rest") -> str:
            return f"{_literal(key)} {_COLON} {self._value(members[key])} {rest}"

        in_order, last_required = [], 0
        for index, key in enumerate(ordered):
            if index == last_required:
                in_order.append(f"{member(key)}::incr({place}) %if eq({place}, {index})")
            else:  # It may skip members, so it clears the place and then sets it.
                is_next = f"and(ge({place}, {last_required}), le({place}, {index}))"
                cleared = 2**_PARAMETER_BITS - 2**place_end
                in_order.append(f"{member(key, f'{name}_after{index}')}::bit_and({cleared:#x}) %if {is_next}")
                # Without a condition, llguidance would inline this rule and lose its bit_or.
                self._rules.append(f"{name}_after{index}::_: {name}_rest::bit_or({index + 1}) %if is_zeros({place})")
            last_required = index + 1 if key in required else last_required
        anywhere = [f"{member(key)}::set_bit({bit}) %if bit_clear({bit})" for bit, key in enumerate(free, count_end)]
        others = [f"{key} {_COLON} {self._value(value)} {name}_rest::_" for key, value in self._others(name, schema)]
        has_room = "true" if most is None else f"lt({count}, {most})"
        has_bit = f"not(is_ones([{count_end}:{count_end + len(free)}]))"
        has_required = f"ge({place}, {last_required})"

        def step(before_member: str, before_end: str) -> list[str]:
            ways = [
                (in_order, f"{name}_ordered::_ %if lt({place}, {len(ordered)})"),
                (anywhere, f"{name}_free::incr({count}) %if and({has_room}, {has_bit})"),
                (others, f"{name}_other::incr({count}) %if and({has_room}, {has_required})"),
            ]
            end = f'{before_end} "}}" %if and({has_required}, ge({count}, {max(least, 0)}))'
            return [*(f"{before_member} {way}" for members, way in ways if members), end]

        parts = {"first": step(_GAP, ""), "rest": step(_COMMA, _GAP)}
        parts |= {"ordered": in_order, "free": anywhere, "other": others}
        self._rules.append(f'{name}: "{{" {name}_first::0')
        self._rules += [f"{name}_{part}::_: {' | '.join(choices)}" for part, choices in parts.items() if choices]

    def _others(self, name: str, schema: dict[str, Any]) -> Iterable[tuple[str, dict[str, Any]]]:
        """Rules for undeclared names, with their values. A declared name again would replace the valid value."""
        patterns = schema.get("patternProperties", {})
        for index, (own, value) in enumerate([*patterns.items(), (None, schema["additionalProperties"])]):
            if not value:
                continue
            conditions = [f"{'~' * (pattern != own)}/{pattern}/" for pattern in patterns]
            if schema["properties"]:
                conditions.append(f"~/({'|'.join(''.join(map(escape, key)) for key in schema['properties'])})/")
            keys = schema["propertyNames"]["anyOf"]
            if conditions:
                self._rules.append(_string_rule(f"{name}_key{index}", keys, conditions))
            yield f"{name}_key{index}" if conditions else f"({' | '.join(map(self._choice, keys))})", value
