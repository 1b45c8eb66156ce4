"""How a model is asked for a changed file, and how the file is taken from its answer."""

import re
from typing import NamedTuple

from specdec_cli.errors import SpecdecError

_ELISION = re.compile(
    r"^\W*\.\.\.\W*$|^\W+.*\b(rest of (the )?(code|file)|remains? (the same|unchanged))\b", re.IGNORECASE | re.MULTILINE
)


class EditPrompt(NamedTuple):
    message: str
    opening: str  # The answer is begun with this, so that it goes straight into the file.
    closing: str


def edit_prompt(name: str, text: str, instruction: str, context: str) -> EditPrompt:
    """A file that holds code fences goes between tags that it does not hold."""
    opening, closing = f"```{name.rpartition('.')[2] if '.' in name else ''}\n", "\n```"
    if "```" in text + instruction or name.lower().endswith((".md", ".markdown")):
        tag = next(tag for tag in (f"file{number or ''}" for number in range(len(text) + 1)) if f"</{tag}>" not in text)
        opening, closing = f"<{tag}>\n", f"\n</{tag}>"
    message = (
        f"{context}\n\n" * bool(context)
        + f"Here is {name}:\n\n{opening}{text}{closing}\n\n"
        + f"Make this change: {instruction}\n\n"
        + "Reply with the whole updated file. Keep everything else exactly as it is."
    )
    return EditPrompt(message, f"{instruction}\n\nHere is the updated file:\n\n{opening}", closing)


def check_edit(old: str, new: str) -> None:
    if not new.strip():
        raise SpecdecError("The model wrote an empty file, so nothing was changed. Reword the instruction.")
    if len(_ELISION.findall(new)) > len(_ELISION.findall(old)) and len(new) < len(old):
        raise SpecdecError("The model left part of the file out, so nothing was changed. Try a larger model with -m.")
    if new.strip("\n") == old:
        raise SpecdecError(
            "The model copied the file without a change. Quote the text to change, or try a larger model."
        )
