"""The schemas of strings and numbers, cut down to what llguidance can enforce."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from specdec_cli.text.schema.cases import Case
from specdec_cli.text.schema.check import FORMAT_CHECKER
from specdec_cli.text.schema.formats import FORMATS
from specdec_cli.text.schema.lark import scalar_rule
from specdec_cli.text.schema.patterns import read_pattern

LARGEST = 2**63 - 1024  # llguidance holds a bound as a float, and then as a signed 64-bit integer.

_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}

_Attempts = Iterator[tuple[dict[str, Any], list[str]]]


def scalar_schema(case: Case, kind: str) -> tuple[dict[str, Any] | None, list[str]]:
    """None if no value fits. The list holds the keywords that are not wholly enforced."""
    for schema, left_out in _strings(case) if kind == "string" else _numbers(case, kind):
        if not (error := complaint(json.dumps(schema))):
            return schema, left_out
        # Our pattern for a format is narrower than the format, so it may be to blame.
        if "Unsatisfiable" in error and not (kind == "string" and case.each("format") and "format" not in left_out):
            break
    return None, []


@lru_cache(maxsize=1024)
def complaint(schema: str) -> str:
    """What llguidance has against a scalar's schema. Empty if nothing."""
    return LLMatcher.validate_grammar(scalar_rule("start", json.loads(schema)))


def _strings(case: Case) -> _Attempts:
    """Ever looser schemas."""
    plain = {"type": "string", **case.limits("Length")}
    patterns = [read_pattern(pattern) for pattern in case.each("pattern")]
    formats = [read_pattern(FORMATS[name]) for name in case.each("format") if name in FORMATS]
    loose = ["pattern"] * any(not pattern.is_exact for pattern in patterns)
    loose += ["format"] * any(name in FORMAT_CHECKER.checkers.keys() - FORMATS.keys() for name in case.each("format"))
    for kept, left_out in ((patterns + formats, []), (patterns, ["format"]), ([], ["pattern", "format"])):
        conditions: list[Any] = [{"pattern": text} for pattern in kept for text in pattern.must]
        conditions += [{"not": {"pattern": text}} for pattern in kept for text in pattern.must_not]
        yield plain | ({"allOf": conditions} if conditions else {}), loose + left_out


def _numbers(case: Case, kind: str) -> _Attempts:
    bounds = [(keyword, limit) for keyword in _BOUNDS for limit in case.each(keyword)]
    for name in case.each("format"):
        if sized := re.fullmatch("(u?)int(8|16|32|64)", name):  # From OpenAPI and Rust.
            count = 2 ** int(sized[2])
            lowest = 0 if sized[1] else -count // 2
            bounds += [("minimum", lowest), ("maximum", lowest + count - 1)]
    limits = [{keyword: limit} for keyword, limit in bounds if limit * _BOUNDS[keyword] < LARGEST]
    units = [{"multipleOf": unit} for unit in case.each("multipleOf")]
    for kept, left_out in ((limits + units, []), (limits, ["multipleOf"])):
        if (bounds or kept) and all(limit * _BOUNDS[keyword] >= -LARGEST for keyword, limit in bounds):
            yield {"type": kind, "minimum": -LARGEST, "maximum": LARGEST, "allOf": kept}, left_out
    yield {"type": kind}, ["multipleOf", *_BOUNDS]
