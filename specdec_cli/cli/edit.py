"""`specdec edit`"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import checked_prompt, load_model, read_settings
from specdec_cli.cli.prompt_input import STDIN, read_documents
from specdec_cli.editing.prompt import EditPrompt, check_edit, edit_prompt
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.reporting import Reporter
from specdec_cli.system.inputs import read_bytes
from specdec_cli.ui.console import is_terminal, print_note, printable

if TYPE_CHECKING:
    from specdec_cli import Model, Result

GROWTH_TOKENS = 1024  # An answer may be this much longer than twice the file.


@options.with_flags(
    *options.MODELS,
    *options.PROMPT,
    *options.SAMPLING,
    *options.DRAFTING,
    *options.MACHINE,
    without=["raw", "stop", "reasoning"],
)
def edit(
    flags: dict[str, Any],
    file: Annotated[str, typer.Argument(metavar="FILE", help="The file to change, or - for stdin.")],
    instruction: Annotated[str, typer.Argument(metavar="INSTRUCTION", help="What to change, in quotes.")],
    files: options.Files = None,
    diff: Annotated[bool, typer.Option("--diff", help="Print a patch for git apply.")] = False,
    in_place: Annotated[bool, typer.Option("--in-place", help="Replace the file, and keep a backup.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Change a file as an instruction says, and print the new file.

    \b
    specdec edit app.py "Rename load to read." --diff
    """
    from specdec_cli.editing.document import Document, patch
    from specdec_cli.editing.in_place import replace_file
    from specdec_cli.ui.progress import TerminalReporter
    from specdec_cli.ui.summary import print_summary

    if not checked_prompt(instruction, "The instruction").strip():
        raise UsageError('The instruction is empty. Say what to change: specdec edit app.py "Rename load to read."')
    if file == STDIN and (diff or in_place or STDIN in (files or ()) or is_terminal(sys.stdin)):
        raise UsageError("With -, the text is piped in and the new text is printed. For anything else, name a file.")
    reporter, settings = TerminalReporter(quiet), read_settings(flags | {"raw": False, "reasoning": "off"})
    name = "the text" if file == STDIN else os.fsencode(Path(file).name).decode(errors="replace")
    document = Document.read(read_bytes(None if file == STDIN else Path(file), "file"), name)
    if not document.text.strip():
        raise UsageError(f"{name} is empty, so there is nothing to edit. To write something new, use specdec generate.")
    if in_place and not (
        Path(file).is_file() and os.access(file, os.W_OK) and os.access(Path(file).resolve().parent, os.W_OK)
    ):
        raise UsageError(f"{file} cannot be replaced. Check its permissions and its folder's, or drop --in-place.")
    context = read_documents(files, False, reporter, always_named=True) if files else ""
    prompt = edit_prompt(name, document.text, instruction, context)
    with load_model(settings, reporter) as model:
        result = _write(model, prompt, document.text, settings.max_tokens, reporter)
    if not quiet:
        print_summary(result.stats, result.finish_reason)
    if not result.stop_string:
        limit = "The answer reached its limit. If the file should grow that much, raise -n."
        why = {"length": limit, "context": result.error}.get(str(result.finish_reason), "Try a larger model with -m.")
        raise SpecdecError(f"The model did not finish the file, so nothing was changed. {why}")
    check_edit(document.text, result.text)
    new = document.with_text(result.text)
    changes = patch(document.data, new, os.fsencode(Path(os.path.relpath(file)).as_posix()))
    if in_place:
        backup = replace_file(Path(file), document.data, new)
        if not (quiet or diff):
            print_note(changes.decode(errors="replace").rstrip("\n"))
        reporter.notice(f"Changed {file}. The old version is in {backup}")
    if diff or not in_place:
        _print(changes if diff else new)


def _write(model: Model, prompt: EditPrompt, text: str, max_tokens: int | None, reporter: Reporter) -> Result:
    stream = model.stream(
        prompt.message,
        answer_start=prompt.opening,
        prediction=text + prompt.closing,
        stop=prompt.closing,
        max_tokens=max_tokens or 2 * len(model.tokenize(text)) + GROWTH_TOKENS,
    )
    with stream, reporter.task("Editing", len(text)) as advance:
        for piece in stream:
            advance(len(piece.text))
    return stream.result


def _print(data: bytes) -> None:
    sys.stdout.buffer.write(printable(data.decode(errors="replace")).encode() if is_terminal(sys.stdout) else data)
