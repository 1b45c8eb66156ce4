"""`specdec chat`"""

import re
import sys
from contextlib import suppress
from typing import Any

from specdec_cli.cli import options
from specdec_cli.cli.jobs import load_model, read_settings
from specdec_cli.errors import PromptTooLong, SpecdecError, UsageError

COMMANDS = ("/clear", "/help", "/exit", "/quit")
HELP = "Enter sends, and Alt-Enter adds a line. Ctrl-C stops an answer. /clear starts afresh. /exit or Ctrl-D leaves."


@options.with_flags(
    *options.MODELS, *options.PROMPT, *options.SAMPLING, *options.DRAFTING, *options.MACHINE, without=["raw"]
)
def chat(flags: dict[str, Any], quiet: options.Quiet = False, colour: options.Colour = False) -> None:
    """Hold a conversation in the terminal."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("chat needs a terminal. In a pipe, use `specdec generate` or `specdec batch`.")

    from specdec_cli.ui.console import print_error
    from specdec_cli.ui.line_editor import read_messages
    from specdec_cli.ui.progress import TerminalReporter
    from specdec_cli.ui.stream import show_answer
    from specdec_cli.ui.summary import print_summary

    reporter, settings = TerminalReporter(quiet), read_settings(flags | {"raw": False, "cache": False})
    turns: list[dict[str, str]] = []
    with load_model(settings, reporter, "conversation") as model:
        if not model.has_template:
            raise UsageError(f"{settings.model} has no chat template. Pass --chat-template-file FILE.")
        model.warm_up()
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
                stream = model.stream(asked := [*turns, {"role": "user", "content": message}])
                with suppress(KeyboardInterrupt):
                    show_answer(stream, reporter, colour=colour)
            except PromptTooLong:
                limit = model.context_length
                print_error(
                    f"That does not fit: the context holds {limit:,} tokens. Say less, or /clear the conversation."
                )
                continue
            except SpecdecError as error:
                print_error(f"{error} That message was dropped, and the conversation is kept.")
                continue
            result = stream.result
            if not result.text.strip():
                causes = {None: "Stopped", "length": "-n was reached", "context": "The context filled"}
                cause = causes.get(result.finish_reason, "The model's turn ended")
                print_error(f"{cause} before the answer began, so that message was dropped.")
                continue
            turns = [*asked, {"role": "assistant", "content": result.text}]
            if result.finish_reason and not quiet:
                print_summary(result.stats, result.finish_reason)
            if result.finish_reason == "context":
                print_error("The context is full, so the answer is cut short. /clear starts afresh.")
