"""Schemas go through llguidance, and jsonschema judges what comes out."""

import json
import random
from fractions import Fraction
from itertools import permutations

import jsonschema
import numpy as np
import pytest

from specdec_cli.errors import UsageError
from specdec_cli.text.grammar import GrammarTokenizer, start_grammar
from specdec_cli.text.schema import read_schema
from specdec_cli.text.schema.formats import FORMATS
from tests.tiny_models import IM_END
from tests.tiny_vocabulary import tiny_vocabulary

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
TOKENS = np.array([*range(256), IM_END])
# Closing marks are favoured so that walks end, and backslashes so that they meet escapes.
WEIGHTS = np.array(
    [{34: 30, 93: 12, 125: 12, 92: 10, 44: 8, 64: 8, 46: 4}.get(t, 1 if t < 128 else 0.2) for t in TOKENS]
)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def string(**keywords):
    return STRING | keywords


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


PERSON = {
    "$defs": {"Role": {"enum": ["admin", "ad", 'a "b"\\\n', "é"], "title": "Role", "type": "string"}},
    "title": "Person",
    "type": "object",
    "properties": {
        "name": string(minLength=1, maxLength=5, description="A name"),
        "age": {"type": "integer", "minimum": 0, "exclusiveMaximum": 130},
        "role": {"$ref": "#/$defs/Role", "default": "admin"},
        "boss": {"anyOf": [{"$ref": "#"}, NULL]},
        "tags": array(STRING, maxItems=2),
    },
    "required": ["name", "role"],
}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"

# Each schema comes with documents that its grammar must admit.
SCHEMAS = [
    (PERSON, [{"name": "Zoë", "age": 129, "role": "ad", "boss": {"name": "😀", "role": "é"}, "tags": ["a", "\n"]}]),
    ({}, [None, -1.5e-7, {"a": [1, {"b": True}]}, []]),
    ({"type": ["string", "null", "number"], "maxLength": 2, "minimum": 1.5}, ["ab", None, 1.5, 2]),
    ({"type": "object", "properties": {"a": NULL, "b": False, "c": NULL}}, [{}, {"c": None}, {"a": None, "c": None}]),
    ({"type": "object", "required": ["a"], "additionalProperties": INTEGER}, [{"a": 1, "ab": 2, "": 3}]),
    (record(**{"": NULL, "a": NULL}) | {"additionalProperties": INTEGER}, [{"": None, "a": None, "aa": 1}]),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": NULL}, [{"b": None}]),
    ({"type": "object", "propertyNames": {"pattern": "^[a-c]$"}, "additionalProperties": NULL}, [{"c": None}]),
    (array(NULL, prefixItems=[INTEGER, STRING], minItems=1, maxItems=4), [[1], [1, "a"], [1, "a", None, None]]),
    (array(False, prefixItems=[NULL, NULL], uniqueItems=False), [[], [None, None]]),
    (array(INTEGER, minItems=3, maxItems=3), [[1, 2, 3]]),
    (array(NULL, maxItems=0), [[]]),
    (array([NULL], additionalItems=INTEGER) | {"$schema": "http://json-schema.org/draft-07/schema#"}, [[None, 1]]),
    ({"enum": [1, True, "a", "long", 2.5, None, [1]], "type": ["string", "integer"], "maxLength": 2}, [1, "a"]),
    ({"allOf": [record(a=INTEGER), record(a={"minimum": 5}, b=NULL)]}, [{"a": 5, "b": None}]),
    ({"anyOf": [{"not": {}}, STRING, INTEGER], "maxLength": 1, "maximum": -3}, ["a", -3]),
    ({"oneOf": [record(kind={"const": "a"}, x=NULL), record(kind={"const": "b"}), STRING]}, [{"kind": "b"}, "x"]),
    ({"oneOf": [record(a=NULL), record(b=NULL)]}, [{"a": None}, {"b": None}]),
    ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, [1, 3]),
    (record(**{"a/b": INTEGER, "c": {"$ref": "#/properties/a~1b"}}), [{"a/b": 1, "c": 2}]),
    ({"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.30000000000000004}, [0.3, 0.1000001]),
    ({"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}, [0, -(2**53) + 1, 2**53 - 1]),
    (string(pattern=r"^[A-Z]{2}-\d{3,}(x|yz?)*$", maxLength=9), ["AB-123xyz"]),
    (string(pattern=r"^.[^\w]\S\D[\s\"\\]$"), ['"\\a-\n']),
    (string(pattern=r"ab|^c|d$", minLength=3, maxLength=4), ["xaby", "cxx", "xxd"]),
    (string(pattern=r"^(a*)*(|b)+$"), ["", "aabb"]),
    (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.50"]),
    (string(pattern=ZOD_EMAIL, format="email"), ["a.b@example.org"]),
    (string(format="uri", minLength=1, maxLength=2083), ["https://example.org/a?b=%20#c"]),
    (string(format="date"), ["2024-02-29", "2000-02-29", "1815-12-31"]),
    (string(format="date-time"), ["2024-01-31T23:59:59.5+01:00"]),
    (string(format="ipv6"), ["::", "::1", "fe80::1:2", "1:2:3:4:5:6:7:8"]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.75}, [0.7, 0.75, 0.001]),
    ({"type": "number", "exclusiveMinimum": -1, "exclusiveMaximum": 0}, [-0.5]),
    ({"type": "integer", "multipleOf": 7, "maximum": 30}, [-14, 28]),
    (record(a=NULL) | {"patternProperties": {"^x-": INTEGER, "1$": STRING}}, [{"a": None, "x-b": 1, "b1": ""}]),
    ({"properties": dict.fromkeys("abcd", NULL), "type": "object", "minProperties": 2, "maxProperties": 3}, []),
    ({"type": "object", "additionalProperties": NULL, "minProperties": 1, "maxProperties": 1}, [{"a": None}]),
    (record(a={"$ref": "#n"}) | {"$defs": {"n": {"$anchor": "n", "type": "null"}}}, [{"a": None}]),
    (record(a={"$id": "inner", "$ref": "#/$defs/n", "$defs": {"n": NULL}}), [{"a": None}]),
    (record(a=NULL) | {"version": 2, "name": "x", "nullable": True}, [{"a": None}]),
    ({"enum": [1, 2, 3, 2**70], "not": {"const": 2}}, [3, 2**70]),
    (string(pattern=r"^(?=.*\d)(?!.*a)[a-c\d]{2,4}$"), ["b1"]),
    (string(pattern=r"(^a$)|(^[\w.-]{2}\{$)"), ["a", "a.{"]),
    (string(pattern=r"(?i)^ab$"), ["aB"]),
    *((string(format=name), []) for name in FORMATS if name not in ("uri", "date", "date-time", "ipv6")),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return GrammarTokenizer(tiny_vocabulary(tmp_path_factory.mktemp("schema")))


@pytest.fixture(scope="module")
def grammar(tokenizer):
    return lambda schema: start_grammar(read_schema(schema, "s.json").lark(), tokenizer, "s.json")


def admits(state, text):
    for token in [*text.encode(), IM_END]:
        state = state and state.after(token)
    return state is not None


def walk(state, rng):
    text = bytearray()
    while True:
        allowed = state.allows(TOKENS)
        assert allowed.any(), f"a dead end after {text}"
        [token] = rng.choices(TOKENS[allowed].tolist(), WEIGHTS[allowed].tolist())
        if token == IM_END:
            return text.decode()
        text.append(token)
        state = state.after(token)


@pytest.mark.parametrize(("schema", "documents"), SCHEMAS, ids=[json.dumps(schema)[:60] for schema, _ in SCHEMAS])
def test_what_is_written_is_valid_and_usual_documents_can_be_written(grammar, schema, documents):
    start, rng = grammar(schema), random.Random(0)
    assert not read_schema(schema, "s.json").normalised.deferred
    draft = jsonschema.validators.validator_for(schema)
    for _ in range(12):
        draft(schema, format_checker=draft.FORMAT_CHECKER).validate(json.loads(walk(start, rng)))
    for document in documents:
        for layout in ({}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}):
            assert admits(start, json.dumps(document, ensure_ascii=False, **layout))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({}, "[\n\n1]"),
        ({}, "[\n" + " " * 41 + "1]"),
        ({}, "1 "),
        ({}, "1" * 21),
        ({}, "0." + "1" * 18),
        ({}, "1e999"),
        ({}, "01"),
        ({}, '"\n"'),
        ({}, r'"\ud800"'),
        (string(format="date"), '"1900-02-29"'),
        (string(format="date"), '"2023-04-31"'),
        (record(a=NULL) | {"additionalProperties": True}, '{"a":null,"a":1}'),
        (record(a=NULL) | {"additionalProperties": True}, r'{"a":null,"\u0061":1}'),
        (INTEGER | {"format": "int32"}, str(2**31)),
        (INTEGER | {"format": "uint8"}, "-1"),
        ({"enum": [1, True], "const": 1}, "true"),
        (record(a=NULL), '{"a":null,"b":1}'),
        ({"allOf": [record(a=NULL), {"properties": {"b": NULL}}]}, '{"a":null,"c":1}'),
        ({"properties": {"a": NULL, "b": NULL}}, '{"a":null,"b":null,"a":null}'),
        ({"minimum": 1, "exclusiveMinimum": True}, "1"),
    ],
)
def test_never_written(grammar, schema, text):
    assert not admits(grammar(schema), text)


def test_bounds_are_exact(grammar):
    rng = random.Random(1)
    for _ in range(25):
        low = Fraction(rng.randint(-12000, 12000), rng.choice([1, 10, 1000]))
        high = low + Fraction(rng.randint(1100, 9000), rng.choice([1, 100, 1000]))
        kind = rng.choice(["integer", "number"])
        start = grammar({"type": kind, "minimum": float(low), "exclusiveMaximum": float(high)})
        unit = Fraction(1, 1 if kind == "integer" else 1000)
        for value in {(edge // unit + step) * unit for edge in (low, high, 0, (low + high) / 2) for step in (-1, 0, 1)}:
            text = str(value) if kind == "integer" else f"{float(value):.3f}"
            assert admits(start, text) == (low <= value < high), (low, high, text)


def test_long_lengths_are_exact(grammar):
    start = grammar(string(minLength=2, maxLength=2100))
    lengths = [1, 2, 1002, 2100, 2101]
    assert [length for length in lengths if admits(start, json.dumps("a" * length))] == [2, 1002, 2100]


def test_large_schemas(grammar):
    assert admits(grammar({"enum": [f"value {index}" for index in range(3000)]}), '"value 2999"')
    wide = grammar({"properties": {f"p{index}": NULL for index in range(400)}, "required": ["p200"]})
    for numbers in ([3, 200, 399], [100, 200, 1, 300, 0], [200]):
        assert admits(wide, json.dumps({f"p{number}": None for number in numbers}))
    for text in ('{"p3":null,"p399":null}', '{"p200":null,"p300":null,"p300":null}', '{"p100":null}'):
        assert not admits(wide, text)


def test_the_name_of_a_required_property_is_forced(grammar):
    assert bytes(grammar(record(name=STRING, age=INTEGER)).after(ord("{")).after(ord('"')).forced()) == b'name":'


def test_optional_properties_come_in_any_order(grammar):
    start = grammar({"properties": dict.fromkeys("abcde", NULL), "required": ["b", "d"]})
    for keys in (order for count in range(6) for order in permutations("abcde", count)):
        in_order = [key for key in keys if key in "bd"] == ["b", "d"]
        assert admits(start, json.dumps(dict.fromkeys(keys))) == in_order, keys


def test_a_discriminator_is_always_written(grammar):
    def shape(kind, size):
        return record(**{size: INTEGER}) | {"properties": {"kind": {"const": kind, "default": kind}, size: INTEGER}}

    union = {"oneOf": [shape("circle", "radius"), shape("square", "side")], "discriminator": {"propertyName": "kind"}}
    assert admits(grammar(union), '{"kind": "circle", "radius": 3}')
    assert not admits(grammar(union), '{"radius": 3}')


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "n", "strict": True, "schema": record(a=NULL)},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": record(a=NULL)}},
        {"type": "function", "function": {"name": "n", "parameters": record(a=NULL)}},
        {"name": "n", "input_schema": record(a=NULL)},
    ],
)
def test_the_schema_inside_a_wrapper_applies(grammar, wrapper):
    assert admits(grammar(wrapper), '{"a": null}')
    assert not admits(grammar(wrapper), "{}")


def test_schemas_can_be_parts_of_a_larger_grammar(tokenizer):
    person, numbers = read_schema(PERSON, "person"), read_schema(array(INTEGER), "numbers")
    lark = 'start: "<" one ">" | "[" two\n' + person.lark("one") + numbers.lark("two")
    inline = f'start: "<" one ">" | "[" two\none: %json {json.dumps(person.normalised.schema)}\n' + numbers.lark("two")
    for start in (start_grammar(text, tokenizer, "tools") for text in (lark, inline)):
        assert admits(start, '<{"name": "a", "role": "ad"}>') and admits(start, "[[1, 2]")
        assert not admits(start, '<{"name": "a"}>')


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "#/$defs/a", "$defs": {"a": {"multipleOf": 0}}}, '"multipleOf" at #/$defs/a must be'),
        ({"$dynamicRef": "#a"}, "not supported"),
        ({"patternProperties": {"a": NULL}, "unevaluatedProperties": False}, "Use additionalProperties"),
        ({"const": {1, 2}}, "not JSON"),
        (r'{"const": "\ud800"}', "surrogate"),
        *((string(pattern=text), '"pattern" at #') for text in (r"\1", "[z-a]", "(a", "a)", "[a", "a**")),
        (string(pattern="a{999999999}"), "too many times"),
        (string(minLength=5_000_000), '"minLength" at #'),
        ({"type": "str"}, '"type" at # must be'),
        ({"minItems": -1}, '"minItems" at # must be'),
        ({"required": True}, '"required" at # must be'),
        (record(a="string"), "#/properties/a is not a schema"),
        ({"$ref": "other.json#/a"}, "outside the file"),
        ({"$ref": "#/$defs/none"}, "not in the file"),
        ({"anyOf": [{"$ref": "#"}, NULL]}, "leads back to itself"),
        (record(a=record(b=INTEGER | {"minimum": 2, "maximum": 1})), "written for #/properties/a/properties/b."),
        (record(next={"$ref": "#"}), "no value can be written"),
        (array(NULL, minItems=2, maxItems=1), "no value can be written"),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, "no value can be written"),
        ({"allOf": [{"anyOf": [{}] * 30}] * 30}, "too complex"),
        ("false", "no value can be written"),
        ("[]", "not a schema"),
        (" ", "empty"),
        ('{\n"type": string}', "line 2, column 9"),
        ('{"type": "null", "type": "string"}', '"type" appears twice'),
        ('{"const": NaN}', "finite"),
        ('{"const": ' + "9" * 5000 + "}", "finite"),
        (nested(200), "too deeply"),
        (nested(50_000), "too deeply"),
        (" " * 2_000_000, "longer than"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_gives_the_cause_and_the_place(schema, reason):
    with pytest.raises(UsageError, match=r"s\.json") as error:
        read_schema(schema, "s.json")
    assert reason in str(error.value)
    assert len(str(error.value)) < 300
