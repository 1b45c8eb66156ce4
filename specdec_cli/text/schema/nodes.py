"""Reads a schema of any draft into linked nodes, with only well-formed keywords and no $ref left to follow."""

import difflib
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from specdec_cli.text.schema.deadline import seconds_left
from specdec_cli.text.schema.patterns import BadPattern, read_pattern
from specdec_cli.text.schema.source import BadSchema, quote

if TYPE_CHECKING:
    from referencing._core import Resolver

MAX_COUNT = 1_000_000
MAX_NOTICES = 5
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


class Node(dict[str, Any]):
    """A schema in the 2020-12 draft. A $ref becomes part of allOf, so nodes form cycles, and compare by identity."""

    def __init__(self, pointer: str) -> None:
        self.pointer = quote(pointer, 120)[1:-1]

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return self.pointer

    def place(self, keyword: str) -> str:
        return f"{quote(keyword)} at {self.pointer}"

    def refuse(self, keyword: str, reason: str) -> NoReturn:
        raise BadSchema(f"{self.place(keyword)} {reason}")


def _is_type(value: Any) -> bool:
    return value in TYPES or (isinstance(value, list) and bool(value) and all(name in TYPES for name in value))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


_ONE_SCHEMA = (
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_LEAST = ("minItems", "minLength", "minProperties", "minContains")
_MOST = ("maxItems", "maxLength", "maxProperties", "maxContains")

_Shape = tuple[str, Callable[[Any], bool]]
_SHAPES: dict[str, _Shape] = {
    "type": (f"one of {', '.join(TYPES)}, or a list of them", _is_type),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "const": ("a value", lambda _: True),
    "required": ("a list of property names", _is_names),
    "dependentRequired": ("lists of names", lambda value: type(value) is dict and all(map(_is_names, value.values()))),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
    **dict.fromkeys(_ONE_SCHEMA, ("a schema", lambda value: isinstance(value, dict | bool))),
    **dict.fromkeys(_SCHEMA_LISTS, ("a list of schemas", lambda value: isinstance(value, list))),
    **dict.fromkeys(_SCHEMA_MAPS, ("an object of schemas", lambda value: isinstance(value, dict))),
    **dict.fromkeys(_LEAST + _MOST, ("a whole number from 0 up", lambda v: _is_number(v) and v >= 0 == v % 1)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), ("a number", _is_number)),
    **dict.fromkeys(("$ref", "pattern", "format"), ("a string", lambda value: isinstance(value, str))),
}
_SPELLINGS = {keyword.lower(): keyword for keyword in _SHAPES}


class Reader:
    def __init__(self, document: Any) -> None:
        self.notices: list[str] = []
        self._unknown: set[str] = set()
        self._nodes: dict[int, Node] = {}
        self._unread: list[tuple[Node, dict[str, Any], Resolver[Any]]] = []
        dialect = document.get("$schema") if isinstance(document, dict) else None
        self._draft = specification_with(str(dialect), default=DRAFT202012)
        # An empty registry has no way to fetch or open anything.
        self._resolver = Registry().resolver_with_root(self._draft.create_resource({}))
        with suppress(AttributeError, TypeError, ValueError):  # An $id that is no address.
            self._resolver = Registry().resolver_with_root(self._draft.create_resource(document))
        self.root = self._node(document, "#", self._resolver)
        for node, schema, resolver in self._unread:
            seconds_left()
            self._read(node, schema, resolver)
        used = {keyword: node for node in self._nodes.values() for keyword in node}
        if "patternProperties" in used and "unevaluatedProperties" in used:
            # jsonschema would match those patterns itself, with no time limit.
            reason = "cannot be checked in a schema that has patternProperties. Use additionalProperties."
            used["unevaluatedProperties"].refuse("unevaluatedProperties", reason)

    def _node(self, schema: Any, pointer: str, resolver: Resolver[Any]) -> Node:
        node = Node(pointer)
        if isinstance(schema, bool):
            node.update({} if schema else {"false": True})
            return node
        if not isinstance(schema, dict):
            raise BadSchema(f"the value at {node.pointer} is not a schema. Write an object, true or false.")
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = node
            self._unread.append((node, schema, resolver))
        return self._nodes[id(schema)]

    def _read(self, node: Node, schema: dict[str, Any], resolver: Resolver[Any]) -> None:
        def child(value: Any, *steps: str | int) -> Node:
            path = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)
            inner = resolver
            with suppress(AttributeError, TypeError, ValueError):
                inner = resolver.in_subresource(self._draft.create_resource(value))
            return self._node(value, node.pointer + path, inner)

        for keyword, value in _modernise(schema).items():
            if keyword not in _SHAPES:
                self._note_unknown(node, keyword)
                continue
            _check_shape(node, keyword, value)
            if keyword in _ONE_SCHEMA:
                node[keyword] = child(value, keyword)
            elif keyword in _SCHEMA_LISTS:
                node.setdefault(keyword, []).extend(child(item, keyword, index) for index, item in enumerate(value))
            elif keyword in _SCHEMA_MAPS:
                is_list = _is_names if keyword == "dependencies" else lambda _: False
                node[keyword] = {key: v if is_list(v) else child(v, keyword, key) for key, v in value.items()}
            elif keyword == "$ref":
                node.setdefault("allOf", []).append(self._target(node, value, resolver))
            else:
                node[keyword] = int(value) if keyword in _LEAST + _MOST else value
        # Pydantic leaves a tag that has a default out of "required", and then rejects a document without it.
        discriminator = schema.get("discriminator")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if isinstance(tag, str) and node.keys() & {"oneOf", "anyOf"}:
            node["required"] = [*node.get("required", ()), tag]

    def _target(self, node: Node, reference: str, resolver: Resolver[Any]) -> Node:
        # Generators put an id on every part, and still mean the whole file by "#".
        for scope in (resolver, self._resolver):
            with suppress(Unresolvable, AttributeError, TypeError, ValueError):
                found = scope.lookup(reference)
                return self._node(found.contents, reference, found.resolver)
        if reference.startswith("#"):
            reason = f"points to {quote(reference)}, which is not in the file. Correct the path."
        else:
            reason = f"points outside the file, to {quote(reference)}. Copy that schema into $defs."
        raise BadSchema(f"{node.place('$ref')} {reason}")

    def _note_unknown(self, node: Node, keyword: str) -> None:
        if keyword in ("$dynamicRef", "$recursiveRef"):
            node.refuse(keyword, "is not supported. Use $ref.")
        if keyword in self._unknown or keyword.startswith(("x-", "_")) or len(self.notices) >= MAX_NOTICES:
            return
        self._unknown.add(keyword)
        if close := difflib.get_close_matches(keyword[:40].lower(), _SPELLINGS, 1, 0.8 if len(keyword) > 4 else 0.75):
            meant = _SPELLINGS[close[0]]
            self.notices.append(f'{node.place(keyword)} is no keyword, so it is ignored. Did you mean "{meant}"?')


def _modernise(schema: dict[str, Any]) -> dict[str, Any]:
    """Respells what older drafts wrote another way."""
    schema = dict(schema)
    rest = schema.pop("additionalItems", True)
    if isinstance(schema.get("items"), list) and "prefixItems" not in schema:
        schema |= {"prefixItems": schema["items"], "items": rest}
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    return schema


def _check_shape(node: Node, keyword: str, value: Any) -> None:
    shape, fits = _SHAPES[keyword]
    if not fits(value):
        node.refuse(keyword, f"must be {shape}. Correct it.")
    if keyword in _LEAST and value > MAX_COUNT:
        node.refuse(keyword, f"is above {MAX_COUNT:,}. Lower it.")
    for pattern in [value] if keyword == "pattern" else value if keyword == "patternProperties" else ():
        try:
            read_pattern(pattern)
        except BadPattern as error:
            node.refuse(keyword, f"cannot be used: {error}. Correct it.")
