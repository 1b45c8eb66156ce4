"""A target's multi-token prediction (MTP) head as a drafter. It sees the target's hidden rows, so is never behind."""

import statistics
import time
from collections.abc import Sequence

import numpy as np

from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.model import COMMITTED, MAX_WIDTH, Logits, known_tokens
from specdec_cli.decoding.tree import History, Path
from specdec_cli.drafting.drafter import GUESS_ROOM, Drafter, Drafting, LoadedDraft, OpenModel
from specdec_cli.llama.context import Hidden
from specdec_cli.llama.gguf import heads
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.gguf.pairing import why_not_a_draft
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.placement.fingerprint import fingerprint
from specdec_cli.llama.placement.probe import ONE_ROW_SAMPLES, Calibration
from specdec_cli.llama.placement.stored_costs import Calibrations
from specdec_cli.llama.weights import Weights
from specdec_cli.reporting import Reporter


class LoadedMtpHead(LoadedDraft):
    llama_server_type, is_mtp_head = "draft-mtp", True

    def __init__(self, weights: Weights, context_limit: int, open_model: OpenModel) -> None:
        self.weights = weights
        self.fingerprint = fingerprint(weights.header, weights.placement)
        self.head = MtpHead(weights, context_limit + GUESS_ROOM)
        self.follower = self.head.follow
        self._calibrations = Calibrations(self.fingerprint)

    @staticmethod
    def is_its_kind(target: Header, draft: Header) -> bool:
        return heads.is_head_only(draft)

    @staticmethod
    def why_unfit(target: Header, draft: Header) -> str | None:
        return heads.why_not_the_head_of(target, draft) or why_not_a_draft(target, draft)

    def get_ready(self, reporter: Reporter) -> None:
        self._calibrations.get("head", self._probe)

    def start(self, drafting: Drafting, name: str) -> Drafter:
        costs = self._calibrations.get("head", self._probe).costs
        return MtpDrafter(self.head, costs if drafting.context.learn else costs.as_stored(), drafting)

    def close(self) -> None:
        self._calibrations.save()
        self.head.close()

    def _probe(self) -> Calibration:
        self.head.follow(0, [0], np.zeros((1, self.weights.hidden_size), np.float32))
        seconds = []
        for _ in range(ONE_ROW_SAMPLES):
            started = time.perf_counter()
            self.head.step(0)
            seconds.append(time.perf_counter() - started)
        return Calibration(CostTable({1: statistics.median(seconds)}), bit_exact=False)


class MtpDrafter(Drafter):
    def __init__(self, head: MtpHead, costs: CostTable, drafting: Drafting) -> None:
        self.costs = costs
        self.proposals = {}
        self._head = head
        self._drafting = drafting
        self._text, self._length = drafting.prompt, len(drafting.prompt)

    def follow(self, text: Sequence[int]) -> None:
        self._head.drop_guesses()
        self._text, self._length, self.proposals = text, len(text), {}

    def has_room_for(self, paths: Sequence[Path]) -> bool:
        """It holds one chain."""
        longest = max([*paths, *self.proposals], key=len)
        return len(longest) < GUESS_ROOM and all(longest[: len(path)] == path for path in (*paths, *self.proposals))

    def forecast(self, paths: Sequence[Path]) -> None:
        for path in [()] * (() not in self.proposals) + self.missing_rows(paths):
            logits = self._step(path[-1] if path else self._text[self._length - 1])[: self._drafting.vocabulary.size]
            self.proposals[path] = self._drafting.rule.propose(logits, History(self._text, self._length, path))

    def time_a_pass(self) -> None:
        self._step(0)
        self.follow(self._text)

    def _step(self, token: int) -> Logits:
        started = time.perf_counter()
        logits = self._head.step(known_tokens([token], self._head.vocabulary_size)[0])
        seconds = time.perf_counter() - started
        self.passes += 1
        self._drafting.context.stats.model_seconds += seconds
        self.costs.observe(1, self._length, seconds)
        return logits


class MtpHead:
    """The head's row at a position takes the token there and the hidden row from the position before.

    For the text, that hidden row is the target's. For a guess it is the head's own, so a pass adds one guess.
    Rows of the text wait in a queue and lead the next step, which saves a pass in each round.
    """

    def __init__(self, weights: Weights, context_limit: int) -> None:
        self.vocabulary_size = weights.vocabulary.size
        self.length = 0
        self._model = LlamaModel(weights, context_limit, is_target=False, mtp_head=True)
        self._first_position = 0  # Above zero when the target took the beginning of its prompt from a cache.
        self._queue: list[tuple[int, Hidden]] = []
        self._no_hidden = np.zeros(weights.hidden_size, np.float32)
        self._after_text = self._after_guess = self._no_hidden
        self._open_rows = 0

    def follow(self, start: int, tokens: Sequence[int], hidden: Hidden) -> None:
        """Take rows that the target has accepted."""
        self.drop_guesses()
        if not self._first_position <= start <= self.length or start == 0:
            self._keep(0)
            self._first_position = start
        before = self._after_text if 0 < start == self.length else self._no_hidden
        rows = list(zip(known_tokens(tokens, self.vocabulary_size), [before, *hidden[:-1]], strict=True))
        kept = start - self._first_position
        held = self._model.text[kept : kept + 1] or [token for token, _ in self._queue[kept - self._model.length :][:1]]
        skipped = int(held == [rows[0][0]])  # It is there already, with the hidden row that came before it.
        self._keep(kept + skipped)
        self._queue += rows[skipped:]
        self.length, self._after_text = start + len(tokens), hidden[-1]
        while len(self._queue) >= MAX_WIDTH:
            self._feed_queue(outputs=0)

    def step(self, token: int) -> Logits:
        """Feed the text's newest token or, after that, one more guess. Returns the logits that follow it."""
        if self._open_rows:
            logits = self._model.extend([token], [self._open_rows - 2], 1, 1, self._after_guess[None])
        else:
            self._keep(self.length - self._first_position)
            self._queue.append((token, self._after_text))
            logits = self._feed_queue(outputs=1)
        self._after_guess = self._model.context.hidden_rows()[-1]
        self._open_rows += 1
        row: Logits = logits[0]
        return row

    def drop_guesses(self) -> None:
        """Even those that were right: the target's hidden rows replace the head's own."""
        self._model.commit([])
        self._open_rows = 0

    def close(self) -> None:
        self._model.close()

    def _keep(self, rows: int) -> None:
        del self._queue[max(0, rows - self._model.length) :]
        if rows < self._model.length:
            self._model.rewind(rows)

    def _feed_queue(self, outputs: int) -> Logits:
        tokens, hidden = zip(*self._queue[:MAX_WIDTH], strict=True)
        del self._queue[:MAX_WIDTH]
        logits = self._model.extend(tokens, range(COMMITTED, len(tokens) - 1), len(tokens), outputs, np.stack(hidden))
        self._model.commit(range(len(tokens)))
        return logits
