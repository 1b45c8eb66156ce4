"""`specdec batch`"""

import sys
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import GrammarFile, Schema, load_model, print_json, read_grammar, read_settings
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.system.inputs import read_json_lines
from specdec_cli.ui.console import is_terminal

PROGRESS_SECONDS, LOGGED_PROGRESS_SECONDS = 2, 60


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
    from specdec_cli.cli.batch_lines import answer_line
    from specdec_cli.ui.progress import TerminalReporter

    reporter = TerminalReporter(quiet)
    grammar = read_grammar(schema, grammar_file, reporter)
    settings = read_settings(flags, bool(grammar))
    settings.check_combination(bool(grammar))
    lines = read_json_lines(path := None if file == Path("-") else file, "prompts file")
    if (file is None and is_terminal(sys.stdin)) or (first := next(lines, None)) is None:
        raise UsageError('There are no prompts. Give a file, or pipe in lines such as {"prompt": "Hello"}.')
    total, failed = 0, []
    # A pipe can be read only once.
    expected = sum(1 for _ in read_json_lines(path, "prompts file")) if path and path.is_file() else 0
    interval = PROGRESS_SECONDS if is_terminal(sys.stderr) else LOGGED_PROGRESS_SECONDS
    with load_model(settings, reporter, "prompts") as model:
        model.warm_up(**grammar)
        next_report = (started := monotonic()) + interval
        for number, line in chain([first], lines):
            record = answer_line(model, number, line, grammar)
            failed += [number] * bool(record.get("error"))
            print_json(record)
            total += 1
            if monotonic() > next_report and total != expected:
                reporter.notice(_progress(total, expected, monotonic() - started))
                next_report = monotonic() + interval
    if failed:
        raise SpecdecError(
            f'{len(failed)} of {total} prompts failed, the first on line {failed[0]}. See their "error".'
        )
    reporter.notice(f"Answered {total} prompt{'s' * (total != 1)}.")


def _progress(done: int, expected: int, seconds: float) -> str:
    if done >= expected:
        return f"Answered {done} so far, in {_duration(seconds)}."
    left = _duration(seconds * (expected - done) / done)
    return f"Answered {done} of {expected} in {_duration(seconds)}. About {left} to go."


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
