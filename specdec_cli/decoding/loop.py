"""The one loop behind every strategy: draft, verify, accept, truncate, emit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from specdec_cli.decoding.acceptance import MatchRule, Verdict
from specdec_cli.decoding.model import COMMITTED, MAX_WIDTH, Logits
from specdec_cli.decoding.output import FinishReason, Output, Span
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.decoding.tree import Draft, History, Node, Path, Room

MAX_PENDING = 4  # A cache that gives tokens back would otherwise be fed ever more of them again.


class Strategy(Protocol):
    def propose(self, text: Sequence[int], room: Room) -> Draft:
        """Guess what follows `text`. It only ever grows, which shows how the last draft fared."""


class Batch(NamedTuple):
    """The rows of one target pass: the pending tokens, and then the guesses."""

    draft: Draft
    tokens: list[int]
    parents: list[int]
    rows: dict[Path, int]  # Of each node of the draft.


class Round(NamedTuple):
    """What one target pass added to the answer."""

    tokens: list[int]
    spans: list[Span]
    draft_depth: int
    finish_reason: FinishReason | None


@dataclass
class Decoder:
    """`propose` and `apply` stand on either side of the target's pass, so that a caller can run that pass itself."""

    target: TimedModel
    strategy: Strategy
    rule: MatchRule
    output: Output
    draft_max: int | None = None
    observe: Callable[[int, Logits], None] = lambda token, logits: None  # Is shown each token after the output is.
    _text: list[int] = field(default_factory=list, init=False)
    _started: float = field(default=0.0, init=False)

    def run(self, prompt: Sequence[int]) -> Iterator[Round]:
        yield self.begin(prompt)
        while not self.output.finish_reason:
            batch = self.propose()
            logits = self.target.extend(batch.tokens, batch.parents, len(batch.tokens), batch.draft.min_width)
            yield self.apply(batch, logits)

    def begin(self, prompt: Sequence[int]) -> Round:
        """Read the prompt, which yields the first token."""
        self._text = list(prompt)
        logits = self.target.prefill(prompt, "Reading the prompt")
        self._started = self.target.clock() - self.target.stats.prefill_seconds
        return self._accept(Node(), {(): logits})

    def propose(self) -> Batch:
        self.catch_up(MAX_PENDING)
        draft = self.strategy.propose(self._text, self._room())
        tokens = self._text[self.target.model.length :]
        parents = list(range(COMMITTED, len(tokens) - 1))
        rows: dict[Path, int] = {(): len(tokens) - 1}
        for guess in draft.root.descendants():
            rows[guess.path] = len(tokens)
            tokens.append(guess.token)
            parents.append(rows[guess.path[:-1]])
        self.target.stats.drafted += len(rows) - 1
        return Batch(draft, tokens, parents, rows)

    def apply(self, batch: Batch, logits: Logits) -> Round:
        """Accept what the target's logits agree with, and cut the other rows from its cache."""
        round = self._accept(batch.draft.root, {path: logits[row] for path, row in batch.rows.items()})
        accepted_rows = [batch.rows[tuple(round.tokens[:count])] for count in range(1, len(round.tokens))]
        self.target.commit([*range(batch.rows[()] + 1), *accepted_rows])
        self.target.stats.decode_seconds = self.target.clock() - self._started - self.target.stats.prefill_seconds
        self.target.stats.plain_seconds += len(round.tokens) * self.target.costs.seconds(len(self._text))[0]
        return round

    def catch_up(self, pending: int) -> None:
        """Feed the target until at most this many tokens of the text are pending, or as few as its widths allow."""
        model = self.target.model
        while len(self._text) - model.length > pending:
            unread = self._text[model.length : -1]
            if model.replays_on_rejection and len(unread) < self.target.costs.widths[0]:
                return  # The pass would need padding, and rejecting that gives these tokens back again.
            self.target.catch_up(unread, outputs=MAX_WIDTH)
            self.target.stats.target_passes += 1

    def _room(self) -> Room:
        model, tokens_left = self.target.model, self.output.tokens_left
        pending = len(self._text) - model.length
        guesses = self.target.costs.widths[-1] - pending
        if self.draft_max is not None:
            guesses = min(guesses, self.draft_max)
        # The target adds a token of its own to whatever it accepts.
        return Room(pending, guesses, min(guesses, tokens_left - 1), model.max_leaves, tokens_left)

    def _accept(self, root: Node, logits_after: dict[Path, Logits]) -> Round:
        """Walk down the tree for as long as the target agrees, adding each token to the text and the output."""
        text, start, spans = self._text, len(self._text), []
        node: Node | None = root
        while node is not None and not self.output.finish_reason:
            logits = logits_after[node.path]
            verdict = self.rule.judge(logits, History(text, len(text)), node.children)
            node = verdict.guess
            text.append(verdict.token)
            spans += self.output.add(verdict.token, node.source if node else "target")
            self.observe(verdict.token, logits)
            self._count(verdict)
        self.target.stats.target_passes += 1
        return Round(text[start:], spans, max(map(len, logits_after)), self.output.finish_reason)

    def _count(self, verdict: Verdict) -> None:
        stats = self.target.stats
        stats.generated_tokens += 1
        if guess := verdict.guess:
            stats.accepted += 1
            stats.accepted_from = stats.accepted_from | {guess.source: stats.accepted_from.get(guess.source, 0) + 1}
        stats.relaxed += verdict.relaxed
