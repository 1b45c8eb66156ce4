"""`specdec generate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import GrammarFile, Schema, load_model, print_json, read_grammar, read_settings
from specdec_cli.cli.prompt_input import read_prompt
from specdec_cli.errors import SpecdecError
from specdec_cli.system.inputs import read_text_file

if TYPE_CHECKING:
    from specdec_cli import Options


@options.with_flags(
    *options.MODELS, *options.PROMPT, *options.SAMPLING, *options.DRAFTING, *options.MACHINE, *options.CACHE
)
def generate(
    flags: dict[str, Any],
    argument: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="In quotes. It follows piped stdin or -f, after a blank line."),
    ] = None,
    prompts: Annotated[
        list[str] | None, typer.Option("-p", "--prompt", metavar="TEXT", help="The prompt; stdin is not read.")
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option("-f", "--file", metavar="FILE", help="A file for the prompt, or - for stdin. May be repeated."),
    ] = None,
    predict: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What you expect, such as the file before an edit.")
    ] = None,
    schema: Schema = None,
    grammar_file: GrammarFile = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
    colour: options.Colour = False,
) -> None:
    """Answer one prompt.

    The answer goes to stdout. Thinking, live figures and the summary go to stderr.

    \b
    specdec generate "Why is the sky blue?"
    git diff | specdec generate "Write a commit message."
    specdec generate -m target.gguf -md draft.gguf -f prompt.txt
    """
    from specdec_cli.ui.progress import TerminalReporter
    from specdec_cli.ui.stream import show_answer
    from specdec_cli.ui.summary import print_summary

    reporter = TerminalReporter(quiet)
    grammar = read_grammar(schema, grammar_file, reporter)
    settings = read_settings(flags, bool(grammar))
    settings.check_combination(bool(grammar))
    job: Options = {**grammar, "prediction": read_text_file(predict, "prediction") if predict else ""}
    prompt = read_prompt(argument, prompts or [], files or [], settings.raw, reporter)
    with load_model(settings, reporter) as model:
        result = show_answer(model.stream(prompt, **job), reporter, show_text=not as_json, colour=colour)
    if as_json:
        print_json(result.as_json())
    if not quiet:
        print_summary(result.stats, result.finish_reason)
    if result.error:
        raise SpecdecError(result.error)
