"""`specdec chat`"""

import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from specdec_cli.cli import options
from specdec_cli.cli.jobs import read_settings
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.reporting import CheckingReporter
from specdec_cli.system import interrupts

if TYPE_CHECKING:
    from specdec_cli.engine.engine import Engine
    from specdec_cli.engine.request import Request, Result
    from specdec_cli.ui.progress import TerminalReporter

COMMANDS = ("/clear", "/help", "/exit", "/quit")
HELP = "Enter sends, and Alt-Enter adds a line. Ctrl-C stops an answer. /clear starts afresh. /exit or Ctrl-D leaves."


@options.with_flags(
    *options.MODELS, *options.PROMPT, *options.SAMPLING, *options.DRAFTING, *options.MACHINE, without=["raw"]
)
def chat(flags: dict[str, Any], quiet: options.Quiet = False, colour: options.Colour = False) -> None:
    """Hold a conversation in the terminal."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("chat needs a terminal. In a pipe, use `specdec generate` or `specdec batch`.")

    from specdec_cli.engine.engine import Engine
    from specdec_cli.engine.prompting import PromptTooLong
    from specdec_cli.engine.request import Request
    from specdec_cli.ui.console import print_error
    from specdec_cli.ui.line_editor import read_messages
    from specdec_cli.ui.progress import TerminalReporter
    from specdec_cli.ui.summary import print_summary

    reporter, settings = TerminalReporter(quiet), read_settings(flags | {"raw": False, "cache": False})
    turns: list[str] = []
    with Engine([settings], reporter, reuse="conversation") as engine:
        if not engine.prompter.has_template:
            raise UsageError(f"{settings.model} has no chat template. Pass --chat-template-file FILE.")
        engine.prompter.check(Request(settings, []))
        engine.get_ready(settings)
        reporter.notice(HELP)
        for message in read_messages():
            command = message.strip().lower()
            if command in ("/exit", "/quit"):
                return
            if command in ("/clear", "/help"):
                turns = [] if command == "/clear" else turns
                reporter.notice("The conversation is cleared." if command == "/clear" else HELP)
                continue
            if word := re.fullmatch(r"(/[a-z?]+)([ \t].*)?", message, re.IGNORECASE):
                fault = "takes nothing after it" if word[1].lower() in COMMANDS else "is not a command"
                print_error(f"{word[1]} {fault}. Use /clear, /help or /exit. To send it as text, put a space first.")
                continue
            try:
                result = _answer(engine, Request(settings, [*turns, message]), reporter, colour)
            except PromptTooLong:
                limit = engine.lineup.context_limit
                print_error(
                    f"That does not fit: the context holds {limit:,} tokens. Say less, or /clear the conversation."
                )
                continue
            except SpecdecError as error:
                print_error(f"{error} That message was dropped, and the conversation is kept.")
                continue
            if not result.text.strip():
                causes = {None: "Stopped", "length": "-n was reached", "context": "The context filled"}
                cause = causes.get(result.finish_reason, "The model's turn ended")
                print_error(f"{cause} before the answer began, so that message was dropped.")
                continue
            turns += [message, result.text]
            if not quiet:
                print_summary(result.stats, result.finish_reason)
            if result.finish_reason == "context":
                print_error("The context is full, so the answer is cut short. /clear starts afresh.")


def _answer(engine: "Engine", request: "Request", reporter: "TerminalReporter", colour: bool) -> "Result":
    from specdec_cli.engine.request import Result
    from specdec_cli.ui.stream import AnswerStream

    result = Result()
    try:
        with _deferred_interrupt() as check, AnswerStream(reporter, colour=colour) as stream:
            engine.reporter = CheckingReporter(reporter, check)
            for round in engine.run(request):
                check()  # Or this round's text would follow the terminal's ^C.
                result.add(round)
                stream.write(round)
                check()
    except KeyboardInterrupt:
        pass
    return result


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Ctrl-C takes effect only where the yielded function is called, between passes, so the caches stay usable."""
    arrived: list[int] = []

    def check() -> None:
        if arrived:
            raise KeyboardInterrupt

    with interrupts.noting([signal.SIGINT], arrived):
        yield check
