"""Unfolds allOf, anyOf and oneOf into cases: sets of schemas whose own keywords must all hold."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from specdec_cli.text.schema.check import is_valid, property_schemas
from specdec_cli.text.schema.deadline import seconds_left
from specdec_cli.text.schema.nodes import MAX_COUNT, TYPES, Node

MAX_CASES = 5000
_TAG_DEPTH = 3  # How far into an object to look for what tells the choices of a oneOf apart.
_UNFOLDED = ("allOf", "anyOf", "oneOf", "unevaluatedProperties", "unevaluatedItems")


class Case(NamedTuple):
    nodes: tuple[Node, ...] = ()
    chosen: tuple[tuple[Node, int], ...] = ()  # Each oneOf on the way, and the only choice that may match.

    def each(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def names(self, keyword: str) -> dict[str, None]:
        """Of "properties", "patternProperties" or "required", in order."""
        return dict.fromkeys(name for names in self.each(keyword) for name in names)

    def limits(self, counted: str) -> dict[str, int]:
        """The tightest limits on "Length", "Items" or "Properties"."""
        least, most = max(self.each(f"min{counted}"), default=0), min(self.each(f"max{counted}"), default=MAX_COUNT + 1)
        return ({f"min{counted}": least} if least else {}) | ({f"max{counted}": most} if most <= MAX_COUNT else {})

    def types(self) -> set[str]:
        """Any number may be an integer."""
        listed = ({names} if isinstance(names, str) else set(names) for names in self.each("type"))
        return set(TYPES).intersection(*(names | {"integer"} if "number" in names else names for names in listed))

    def listed(self) -> list[Any] | None:
        lists = [self.each("const")[:1]] if self.each("const") else self.each("enum")
        return lists[0] if lists else None

    def admits(self, value: Any) -> bool:
        if (listed := self.listed()) is not None and value not in listed:  # Far quicker than validating.
            return False
        return all(is_valid(value, _own_keywords(node)) for node in self.nodes)

    def values(self) -> list[Any] | None:
        """Every valid value, if the case lists them."""
        if (listed := self.listed()) is None:
            return None
        rivals = [rival for owner, index in self.chosen for rival in _rivals(owner, index)]
        nodes = [_own_keywords(node, listed) for node in self.nodes]
        valid = (value for value in listed if all(is_valid(value, node) for node in nodes))
        return [value for value in valid if not any(_admits(rival, value) for rival in rivals)]

    def for_property(self, name: str) -> tuple[Node, ...]:
        return tuple(schema for node in self.nodes for schema in property_schemas(node, name))

    def written_names(self) -> dict[str, None]:
        """The declared properties, and those that a condition may ask for."""
        names = self.names("properties") | self.names("required")
        conditional = self.each("then") + self.each("else")
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            conditional += [part for parts in self.each(keyword) for part in parts.values()]
        for part in conditional:
            if isinstance(part, list):
                names |= dict.fromkeys(part)
            else:
                for case in cases_of([part]):
                    names |= case.names("properties") | case.names("required")
        return names

    def writes_other_names(self) -> bool:
        """An object with declared properties gets others only if the schema asks for them."""
        if others := self.each("additionalProperties") or self.each("unevaluatedProperties"):
            return not any("false" in node for node in others)
        if self.each("patternProperties"):
            return False
        return not self.each("properties") or max(self.each("minProperties"), default=0) > len(self.written_names())

    def is_exclusive(self, owner: Node, index: int) -> bool:
        """A grammar can only say "any of", which is the same as "one of" if the choices never overlap."""
        others = (other for rival in _rivals(owner, index) for other in _known_cases((rival,)))
        return all(_excludes(self, other, _TAG_DEPTH) for other in others)


def cases_of(nodes: Iterable[Node], trail: tuple[Node, ...] = ()) -> list[Case]:
    cases = [Case()]
    for node in nodes:
        seconds_left()
        if node in trail:
            trail[-1].refuse("$ref", "leads back to itself. Refer to it only from a property or an item.")
        if "false" in node or not node.get("not", True):  # zod writes "never" as {"not": {}}.
            return []
        inner = (*trail, node)
        factors = [[Case((node,))]]
        if "allOf" in node:  # What a schema inherits comes before what it adds, unless it says otherwise.
            is_first = "properties" in node and list(node).index("allOf") < list(node).index("properties")
            factors.insert(0 if is_first else 1, cases_of(node["allOf"], inner))
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                factors.append(
                    [
                        Case(case.nodes, (*case.chosen, (node, index))) if keyword == "oneOf" else case
                        for index, choice in enumerate(node[keyword])
                        for case in cases_of([choice], inner)
                    ]
                )
        for factor in factors:
            if len(cases) * len(factor) > MAX_CASES:
                node.refuse(next(iter(node.keys() & _UNFOLDED), "allOf"), "is too complex. Use fewer alternatives.")
            cases = [Case(_union(a.nodes, b.nodes), _union(a.chosen, b.chosen)) for a in cases for b in factor]
    return cases


_known_cases = lru_cache(maxsize=512)(cases_of)  # Each choice of a oneOf is compared with all the others.


def _rivals(owner: Node, index: int) -> list[Node]:
    return [rival for other, rival in enumerate(owner["oneOf"]) if other != index]


def _union(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(first + second))


def _own_keywords(node: Node, known: list[Any] | None = None) -> Node:
    """Without the `known` list of values, which takes long to search for each of them."""
    own = Node(node.pointer)
    own.update((keyword, value) for keyword, value in node.items() if keyword not in _UNFOLDED)
    if known is not None and own.get("enum") is known:
        del own["enum"]
    return own


def _admits(node: Node, value: Any) -> bool:
    return node.get("const", value) == value and value in node.get("enum", [value]) and is_valid(value, node)


def _excludes(case: Case, rival: Case, depth: int) -> bool:
    """True only if nothing written for the case can be valid for the rival."""
    if (listed := case.listed()) is not None:
        return not any(rival.admits(value) and case.admits(value) for value in listed)
    if (listed := rival.listed()) is not None:
        return not any(map(case.admits, listed))
    shared = case.types() & rival.types()
    if shared != {"object"} or not depth:
        return not shared
    is_closed = not case.writes_other_names() and not case.each("patternProperties")
    if is_closed and rival.names("required").keys() - case.written_names():
        return True
    return any(
        all(
            _excludes(own, other, depth - 1)
            for own in _known_cases(case.for_property(name))
            for other in _known_cases(rival.for_property(name))
        )
        for name in case.names("required") | rival.names("required")
    )
