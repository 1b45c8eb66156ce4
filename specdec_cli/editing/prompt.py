"""How a model is asked for a changed file."""

from typing import NamedTuple

FENCE = "```"


class EditPrompt(NamedTuple):
    message: str
    opening: str  # The answer is begun with this, so that it goes straight into the file.
    closing: str


def edit_prompt(name: str, text: str, instruction: str, context: str, may_fence: bool = True) -> EditPrompt:
    """A file that holds code fences goes between tags that it does not hold."""
    opening, closing = f"{FENCE}{name.rpartition('.')[2] if '.' in name else ''}\n", f"\n{FENCE}"
    if FENCE in (seen := text + instruction) or name.lower().endswith((".md", ".markdown")) or not may_fence:
        tag = next(tag for tag in (f"file{number or ''}" for number in range(len(seen) + 1)) if f"</{tag}>" not in seen)
        opening, closing = f"<{tag}>\n", f"\n</{tag}>"
    message = (
        f"{context}\n\n" * bool(context)
        + f"Here is {name}:\n\n{opening}{text}{closing}\n\n"
        + f"Make this change: {instruction}\n\n"
        + "Reply with the whole updated file. Keep everything else exactly as it is."
    )
    return EditPrompt(message, f"{instruction}\n\nHere is the updated file:\n\n{opening}", closing)
