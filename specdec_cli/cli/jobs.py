"""What the commands that generate text share: their inputs, and showing a run."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specdec_cli.config.options import Settings
from specdec_cli.errors import UsageError
from specdec_cli.reporting import Reporter
from specdec_cli.system.inputs import read_text_file

if TYPE_CHECKING:
    from specdec_cli import Model, Options
    from specdec_cli.engine import Reuse

Schema = Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON Schema that the answer must satisfy.")]
GrammarFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A GBNF grammar that the answer must follow.")]


def read_settings(flags: dict[str, Any], has_grammar: bool = False) -> Settings:
    """A grammar sets aside a profile's stop strings, which would cut the document short."""
    from specdec_cli.config.profiles import build_settings

    values = {key: value for key, value in flags.items() if key != "profile" and value not in (None, [])}
    return build_settings(({"stop": ()} if has_grammar else {}) | values, flags.get("profile"))


def read_grammar(schema: Path | None, grammar_file: Path | None, reporter: Reporter) -> Options:
    """As options for a request."""
    if schema and grammar_file:
        raise UsageError("Pass --schema or --grammar-file, not both.")
    if schema:
        from specdec_cli.text.schema import read_schema

        grammar = read_schema(read_text_file(schema, "schema"), str(schema))
        for notice in grammar.notices:
            reporter.notice(notice)
        return {"schema": grammar}
    if grammar_file:
        from specdec_cli.engine import Gbnf

        return {"grammar": Gbnf(read_text_file(grammar_file, "grammar"), str(grammar_file))}
    return {}


def load_model(settings: Settings, reporter: Reporter, reuse: Reuse = "nothing") -> Model:
    """Its messages name flags."""
    from specdec_cli import Model

    return Model(settings, reporter, reuse, reword=str)


def checked_prompt(text: str, origin: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{origin} is not UTF-8 text. Convert it to UTF-8.") from None
    return text


def print_json(value: Any) -> None:
    """One line. A terminal gets ASCII, so that no character in the text can act as a command."""
    import simplejson  # It writes a Decimal with every digit.

    print(simplejson.dumps(value, ensure_ascii=sys.stdout.isatty()), flush=True)
