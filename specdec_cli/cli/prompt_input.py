"""Puts `generate`'s prompt together from its argument, -p, -f and stdin."""

import os
from collections.abc import Sequence
from pathlib import Path

from specdec_cli.cli.jobs import checked_prompt
from specdec_cli.errors import UsageError
from specdec_cli.reporting import Reporter
from specdec_cli.system.inputs import MAX_INPUT_BYTES, clean_text, is_stdin_redirected, read_stdin, read_text_file

STDIN = "-"


def read_prompt(
    argument: str | None, prompts: Sequence[str], files: Sequence[str], raw: bool, reporter: Reporter
) -> str:
    if len(prompts) + (argument is not None) > 1:
        raise UsageError("The prompt was given twice. Put it all in one pair of quotes, after -p or on its own.")
    instruction = "".join(prompts) or ("" if argument == STDIN else argument or "")
    instruction = clean_text(checked_prompt(instruction, "The prompt"))
    if argument and os.path.isfile(argument) and ("." in argument or "/" in argument):  # noqa: PTH113  Never raises.
        reporter.notice(f"The prompt is the name {argument}, not that file's text. For the text, put -f before it.")
    document = read_documents(files, raw, reporter) if files else "" if prompts else read_stdin(reporter)
    if instruction and not (files or prompts or document.strip()) and is_stdin_redirected():
        reporter.notice("Stdin was empty, so the prompt is the argument alone.")
    if instruction or not raw:
        # The line end that editors and `echo` add is no part of what was meant. A raw prompt is taken as it is.
        document = document.rstrip("\n") if document.strip() else ""
    text = "\n\n".join(filter(None, (document, instruction)))
    if not (text if raw else text.strip()):
        raise UsageError(
            'The prompt is empty. Give it as an argument, with -f FILE or on stdin: specdec generate "Hello"'
        )
    return text


def read_documents(files: Sequence[str], raw: bool, reporter: Reporter, always_named: bool = False) -> str:
    """One file's text as it is, or several in order, each under its name."""
    if files.count(STDIN) > 1:
        raise UsageError("Stdin can be read only once. Give -f - once.")
    texts, size = [], 0
    for file in files:
        texts.append(read_stdin(reporter) if file == STDIN else read_text_file(Path(file), "prompt file"))
        if (size := size + len(texts[-1].encode())) > MAX_INPUT_BYTES:
            raise UsageError(f"The files hold over {MAX_INPUT_BYTES >> 20} MiB together. Give fewer.")
    names = ["stdin" if file == STDIN else os.fsencode(file).decode(errors="replace") for file in files]
    if not any(text if raw else text.strip() for text in texts):
        if files == [STDIN]:
            raise UsageError("Stdin is empty. Check the command that feeds it.")
        raise UsageError(f"The prompt file {names[0]} is empty. Check the path.")
    if len(files) == 1 and not always_named:
        return texts[0]
    return "\n\n".join(f"{name}:\n" + text.rstrip("\n") for name, text in zip(names, texts, strict=True))
