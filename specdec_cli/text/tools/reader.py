"""Takes tool calls out of an answer as it streams. The grammar has made sure of their form."""

import re
import secrets
import string

from specdec_cli.text.stop_strings import start_of_partial_match
from specdec_cli.text.tools.arguments import SYNTAXES, Arguments
from specdec_cli.text.tools.calls import ToolCall
from specdec_cli.text.tools.definitions import Tools
from specdec_cli.text.tools.formats import CALL_ID, CALL_ID_PATTERN, NAME, ToolFormat


class CallReader:
    def __init__(self, tools: Tools, format: ToolFormat) -> None:
        self._tools = tools
        self._format = format
        self._openings = format.triggers or [
            head.replace(NAME, name) for name in tools.schemas for head in format.heads
        ]
        names = f"({'|'.join(map(re.escape, tools.schemas))})"
        heads = (re.escape(head).replace(re.escape(NAME), names) for head in format.heads)
        self._head = re.compile("|".join(heads).replace(re.escape(CALL_ID), CALL_ID_PATTERN))
        self._held = ""
        self._may_open, self._is_open = True, False
        self._arguments: Arguments | None = None
        self._call = ToolCall(-1, "", "", "")
        self._deltas: list[ToolCall] = []

    def add(self, text: str) -> str:
        """Returns the text that is now known to lie before any call."""
        self._held += text
        content = "" if self._is_open else self._read_content()
        while self._is_open and self._read_call():
            pass
        return content

    def finish(self) -> str:
        return "" if self._is_open else self._held

    def take_deltas(self) -> list[ToolCall]:
        """One for each call that has begun or grown since the last time, with only the new part of its arguments."""
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read_content(self) -> str:
        held, anywhere = self._held, bool(self._format.triggers)
        starts = [start for opening in self._openings if (start := held.find(opening)) >= 0]
        start = min(starts) if starts else start_of_partial_match(held, self._openings)
        if not anywhere and (start or not self._may_open):
            self._may_open, self._held = False, ""
            return held
        self._is_open = bool(starts)
        content = held[:start].rstrip()  # White space before a call is part of its form.
        self._held = held[start if starts else len(content) :]
        return content

    def _read_call(self) -> bool:
        """Returns whether there may be more to read."""
        if self._arguments is None:
            if not (head := self._head.search(self._held)):
                return False
            name, self._held = next(filter(None, head.groups())), self._held[head.end() :]
            self._arguments = SYNTAXES[self._format.arguments](self._tools.schemas[name])
            self._call = ToolCall(self._call.index + 1, _new_id(), name, "")
            self._deltas.append(self._call)
        more, rest = self._arguments.read(self._held)
        if more:
            is_listed = self._deltas and self._deltas[-1].index == self._call.index
            self._deltas.append((self._deltas.pop() if is_listed else self._call).extended(more))
        self._held = rest or ""
        if rest is not None:
            self._arguments = None
        return rest is not None


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
