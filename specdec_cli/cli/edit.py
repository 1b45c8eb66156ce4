"""`specdec edit`"""

import os
import sys
from pathlib import Path
from shlex import quote
from typing import Annotated, Any

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import checked_prompt, load_model, read_settings
from specdec_cli.cli.prompt_input import STDIN, read_documents
from specdec_cli.errors import UsageError
from specdec_cli.system.inputs import read_bytes
from specdec_cli.ui.console import is_terminal, print_note, printable

# A profile or a GGUF may recommend chance and penalties for repetition, which would spoil a copy.
_FAITHFUL = {"temp": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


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
    in_place: Annotated[bool, typer.Option("--in-place", help="Replace the file, and keep it as FILE.orig.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Change a file as an instruction says, and print the new file.

    The model writes the whole file again, which is fast because most of it can be guessed from the old one. A small
    model makes mistakes, so read the result.

    \b
    specdec edit app.py "Rename load to read." --diff
    """
    from specdec_cli.editing.document import Document
    from specdec_cli.editing.in_place import replace_file
    from specdec_cli.editing.patch import patch, patch_folder
    from specdec_cli.editing.rewriting import Rewrite
    from specdec_cli.ui.progress import TerminalReporter
    from specdec_cli.ui.summary import print_summary

    if not checked_prompt(instruction, "The instruction").strip():
        raise UsageError('The instruction is empty. Say what to change: specdec edit app.py "Rename load to read."')
    if file == STDIN and (diff or in_place or STDIN in (files or ()) or is_terminal(sys.stdin)):
        raise UsageError("With -, the text is piped in and the new text is printed. For anything else, name a file.")
    flags |= {key: value for key, value in _FAITHFUL.items() if flags.get(key) is None}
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
    with load_model(settings, reporter, "prompts") as model:
        rewrite = Rewrite(model, name, document.text, instruction, context, settings.max_tokens, reporter)
        text = rewrite.run(lambda result: None if quiet else print_summary(result.stats, result.finish_reason))
    new = document.with_text(text)
    changes = patch(document.data, new, Path(file)) if diff or in_place else b""
    if in_place:
        backup = replace_file(Path(file), document.data, new)
        if not (quiet or diff):
            print_note(changes.decode(errors="replace").rstrip("\n"))
        reporter.notice(f"Changed {file}. The old version is in {backup}")
    elif diff and (folder := patch_folder(Path(file))) != Path.cwd():
        reporter.notice(f"The file is outside this folder. Apply the patch with: git -C {quote(str(folder))} apply")
    if diff or not in_place:
        _print(changes if diff else new)


def _print(data: bytes) -> None:
    sys.stdout.buffer.write(printable(data.decode(errors="replace")).encode() if is_terminal(sys.stdout) else data)
