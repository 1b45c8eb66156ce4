"""`specdec models`"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import print_json
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.ui.console import is_terminal, print_note, printable

if TYPE_CHECKING:
    from specdec_cli.models.stores import Stored

app = typer.Typer(help="List, download or delete models.", no_args_is_help=True)
Wanted = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A Hugging Face model, as owner/repo, owner/repo:quant or its URL.")
]
Names = Annotated[
    list[str],
    typer.Argument(metavar="MODEL", help="A name from `specdec models list`.", autocompletion=options.model_names),
]


@app.command("list", cls=options.SectionedCommand, short_help="Show the models on this machine, in any tool's store.")
def list_models(as_json: options.Json = False) -> None:
    """Show the models that specdec, Hugging Face, llama.cpp, LM Studio and Ollama keep here."""
    from specdec_cli.models.stores import leftovers, stored_models
    from specdec_cli.ui import document

    models, sources = stored_models(), leftovers()
    if as_json:
        print_json([_record(model) | {"usable": model in models} for model in (*models, *sources)])
        return
    rows = [(model.name, model.quant or "", model.place, _size(model.size)) for model in models]
    blocks: list[document.Block] = [document.Table("Models for -m", ("name", "quant", "place", "size"), rows, 3)]
    if not models:
        blocks = [document.Line("There are no models here yet. `specdec models pull NAME` downloads one.")]
    if sources:
        total = _size(sum(source.size for source in sources))
        blocks += [
            document.Line(""),
            document.Line(f"No model above needs these downloads. To free {total}:"),
        ]
        blocks += [document.Command(f"specdec models rm {source.name}") for source in sources]
    document.show(blocks)


@app.command(cls=options.SectionedCommand, short_help="Download models ahead of their first use.")
def pull(names: Wanted, quiet: options.Quiet = False) -> None:
    """Download models, converting them if need be, and print their paths."""
    from specdec_cli.llama.placement.threads import default_threads
    from specdec_cli.models.resolve import resolve_model
    from specdec_cli.ui.progress import TerminalReporter

    for name in names:
        print(printable(str(resolve_model(name, TerminalReporter(quiet), default_threads()))), flush=True)


@app.command(cls=options.SectionedCommand, short_help="Delete models, after asking.")
def rm(names: Names, yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask.")] = False) -> None:
    """Delete models that specdec converted, or files of the Hugging Face cache."""
    from specdec_cli.models.removal import find_removable, remove
    from specdec_cli.models.stores import HUB

    models = {copies[0].name: copies for copies in map(find_removable, names)}
    for name, copies in models.items():
        size = copies[0]._replace(files=[path for copy in copies for path in copy.files]).size
        revisions = f" in {len(copies)} revisions" * (len(copies) > 1)
        shared = ", in the Hugging Face cache, which other tools share" * (copies[-1].place == HUB)
        print_note(f"{name} takes {_size(size)}{revisions}{shared}.")
    if not (yes or is_terminal(sys.stdin)):
        raise UsageError("There is no terminal to ask on, so nothing was deleted. Pass --yes.")
    if not (yes or typer.confirm("Delete?", err=True)):
        raise SpecdecError("Nothing was deleted.")
    for name, copies in models.items():
        for copy in copies:
            remove(copy)
        print_note(f"Deleted {name}.")


def _record(model: Stored) -> dict[str, object]:
    return {
        "name": model.name,
        "quant": model.quant,
        "place": model.place,
        "bytes": model.size,
        "path": str(model.files[0]),
    }


def _size(size: int) -> str:
    from specdec_cli.models.cached import format_size

    return format_size(size)
