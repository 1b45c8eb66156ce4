"""What decoding cannot enforce is named in a notice, and checked on the finished document."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from specdec_cli.errors import UsageError
from specdec_cli.text.schema import deadline, read_schema

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("keyword", "schema", "valid", "invalid"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ("contains", {"type": "array", "contains": STRING}, [1, "a"], [1]),
        ("not", STRING | {"not": {"const": "a"}}, "b", "a"),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1.5, 1),
        ("dependentRequired", {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ("dependencies", {"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ("unevaluatedProperties", {"properties": {"a": {}}, "unevaluatedProperties": STRING}, {"b": ""}, {"b": 1}),
        ("minProperties", {"type": "object", "minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}),
        ("pattern", STRING | {"pattern": r"^(a|b)\1$"}, "aa", "ab"),
        ("pattern", STRING | {"pattern": r"^\p{L}(?<!é)\d$"}, "ü1", "ü1\n"),
        ("pattern", STRING | {"pattern": r"\bx"}, "a x", "ax"),
        ("format", STRING | {"format": "regex"}, "a+", "(a"),
    ],
)
def test_a_failure_names_the_keyword(keyword, schema, valid, invalid):
    read = read_schema(schema, "s.json")
    assert read.notices == [f'In s.json, "{keyword}" at # can be checked only on the finished answer.']
    assert read.violation(json.dumps(valid)) is None
    assert read.violation(json.dumps(invalid)) == f'the value at $ breaks "{keyword}" at #'


def test_a_failure_gives_its_place_in_the_document_and_the_schema():
    read = read_schema({"items": {"if": {"required": ["a"]}, "then": {"properties": {"b": STRING}}}}, "s.json")
    reason = 'the value at $[1].b breaks "type" at #/items/then/properties/b'
    assert read.violation('[{"b": 1}, {"a": 1, "b": 1}]') == reason


def test_multiples_are_exact_in_decimals():
    read = read_schema({"multipleOf": 0.01}, "s.json")
    assert read.violation("0.07") is None and read.violation("0.075")


@pytest.mark.parametrize(
    ("schema", "document"),
    [
        ({"pattern": r"^(a|aa)+\1$"}, "a" * 100 + "!"),
        ({"patternProperties": {r"^(a|aa)+\1$": {}}, "additionalProperties": False}, {"a" * 100 + "!": 1}),
        ({"items": {"$ref": "#"}, "contains": {"$ref": "#"}}, json.loads("[" * 40 + "1" + "]" * 40)),
    ],
)
def test_an_endless_check_is_stopped(monkeypatch, schema, document):
    read = read_schema(schema, "s.json")
    monkeypatch.setattr(deadline, "SECONDS", 0.05)
    with ThreadPoolExecutor(1) as thread:
        assert "took over" in thread.submit(read.violation, json.dumps(document)).result()


def test_a_ref_opens_no_file(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    with pytest.raises(UsageError, match="outside the file"):
        read_schema({"not": {"$ref": other.as_uri()}}, "s.json")


@pytest.mark.parametrize(
    ("schema", "notice"),
    [
        (STRING | {"minLenght": 1}, 'Did you mean "minLength"?'),
        (STRING | {"max_length": 1}, 'Did you mean "maxLength"?'),
        ({"items": {"tpye": "string"}}, '"tpye" at #/items'),
        ({"name": "string", "age": "integer"}, "any JSON value"),
        (STRING | dict.fromkeys(["name", "version", "title", "id", "example", "x-type", "$defs"], "a"), None),
    ],
)
def test_only_a_likely_mistake_gets_a_notice(capfd, schema, notice):
    notices = read_schema(schema, "s.json").notices
    assert [notice in text for text in notices] == ([True] if notice else [])
    assert capfd.readouterr() == ("", "")
