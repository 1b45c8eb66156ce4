"""The state of a chat, and the commands that change it."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specdec_cli.cli.spellings import unescape
from specdec_cli.config.options import REQUEST_KEYS, parse_values, unknown_key
from specdec_cli.errors import UsageError
from specdec_cli.system.inputs import read_text_file
from specdec_cli.system.storage import atomic_path
from specdec_cli.text.messages import Message, read_messages

FORMAT = 1
_SETTABLE = tuple(key for key in REQUEST_KEYS if key != "raw")
_OTHER_NAMES = {"temperature": "temp", "n": "max_tokens"}


class Conversation:
    def __init__(self, system: str | None, document: str) -> None:
        self.system = self._given_system = system
        self.turns: list[Message] = []
        self.options: dict[str, Any] = {}  # From /set.
        self.unanswered: list[Message] | None = None  # The turns whose last message got no answer.
        self._document = document
        self._own_files: dict[Path, bytes] = {}  # What each held when this chat last wrote or read it.

    def asking(self, text: str) -> list[Message]:
        """The turns with one more from the user. The document leads it, unless an earlier turn holds that."""
        is_due = self._document and not any(self._document in turn["content"] for turn in self.turns)
        content = f"{self._document}\n\n{text}" if is_due else text
        return [*self.turns, {"role": "user", "content": content}]

    def with_system(self, turns: list[Message]) -> list[Message]:
        return [*([] if self.system is None else [{"role": "system", "content": self.system}]), *turns]

    def before_last_answer(self) -> list[Message]:
        if self.unanswered:
            return self.unanswered
        last = max((index for index, turn in enumerate(self.turns) if turn["role"] == "user"), default=None)
        if last is None:
            raise UsageError("Nothing has been asked yet. Type a message first.")
        return self.turns[: last + 1]

    def clear(self, _: str) -> str:
        self.turns, self.unanswered, self._own_files = [], None, {}  # A new chat must not replace the old one's file.
        return "The conversation is cleared."

    def undo(self, _: str) -> str:
        self.turns, self.unanswered = self.before_last_answer()[:-1], None
        return "The last message and its answer are dropped."

    def set(self, words: str) -> str:
        written, _, value = words.partition(" ")
        key, value = written.lower().lstrip("-").replace("-", "_"), value.strip()
        key = _OTHER_NAMES.get(key, key)
        if key and key not in _SETTABLE:
            raise UsageError(unknown_key(key, _SETTABLE))
        if not value:
            raise UsageError(f"Give a name and a value, as in /set temp 0.8. The names are {', '.join(_SETTABLE)}.")
        given = {key: unescape(value) if key == "stop" else value}
        parse_values(given, str)
        if key == "system":
            self.system = self._given_system = value
        else:
            self.options |= given
        return f"{key} is now {value}."

    def save(self, name: str) -> str:
        path = _path(name, "/save")
        if os.path.lexists(path) and not (path in self._own_files and path.read_bytes() == self._own_files[path]):
            raise UsageError(f"{path} exists, and holds something other than this chat. Choose another name.")
        if not path.parent.is_dir():
            raise UsageError(f"There is no folder {path.parent}. Check the path.")
        saved = {"format": FORMAT, "messages": list(map(_as_openai, self.with_system(self.turns)))}
        data = json.dumps(saved, ensure_ascii=False, indent=1).encode() + b"\n"
        with atomic_path(path) as partial:
            partial.touch(mode=0o600)
            partial.write_bytes(data)
        self._own_files[path] = data
        return f"Saved in {path}"

    def load(self, name: str) -> str:
        path = _path(name, "/load")
        try:
            saved = json.loads(read_text_file(path, "chat"))
            version, given = saved.get("format", FORMAT), saved["messages"]
        except ValueError, RecursionError, AttributeError, KeyError:
            raise UsageError(f'{path} is not a saved chat. That is a JSON object with "messages".') from None
        if version != FORMAT:
            raise UsageError(f"{path} has format {version!r:.20}, and this specdec reads {FORMAT}. Upgrade it.")
        messages = read_messages(given) if given != [] else []
        turns = messages.copy()
        self.system = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else self._given_system
        self.turns, self.unanswered = turns, None
        # Another program's file may hold more than was read, which saving over it would lose.
        is_all_read = saved.keys() == {"format", "messages"} and given == list(map(_as_openai, messages))
        self._own_files = {path: path.read_bytes()} if is_all_read else {}
        return f"Loaded {len(turns)} message{'s' * (len(turns) != 1)} from {path}"

    @property
    def commands(self) -> dict[str, Callable[[str], str]]:
        """Each takes the rest of its line, and returns what to tell the user."""
        return {"/clear": self.clear, "/undo": self.undo, "/set": self.set, "/save": self.save, "/load": self.load}


def _as_openai(message: Message) -> Message:
    """There a call's arguments are a string."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _path(name: str, command: str) -> Path:
    if not (name := name.strip("'\"")) or "\0" in name:
        raise UsageError(f"Name a file, as in {command} chat.json")
    return Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111  Path.expanduser raises on an unknown ~user.
