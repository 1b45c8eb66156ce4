"""Pydantic accepts what is written for its own schemas."""

import datetime
import enum
import ipaddress
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from specdec_cli.text.grammar import start_grammar
from specdec_cli.text.schema import read_schema
from tests.test_schema import tokenizer, walk  # noqa: F401


class Circle(BaseModel):
    kind: Literal["circle"] = "circle"
    radius: int


class Square(BaseModel):
    kind: Literal["square"] = "square"
    inside: Square | None = None


FIELDS = [
    *(str, int, float, bool, None, bytes, Any, int | str | None, Literal["a", 1], enum.Enum("Colour", "red green")),
    *(list[int], set[str], frozenset[int], tuple[int, str], tuple[int, ...], dict[str, int], dict[Literal["a"], int]),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, uuid.UUID, pathlib.Path),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Interface),
    *(pydantic.IPvAnyAddress, pydantic.IPvAnyNetwork, pydantic.UUID4, pydantic.UUID7, pydantic.AnyUrl),
    *(pydantic.Base64Bytes, pydantic.SecretStr, pydantic.PositiveFloat, pydantic.NonNegativeInt),
    Annotated[int, Field(multiple_of=5)],
    Annotated[float, Field(multiple_of=0.5, gt=0, lt=10)],
    Annotated[str, Field(pattern=r"^[a-z]+-\d+$", max_length=8)],
    Annotated[dict[str, int], Field(min_length=1, max_length=3)],
    Annotated[Circle | Square, Field(discriminator="kind")],
]


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: str(field)[:50])
def test_a_field_type(tokenizer, field):  # noqa: F811
    model = pydantic.create_model("Model", value=(field, ...))
    schema = read_schema(model.model_json_schema(), "Model")
    assert all("uniqueItems" in keyword for keyword in schema.normalised.deferred)
    start, rng = start_grammar(schema.lark(), tokenizer, "Model"), random.Random(0)
    for _ in range(4):
        model.model_validate_json(walk(start, rng))
