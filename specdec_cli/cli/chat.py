"""`specdec chat`"""

import re
import sys
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from specdec_cli.cli import options
from specdec_cli.cli.conversation import Conversation
from specdec_cli.cli.jobs import load_model, read_settings
from specdec_cli.cli.prompt_input import read_documents
from specdec_cli.errors import PromptTooLong, SpecdecError, UsageError
from specdec_cli.text.messages import Message
from specdec_cli.ui.console import print_note
from specdec_cli.ui.wrapping import wrapped

if TYPE_CHECKING:
    from specdec_cli import Model
    from specdec_cli.ui.progress import TerminalReporter

GREETING = "Enter sends, and Alt-Enter adds a line. Ctrl-C stops an answer. /help lists the commands. Ctrl-D leaves."
HELP = """\
/retry           Answer the last message again
/undo            Drop the last message and its answer
/clear           Start afresh
/set NAME VALUE  Change a setting, as in /set temp 0.8
/save FILE       Write the conversation to a file
/load FILE       Carry on a saved one, in place of this
/exit            Leave"""
_BARE_COMMANDS = ("/retry", "/undo", "/clear", "/help", "/exit", "/quit")


@options.with_flags(
    *options.MODELS, *options.PROMPT, *options.SAMPLING, *options.DRAFTING, *options.MACHINE, without=["raw"]
)
def chat(
    flags: dict[str, Any], files: options.Files = None, quiet: options.Quiet = False, colour: options.Colour = False
) -> None:
    """Hold a conversation in the terminal."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("chat needs a terminal. In a pipe, use `specdec generate` or `specdec batch`.")

    from specdec_cli.ui.line_editor import read_messages
    from specdec_cli.ui.progress import TerminalReporter

    reporter, settings = TerminalReporter(quiet), read_settings(flags | {"raw": False, "cache": False})
    conversation = Conversation(settings.system, read_documents(files, False, reporter).rstrip("\n") if files else "")
    with load_model(replace(settings, system=None), reporter, "conversation") as model:
        if not model.has_template:
            raise UsageError(f"{settings.model} has no chat template. Pass --chat-template-file FILE.")
        model.warm_up()
        reporter.notice(wrapped(GREETING))
        for line in read_messages():
            if line.strip().lower() in ("/exit", "/quit"):
                return
            try:
                if turns := _turns_to_answer(conversation, line):
                    conversation.unanswered = turns
                    conversation.turns = _answer(model, conversation, turns, reporter, colour)
                    conversation.unanswered = None
            except KeyboardInterrupt:  # Before the answer has begun. It must not cost the conversation.
                _complain("Stopped.")
            except SpecdecError as error:
                _complain(str(error))
            except OSError as error:
                _complain(f"Cannot use {error.filename}: {error.strerror}. Check its permissions and the free space.")


def _turns_to_answer(conversation: Conversation, line: str) -> list[Message] | None:
    """None after a command that needs no answer."""
    words = re.fullmatch(r"(/[a-z?]+)(?:[ \t](.*))?", line, re.IGNORECASE)
    if not words:
        return conversation.asking(line)
    command, rest = words[1].lower(), (words[2] or "").strip()
    if command not in (*_BARE_COMMANDS, *conversation.commands) or (rest and command in _BARE_COMMANDS):
        fault = "takes nothing after it" if command in _BARE_COMMANDS else "is not a command"
        raise UsageError(f"{words[1]} {fault}. See /help. To send it as text, put a space first.")
    if command == "/retry":
        return conversation.before_last_answer()
    print_note(HELP if command == "/help" else wrapped(conversation.commands[command](rest)))
    return None


def _answer(
    model: Model, conversation: Conversation, turns: list[Message], reporter: TerminalReporter, colour: bool
) -> list[Message]:
    """Returns the turns with the answer. If it raises, the conversation stays as it was."""
    from specdec_cli.ui.stream import AnswerStream
    from specdec_cli.ui.summary import print_turn_summary

    try:
        stream = model.stream(conversation.with_system(turns), **conversation.options)
    except PromptTooLong:
        limit = model.context_length
        raise UsageError(
            f"That does not fit: the context holds {limit:,} tokens. Say less, or /clear the conversation."
        ) from None
    with suppress(KeyboardInterrupt), stream, AnswerStream(reporter, colour=colour, wraps_words=True) as shown:
        for piece in stream:
            shown.write(piece)
    result = stream.result
    if not result.text.strip():
        causes = {None: "Stopped", "length": "-n was reached", "context": "The context filled"}
        cause = causes.get(result.finish_reason, "The model's turn ended")
        raise SpecdecError(f"{cause} before the answer began, so that turn was dropped. /retry asks again.")
    if not reporter.quiet:
        print_turn_summary(result.stats, result.finish_reason)
    if result.finish_reason == "context":
        _complain("The context is full, so the answer is cut short. /clear starts afresh.")
    if (answered := [*turns, {"role": "assistant", "content": result.text}]) == conversation.turns:
        reporter.notice(wrapped("That is the same answer. For another, try /set temp 0.8, or another seed."))
    return answered


def _complain(message: str) -> None:
    print_note(wrapped(f"specdec: {message}"))
