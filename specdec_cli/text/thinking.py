"""Tells a reasoning model's thinking from its answer, and keeps a grammar off the thinking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_cli.decoding.constraint import Constraint
from specdec_cli.decoding.model import Vocabulary

# "after" is the gap between the closing marker and the answer.
Phase = Literal["before", "inside", "after", "answer"]
Role = Literal["marker", "thought", "answer"]

# Without a limit, a model that dislikes all that a grammar offers could write white space for ever.
MAX_GAP = 16
_SPACE = " \t\r\n"


@dataclass(frozen=True, eq=False)
class Markers:
    """Markers are strings of symbols: a byte is its Latin-1 character, and a special token has a character of its own.

    So a model whose closing marker is a special token can spell it out in a thought, and go on thinking.
    """

    vocabulary: Vocabulary
    openings: tuple[str, ...]
    closing: str
    headers: tuple[str, ...] = ()  # What may stand between the markers and the answer, such as a channel's name.
    symbols: Mapping[int, str] = field(default_factory=dict)  # By special token; from U+0100 on.

    def read(self, token: int) -> str:
        return self.symbols.get(token) or self.vocabulary.piece(token).decode("latin-1")

    def text(self, symbols: str) -> bytes:
        for token, symbol in self.symbols.items():
            if symbol in symbols:
                symbols = symbols.replace(symbol, self.vocabulary.piece(token).decode("latin-1"))
        return symbols.encode("latin-1")


class Part(NamedTuple):
    role: Role
    text: bytes


class Thinking(NamedTuple):
    """Where the output stands. Only thinking at its very start counts."""

    markers: Markers
    phase: Phase = "before"
    held: str = ""  # Symbols that may yet turn out to be a marker.
    gap: int = 0  # White space seen outside the thinking.

    def after(self, token: int) -> Thinking:
        return self.step(token)[0]

    def step(self, token: int) -> tuple[Thinking, list[Part]]:
        """The next state, and what is now decided of the held text and the token's own, in order."""
        markers, phase, held, gap = self
        decided: list[tuple[Role, str]] = []
        for symbol in markers.read(token):
            held += symbol
            if phase == "inside":
                start = next(start for start in range(len(held) + 1) if markers.closing.startswith(held[start:]))
                decided.append(("thought", held[:start]))
                held = held[start:]
                if held == markers.closing:
                    decided.append(("marker", held))
                    phase, held, gap = "after", "", 0
            elif phase != "answer":
                begun = held.lstrip(_SPACE)
                openings = markers.openings if phase == "before" else ()
                if not begun and gap < MAX_GAP:
                    gap += 1
                    # Before, it may belong to an answer that comes with no thinking. A space may be an indent.
                    if phase == "after" and symbol in "\r\n":
                        decided.append(("marker", held))
                        held = ""
                elif begun in openings or begun in markers.headers:
                    decided.append(("marker", held))
                    phase, held = "inside" if begun in openings else phase, ""
                elif not begun or not any(marker.startswith(begun) for marker in (*openings, *markers.headers)):
                    phase = "answer"
        if phase == "answer":
            decided.append(("answer", held))
            held = ""
        parts = [Part(role, markers.text(symbols)) for role, symbols in decided if symbols]
        return Thinking(markers, phase, held, gap), parts

    def held_part(self) -> Part:
        """What the held text is if the output ends here."""
        return Part("thought" if self.phase == "inside" else "answer", self.markers.text(self.held))


def after_thinking(grammar: Constraint, thinking: Thinking | None) -> Constraint:
    """Applies `grammar` to the answer alone, and allows no end token during the thinking."""
    if thinking is None or thinking.phase == "answer":
        return grammar
    return _AfterThinking(grammar, thinking, None if thinking.held else grammar, {})


_UNKNOWN, _FREE, _REFUSED, _UP_TO_GRAMMAR = range(4)


@dataclass(frozen=True)
class _AfterThinking:
    grammar: Constraint
    thinking: Thinking
    if_answer: Constraint | None  # The grammar after the held text, in case that turns out to begin the answer.
    known: dict[Thinking, NDArray[np.int8]]  # Verdicts by token, shared by all states: a vocabulary is long.

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        known = self.known.get(self.thinking, np.zeros(0, np.int8))
        if (missing := int(tokens.max(initial=-1)) + 1 - len(known)) > 0:
            known = self.known[self.thinking] = np.pad(known, (0, missing))
        new = tokens[known[tokens] == _UNKNOWN]
        known[new] = [self._verdict(token) for token in new.tolist()]
        allowed: NDArray[np.bool_] = known[tokens] == _FREE
        undecided = known[tokens] == _UP_TO_GRAMMAR
        if self.if_answer is not None and undecided.any():
            allowed[undecided] = self.if_answer.allows(tokens[undecided])
        return allowed

    def after(self, token: int) -> Constraint | None:
        verdict = self._verdict(token)
        if verdict == _REFUSED:
            return None
        thinking, parts = self.thinking.step(token)
        if verdict == _FREE and not thinking.held:
            return _AfterThinking(self.grammar, thinking, self.grammar, self.known)
        is_whole = thinking.phase != "inside" and _is_all_answer(parts)
        if_answer = self.if_answer.after(token) if self.if_answer is not None and is_whole else None
        has_answered = thinking.phase == "answer" or thinking.markers.vocabulary.is_end(token)
        if verdict == _UP_TO_GRAMMAR and (if_answer is None or has_answered):
            return if_answer
        return _AfterThinking(self.grammar, thinking, if_answer, self.known)

    def forced(self) -> Sequence[int]:
        return ()

    def is_complete(self) -> bool:
        return self.thinking.phase != "inside" and self.if_answer is not None and self.if_answer.is_complete()

    def _verdict(self, token: int) -> int:
        if self.thinking.markers.vocabulary.is_end(token):
            return _REFUSED if self.thinking.phase == "inside" else _UP_TO_GRAMMAR
        if (verdict := self._obvious_verdict(token)) is not None:
            return verdict
        thinking, parts = self.thinking.step(token)
        if thinking.phase == "answer":
            # A grammar reads whole tokens, so the answer may not begin within one. Shorter tokens spell the same.
            return _UP_TO_GRAMMAR if _is_all_answer(parts) else _REFUSED
        # Bare white space that the grammar forbids would leave the model no choice but to think.
        return _FREE if parts or thinking.phase == "inside" or thinking.held.strip(_SPACE) else _UP_TO_GRAMMAR

    def _obvious_verdict(self, token: int) -> int | None:
        """Nearly every token has nothing to do with a marker, and stepping through them all takes seconds."""
        markers, phase, held, _ = self.thinking
        symbols = markers.read(token)
        if phase == "inside":
            return None if markers.closing[-1] in symbols else _FREE
        begun = (held + symbols).lstrip(_SPACE)
        if not begun or any(begun[0] == marker[0] for marker in (*markers.openings, *markers.headers)):
            return None
        return _UP_TO_GRAMMAR if phase == "before" or begun == held + symbols else None


def _is_all_answer(parts: Sequence[Part]) -> bool:
    return all(part.role == "answer" for part in parts)
