"""A call that the model has made."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    index: int  # Among the calls of one answer.
    id: str
    name: str
    arguments: str  # JSON. In a piece of a stream, only what has been added.

    def extended(self, more: str) -> ToolCall:
        return replace(self, arguments=self.arguments + more)

    def as_json(self) -> dict[str, Any]:
        """In OpenAI's form."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}
