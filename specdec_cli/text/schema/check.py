"""Validates a finished document with jsonschema."""

import json
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker, ValidationError, validators

from specdec_cli.text.schema import deadline
from specdec_cli.text.schema.nodes import Node
from specdec_cli.text.schema.patterns import BadPattern, matches, read_pattern
from specdec_cli.text.schema.source import quote

_Errors = Iterator[ValidationError]
_Keyword = Callable[..., _Errors]


def violation(root: Node, text: str) -> str | None:
    """What keeps a document from being valid, if anything."""
    try:
        with deadline.time_limit():
            error = next(_validator(root).iter_errors(json.loads(text)), None)
    except TimeoutError:
        return f"checking it took over {deadline.SECONDS} seconds"
    except RecursionError:
        return "it is nested too deeply to check, or the schema leads back to itself"
    except ValueError, OverflowError:
        return "it cannot be read as JSON"
    if error is None:
        return None
    return f"the value at {quote(error.json_path, 120)[1:-1]} breaks {error.schema.place(str(error.validator))}"


def is_valid(value: Any, node: Node) -> bool:
    return bool(_validator(node).is_valid(value))


def property_schemas(node: Node, name: str) -> list[Node]:
    """All of the node's schemas that apply to a property."""
    found = [node["properties"][name]] if name in node.get("properties", ()) else []
    found += [schema for pattern, schema in node.get("patternProperties", {}).items() if matches(pattern, name)]
    return found or other_property_schemas(node)


def other_property_schemas(node: Node) -> list[Node]:
    return [node["additionalProperties"]] if "additionalProperties" in node else []


def _properties(validator: Any, argument: Any, instance: Any, node: Node) -> _Errors:
    """Stands for three keywords, as jsonschema's own would match patterns with no time limit."""
    if isinstance(instance, dict) and argument is next(node[keyword] for keyword in _PROPERTIES if keyword in node):
        for name, value in instance.items():
            for schema in property_schemas(node, name):
                yield from validator.descend(value, schema, path=name)


def _test(fails: Callable[[Any, Any], bool]) -> _Keyword:
    def keyword(validator: Any, argument: Any, instance: Any, node: Node) -> _Errors:
        if fails(argument, instance):
            yield ValidationError("")

    return keyword


def _timed(keyword: _Keyword) -> _Keyword:
    def timed(validator: Any, argument: Any, instance: Any, node: Node) -> _Errors:
        deadline.seconds_left()
        return keyword(validator, argument, instance, node)

    return timed


_PROPERTIES = ("properties", "patternProperties", "additionalProperties")
_KEYWORDS: dict[str, Any] = {
    **Draft202012Validator.VALIDATORS,
    **dict.fromkeys(_PROPERTIES, _properties),
    "dependencies": Draft7Validator.VALIDATORS["dependencies"],
    "false": _test(lambda _, value: True),
    "pattern": _test(lambda pattern, value: isinstance(value, str) and not matches(pattern, value)),
    # In decimals: as floats, 0.07 is no multiple of 0.01.
    "multipleOf": _test(lambda unit, n: type(n) in (int, float) and Fraction(str(n)) % Fraction(str(unit)) != 0),
}
_Validator = validators.create({}, {name: _timed(keyword) for name, keyword in _KEYWORDS.items()})

FORMAT_CHECKER = FormatChecker(())
FORMAT_CHECKER.checkers.update(Draft202012Validator.FORMAT_CHECKER.checkers)
FORMAT_CHECKER.checks("regex", BadPattern)(lambda value: not isinstance(value, str) or bool(read_pattern(value)))


def _validator(node: Node) -> Any:
    return _Validator(node, format_checker=FORMAT_CHECKER)
