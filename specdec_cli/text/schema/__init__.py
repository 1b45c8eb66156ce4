"""JSON Schema: a grammar for all that decoding can enforce, and a check of the finished document for the rest."""

from dataclasses import dataclass
from typing import Any

from specdec_cli.errors import UsageError
from specdec_cli.text.schema import check, deadline
from specdec_cli.text.schema.lark import schema_rules
from specdec_cli.text.schema.nodes import Node, Reader
from specdec_cli.text.schema.normalise import Normalised, normalise
from specdec_cli.text.schema.source import BadSchema, parse

_NAMED_KEYWORDS = 3


@dataclass(frozen=True, eq=False)
class Schema:
    origin: str  # What messages call it, such as its file.
    root: Node
    normalised: Normalised
    notices: list[str]

    def lark(self, name: str = "start") -> str:
        """Rules for llguidance, of which `name` matches a document."""
        return schema_rules(self.normalised.schema, name)

    def violation(self, text: str) -> str | None:
        """What keeps a finished document from being valid, if anything."""
        return check.violation(self.root, text)


def read_schema(source: str | dict[str, Any] | bool, origin: str) -> Schema:
    """From JSON text or a parsed schema. It needs no model, and fetches nothing."""
    try:
        with deadline.time_limit():
            document = parse(source)
            reader = Reader(document)
            normalised = normalise(reader.root)
    except BadSchema as error:
        reason = str(error).encode(errors="backslashreplace").decode()
    except RecursionError:
        reason = "it is nested too deeply. Flatten it."
    except TimeoutError:
        reason = f"reading it took over {deadline.SECONDS} seconds. Use fewer alternatives, or simpler patterns."
    else:
        notices = reader.notices + _deferral(normalised.deferred)
        if not reader.root and document not in ({}, True):
            notices.append('no keyword limits the answer, so it can be any JSON value. Add "type" or "properties".')
        return Schema(origin, reader.root, normalised, [f"In {origin}, {notice}" for notice in notices])
    raise UsageError(f"Cannot use the schema in {origin}: {reason}")


def _deferral(deferred: list[str]) -> list[str]:
    named, more = ", ".join(deferred[:_NAMED_KEYWORDS]), len(deferred) - _NAMED_KEYWORDS
    return [f"{named}{f' and {more} more' * (more > 0)} can be checked only on the finished answer."] * bool(deferred)
