"""The `specdec` command: its subcommands, and errors turned into messages and exit statuses.

Commands import the engine when they run, so that --help does not wait for numpy and llama.cpp.
"""

import _thread
import io
import os
import sys
import threading
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from specdec_cli import __version__
from specdec_cli.cli import batch, bench, cache, chat, check, edit, generate, models, pair, profiles, serve
from specdec_cli.cli.options import SectionedCommand
from specdec_cli.errors import SpecdecError
from specdec_cli.ui.console import discard, print_error


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()  # As Python exits, a failure could no longer be reported.
        except BrokenPipeError:  # The reader has all that it wants. Left to typer, this would be a failure.
            discard(sys.stdout)
            discard(sys.stderr)
            raise typer.Exit from None
        return result


app = typer.Typer(
    cls=_Commands,
    help="Faster answers from local GGUF models, with the same text. "
    "A cheap guesser proposes the next few tokens, and the model checks them all at once.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    generate.generate,
    edit.edit,
    chat.chat,
    batch.batch,
    serve.serve,
    bench.bench,
    pair.pair,
    check.check,
    profiles.profiles,
):
    app.command(cls=SectionedCommand, short_help=(command.__doc__ or "").partition("\n")[0])(command)
app.add_typer(models.app, name="models")
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"specdec {__version__}", flush=True)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin on llama.cpp's cores.
    _prepare_streams()
    sys.unraisablehook = _repeat_lost_interrupt
    try:
        app()
    except SpecdecError as error:
        _fail(str(error), error.exit_status)
    except MemoryError:
        _fail("Out of memory. Lower -c, or use a smaller model or quant.")
    except OSError as error:
        discard(sys.stdout)
        _fail(f"Cannot use {error.filename or 'the output'}: {error.strerror}. Check its free space and permissions.")


def _fail(message: str, status: int = 1) -> NoReturn:
    print_error(message)
    sys.exit(status)


def _prepare_streams() -> None:
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: PTH123, SIM115  None when the shell closed it.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: PTH123, SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")


def _repeat_lost_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """Ctrl-C cannot leave llama.cpp's log callback, where it lands while a model loads."""
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)
        return
    timer = threading.Timer(0.02, _thread.interrupt_main)
    timer.daemon = True
    timer.start()
