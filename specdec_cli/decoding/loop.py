"""The one loop behind every strategy: draft, verify, accept, truncate, emit."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Protocol

from specdec_cli.decoding.acceptance import MatchRule, Verdict
from specdec_cli.decoding.model import COMMITTED, MAX_WIDTH, Logits
from specdec_cli.decoding.stats import Stats
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.decoding.tree import Draft, History, Node, Path, Room
from specdec_cli.text.answer import Answer, FinishReason, Span

MAX_PENDING = 4  # A cache that gives tokens back would otherwise be fed ever more of them again.


class Strategy(Protocol):
    def propose(self, text: Sequence[int], room: Room) -> Draft:
        """Guess what follows `text`. It only ever grows, which shows how the last draft fared."""


@dataclass(frozen=True)
class Round:
    """What one target pass added to the answer."""

    tokens: list[int]
    spans: list[Span]
    draft_depth: int
    finish_reason: FinishReason | None
    stats: Stats  # The whole run so far.
    only_thought: bool = False  # The output ended before an answer followed the thinking.
    fits_grammar: bool = False  # Whether the text is a complete match, if the length limit ended it.


@dataclass
class Decoder:
    target: TimedModel
    strategy: Strategy
    rule: MatchRule
    answer: Answer
    draft_max: int | None = None

    def run(self, prompt: Sequence[int]) -> Iterator[Round]:
        target, stats, text = self.target, self.target.stats, list(prompt)
        logits = target.prefill(prompt, "Reading the prompt")
        started = target.clock() - stats.prefill_seconds
        tokens, spans = self._accept(text, Node(), {(): logits})
        depth = 0
        while True:
            stats.target_passes += 1
            yield Round(tokens, spans, depth, self.answer.finish_reason, copy(stats), self.answer.only_thought)
            if self.answer.finish_reason:
                return
            self.settle(text, MAX_PENDING)
            room = self._room(text)
            draft = self.strategy.propose(text, room)
            rows, logits_after = self._verify(text, draft)
            tokens, spans = self._accept(text, draft.root, logits_after)
            accepted_rows = [rows[tuple(tokens[:count])] for count in range(1, len(tokens))]
            target.commit([*range(room.pending), *accepted_rows])
            depth = max(map(len, rows))
            stats.decode_seconds = target.clock() - started - stats.prefill_seconds

    def settle(self, text: Sequence[int], pending: int) -> None:
        """Feed the target until at most this many tokens of the text are pending, or as few as its widths allow."""
        model = self.target.model
        while len(text) - model.length > pending:
            unread = text[model.length : -1]
            if model.replays_on_rejection and len(unread) < self.target.costs.widths[0]:
                return  # The pass would need padding, and rejecting that gives these tokens back again.
            self.target.catch_up(unread, outputs=MAX_WIDTH)
            self.target.stats.target_passes += 1

    def _room(self, text: Sequence[int]) -> Room:
        model, tokens_left = self.target.model, self.answer.tokens_left
        pending = len(text) - model.length
        guesses = self.target.costs.widths[-1] - pending
        if self.draft_max is not None:
            guesses = min(guesses, self.draft_max)
        # The target adds a token of its own to whatever it accepts.
        return Room(pending, guesses, min(guesses, tokens_left - 1), model.max_leaves, tokens_left)

    def _verify(self, text: Sequence[int], draft: Draft) -> tuple[dict[Path, int], dict[Path, Logits]]:
        """One target pass. Returns each node's row, and the logits that follow it."""
        tokens = list(text[self.target.model.length :])
        parents = list(range(COMMITTED, len(tokens) - 1))
        rows: dict[Path, int] = {(): len(tokens) - 1}
        for guess in draft.root.descendants():
            rows[guess.path] = len(tokens)
            tokens.append(guess.token)
            parents.append(rows[guess.path[:-1]])
        self.target.stats.drafted += len(rows) - 1
        logits = self.target.extend(tokens, parents, len(tokens), draft.min_width)
        return rows, {path: logits[row] for path, row in rows.items()}

    def _accept(self, text: list[int], root: Node, logits_after: dict[Path, Logits]) -> tuple[list[int], list[Span]]:
        """Walk down the tree for as long as the target agrees, adding each token to the text and the answer."""
        start, spans = len(text), []
        node: Node | None = root
        while node is not None and not self.answer.finish_reason:
            verdict = self.rule.judge(logits_after[node.path], History(text, len(text)), node.children)
            node = verdict.guess
            text.append(verdict.token)
            spans += self.answer.add(verdict.token, node.source if node else "target")
            self._count(verdict)
        return text[start:], spans

    def _count(self, verdict: Verdict) -> None:
        stats = self.target.stats
        stats.generated_tokens += 1
        stats.accepted += verdict.guess is not None
        stats.relaxed += verdict.relaxed
