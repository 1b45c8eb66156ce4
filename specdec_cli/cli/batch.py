"""`specdec batch`"""

import difflib
import sys
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import GrammarFile, Schema, print_json, read_grammar, read_settings
from specdec_cli.config.options import OTHER_NAMES, PARSERS, Settings, parse_values
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.system.inputs import clean_text, read_json_lines
from specdec_cli.ui.console import is_terminal

LINE_SETTINGS = ("system", "reasoning", "max_tokens", "stop", *(flag.key for flag in options.SAMPLING))
_LINE_TEXTS = ("prompt", "predict")


@options.with_flags(
    *options.MODELS, *options.PROMPT, *options.SAMPLING, *options.DRAFTING, *options.MACHINE, *options.CACHE
)
def batch(
    flags: dict[str, Any],
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help='Lines of {"prompt": ...}. By default, stdin.')
    ] = None,
    schema: Schema = None,
    grammar_file: GrammarFile = None,
    quiet: options.Quiet = False,
) -> None:
    """Answer many prompts with one load: JSON Lines in, JSON Lines out."""
    from specdec_cli.engine.request import Request, Result
    from specdec_cli.ui.progress import TerminalReporter

    reporter = TerminalReporter(quiet)
    grammar = read_grammar(schema, grammar_file, reporter)
    settings = read_settings(flags, grammar)
    settings.check_combination()
    sample = Request(settings, [], grammar=grammar)
    lines = read_json_lines(None if file == Path("-") else file, "prompts file")
    if (file is None and is_terminal(sys.stdin)) or (first := next(lines, None)) is None:
        raise UsageError('There are no prompts. Give a file, or pipe in lines such as {"prompt": "Hello"}.')

    from specdec_cli.engine.engine import Engine

    total = failed = first_failed = 0
    with Engine([settings], reporter, reuse="prompts") as engine:
        engine.prompter.check(sample)
        for number, line in chain([first], lines):
            record: dict[str, Any] = {"line": number}
            try:
                if isinstance(line, UsageError):
                    raise line
                record |= {"id": line["id"]} if "id" in line else {}
                prompt, prediction = (_text(line, key) for key in _LINE_TEXTS)
                request, result = Request(_line_settings(line, settings), [prompt], prediction, grammar), Result()
                for round in engine.run(request):
                    result.add(round)
                record |= result.as_json()
                if reason := result.why_incomplete(request):
                    raise SpecdecError(reason)
            except SpecdecError as error:
                record["error"] = str(error)
                failed, first_failed = failed + 1, first_failed or number
            total += 1
            print_json(record)
    if failed:
        raise SpecdecError(f'{failed} of {total} prompts failed, the first on line {first_failed}. See their "error".')
    reporter.notice(f"Answered {total} prompt{'s' * (total != 1)}.")


def _text(line: dict[str, Any], key: str) -> str:
    text = line.get(key) or ""
    if not isinstance(text, str) or (key == "prompt" and not text.strip()):
        raise UsageError(f'"{key}" must be text that is not empty, as in {{"{key}": "Hello"}}.')
    return clean_text(text)


def _line_settings(line: dict[str, Any], settings: Settings) -> Settings:
    """A line may carry the user's own fields, but not one that looks like a setting and would be ignored."""
    values = {key.replace("-", "_"): value for key, value in line.items()}
    for key in values.keys() - {*LINE_SETTINGS, *_LINE_TEXTS}:
        if key in (*PARSERS, "schema", "json_schema", "grammar", "grammar_file"):
            raise UsageError(f'"{key}" cannot change from line to line. Give it as a flag.')
        spellings = {known: known for known in LINE_SETTINGS} | OTHER_NAMES | {"prediction": "predict"}
        close = difflib.get_close_matches(key, spellings, n=1, cutoff=0.85)
        if close and spellings[close[0]] in (*LINE_SETTINGS, *_LINE_TEXTS):
            raise UsageError(f'"{key}" is not a setting. Did you mean "{spellings[close[0]]}"?')
    return replace(settings, **parse_values({key: values.get(key) for key in LINE_SETTINGS}, '"{}"'.format))
