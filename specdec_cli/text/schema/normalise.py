"""Rewrites a schema into the few forms that llguidance can enforce."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from specdec_cli.text.schema.cases import Case, cases_of
from specdec_cli.text.schema.check import is_valid, other_property_schemas
from specdec_cli.text.schema.lark import FREE_PROPERTIES
from specdec_cli.text.schema.nodes import Node
from specdec_cli.text.schema.patterns import read_pattern
from specdec_cli.text.schema.scalars import complaint, scalar_schema
from specdec_cli.text.schema.source import BadSchema

MAX_CHOICES = 50_000

# What no grammar can enforce, by the type of value that it applies to.
_CHECKED_LATER = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}

Choice = dict[str, Any]


class Normalised(NamedTuple):
    """Every value is a $ref to a definition, which is an anyOf of flat choices that some document satisfies."""

    schema: dict[str, Any]
    deferred: list[str]  # The keywords, with their places, that only a check of the finished document enforces.


def normalise(root: Node) -> Normalised:
    return _Normaliser().run(root)


class _Normaliser:
    def __init__(self) -> None:
        self._references: dict[tuple[Node, ...], dict[str, str]] = {}
        self._values: list[tuple[Node, ...]] = []
        self._deferred: dict[str, None] = {}

    def run(self, root: Node) -> Normalised:
        start, size = self._reference([root]), 0
        definitions = {}
        for nodes in self._values:  # It grows meanwhile.
            choices = definitions[self._references[nodes]["$ref"]] = list(self._choices(nodes))
            if (size := size + sum(1 + len(choice.get("properties", ())) for choice in choices)) > MAX_CHOICES:
                raise BadSchema("it is too complex for a grammar. Use fewer alternatives or properties.")
        possible = _possible(definitions)
        if start["$ref"] not in possible:
            raise BadSchema(
                f"no value can be written for {self._blame(definitions, possible).pointer}. "
                "Look there for limits that contradict each other, or a required property that is forbidden or endless."
            )
        pruned = {
            reference.removeprefix("#/$defs/"): {
                "anyOf": [_prune(choice, possible) for choice in choices if _needs(choice) <= possible]
            }
            for reference, choices in definitions.items()
            if reference in possible
        }
        return Normalised({**start, "$defs": pruned, "x-guidance": {"lenient": True}}, list(self._deferred))

    def _blame(self, definitions: dict[str, list[Choice]], possible: set[str]) -> Node:
        """Follows required properties and items down to one that is impossible in itself."""
        nodes = {reference["$ref"]: nodes for nodes, reference in self._references.items()}
        path = list(definitions)[:1]
        for reference in path:
            path += [need for choice in definitions[reference] for need in _needs(choice) - possible - {*path}][:1]
        return nodes[path[-1]][0]

    def _reference(self, nodes: Iterable[Node]) -> dict[str, str]:
        key = tuple(dict.fromkeys(filter(None, nodes)))
        if key not in self._references:
            self._references[key] = {"$ref": f"#/$defs/{len(self._values)}"}
            self._values.append(key)
        return self._references[key]

    def _defer(self, nodes: Iterable[Node], keywords: Iterable[str]) -> None:
        used = (node.place(keyword) for node in nodes for keyword in keywords if node.get(keyword, False) is not False)
        self._deferred |= dict.fromkeys(used)

    def _defer_logic(self, case: Case) -> None:
        self._defer(case.nodes, ("not", "if"))
        for owner, index in case.chosen:
            if owner.place("oneOf") not in self._deferred and not case.is_exclusive(owner, index):
                self._defer([owner], ["oneOf"])

    def _choices(self, nodes: tuple[Node, ...]) -> Iterator[Choice]:
        values: list[Any] = []
        for case in cases_of(nodes):
            if (listed := case.values()) is not None:
                values += listed
                continue
            self._defer_logic(case)
            types = case.types()
            for kind in sorted(types):
                self._defer(case.nodes, _CHECKED_LATER.get(kind, ()))
            values += filter(case.admits, [True, False] * ("boolean" in types) + [None] * ("null" in types))
            for kind in sorted(types & {"string", "number" if "number" in types else "integer"}):
                yield from self._scalar(case, kind)
            if "array" in types:
                yield from self._array(case)
            if "object" in types:
                yield from self._object(case)
        if values:
            yield {"enum": values}

    def _scalar(self, case: Case, kind: str) -> Iterator[Choice]:
        schema, left_out = scalar_schema(case, kind)
        self._defer(case.nodes, left_out)
        yield from [schema] if schema else ()

    def _array(self, case: Case) -> Iterator[Choice]:
        def item(index: int) -> dict[str, str]:
            own = ([*node.get("prefixItems", ())[index:], node.get("items")][0] for node in case.nodes)
            return self._reference(filter(None, own))

        limits, fixed = case.limits("Items"), max(map(len, case.each("prefixItems")), default=0)
        if limits.get("minItems", 0) <= limits.get("maxItems", float("inf")):
            yield {"type": "array", "prefixItems": list(map(item, range(fixed))), "items": item(fixed), **limits}

    def _object(self, case: Case) -> Iterator[Choice]:
        names, name_schemas = case.written_names(), case.each("propertyNames")
        is_open = case.writes_other_names()
        patterns = list(case.names("patternProperties"))
        other_names: list[Choice] = []
        for key in cases_of(name_schemas) if is_open or patterns else ():
            if (values := key.values()) is not None:
                names |= dict.fromkeys(value for value in values if isinstance(value, str))
            elif "string" in key.types():
                self._defer_logic(key)
                other_names += self._scalar(key, "string")
        required = case.names("required")
        names = {name: None for name in names if all(is_valid(name, schema) for schema in name_schemas)}
        limits = case.limits("Properties")
        least, most = limits.get("minProperties", 0), limits.get("maxProperties", float("inf"))
        if required.keys() - names or max(least, len(required)) > most:
            return
        choice: Choice = {"type": "object", "required": list(required), "additionalProperties": False, **limits}
        choice["properties"] = {name: self._reference(case.for_property(name)) for name in names}
        if other_names:
            choice["propertyNames"] = {"anyOf": other_names}
            choice["patternProperties"] = dict(self._pattern_property(case, pattern) for pattern in patterns)
            if is_open:
                choice["additionalProperties"] = self._reference(case.each("additionalProperties"))
            if least > len(required) + 1:  # Undeclared names can repeat.
                self._defer(case.nodes, ["minProperties"])
        if len(names) - len(required) > FREE_PROPERTIES:  # The grammar does not count the rest.
            self._defer(case.nodes, ["minProperties", "maxProperties"])
        if other_names or least <= len(names):
            yield choice

    def _pattern_property(self, case: Case, pattern: str) -> tuple[str, dict[str, str]]:
        """For the names that match this pattern and no other."""
        reading = read_pattern(pattern)
        body = reading.must[0]
        if complaint(json.dumps({"type": "string", "allOf": [{"pattern": body}]})):
            body = "^(?s:.*)$"
        if not reading.is_exact or reading.must + reading.must_not != (body,):
            self._defer(case.nodes, ["patternProperties"])
        schemas: list[Node] = []
        for node in case.nodes:
            own = node.get("patternProperties", {})
            schemas += [own[pattern]] if pattern in own else other_property_schemas(node)
        return body, self._reference(schemas)


def _needs(choice: Choice) -> set[str]:
    """The definitions that every value of this choice uses."""
    parts = [choice["properties"][name] for name in choice.get("required", ())]
    if "items" in choice:
        parts = [*choice["prefixItems"], choice["items"]][: choice.get("minItems", 0)]
    return {part["$ref"] for part in parts}


def _possible(definitions: dict[str, list[Choice]]) -> set[str]:
    """The definitions that some finite document satisfies. The others would be dead ends for the model."""
    found, users = [], defaultdict(list)
    for reference, choices in definitions.items():
        for waiting in map(_needs, choices):
            found += [] if waiting else [reference]
            for needed in waiting:
                users[needed].append((reference, waiting))
    for needed in found:
        for reference, waiting in users.pop(needed, ()):
            waiting.remove(needed)
            found += [] if waiting else [reference]
    return set(found)


def _prune(choice: Choice, possible: set[str]) -> Choice:
    """Forbids the optional parts that nothing satisfies."""

    def part(schema: Any) -> Any:
        return schema if schema and schema["$ref"] in possible else False

    pruned = dict(choice)
    for keyword, value in choice.items():
        if keyword in ("items", "additionalProperties"):
            pruned[keyword] = part(value)
        elif keyword == "prefixItems":
            pruned[keyword] = list(map(part, value))
        elif keyword in ("properties", "patternProperties"):
            pruned[keyword] = {name: part(schema) for name, schema in value.items()}
    return pruned
