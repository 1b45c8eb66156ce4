"""A model together with its cost table: every pass is timed, and corrects the table."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.model import COMMITTED, Logits, Model
from specdec_cli.decoding.stats import Stats
from specdec_cli.reporting import Reporter

Clock = Callable[[], float]


@dataclass
class TimedModel:
    model: Model
    costs: CostTable  # Its widths are the only ones that may run.
    stats: Stats
    clock: Clock = time.perf_counter
    reporter: Reporter = field(default_factory=Reporter)
    seconds_per_commit: float = 0.0  # A recent average.
    prefill_seconds: float = 0.0  # This model's own.
    width: int = 0  # Of the latest pass.
    _passes_at_width: int = 0

    def prefill(self, prompt: Sequence[int], label: str) -> Logits:
        started, unread = self.clock(), self.model.unread(prompt)
        with self.reporter.task(label, len(prompt)) as advance:
            logits = self.model.prefill(prompt, advance)
        seconds = self.clock() - started
        self.stats.prefill_seconds += seconds
        self.prefill_seconds += seconds
        self.costs.observe_prompt(unread, len(prompt), seconds)
        return logits

    def extend(self, tokens: Sequence[int], parents: Sequence[int], outputs: int, min_width: int = 1) -> Logits:
        width = self.costs.widths[bisect_left(self.costs.widths, max(len(tokens), min_width))]
        started = self.clock()
        logits = self.model.extend(tokens, parents, width, outputs)
        seconds = self.clock() - started
        self.stats.model_seconds += seconds
        self.width, self._passes_at_width = width, self._passes_at_width + 1 if width == self.width else 0
        if self._passes_at_width < len(self.costs.change):
            seconds = max(seconds - self.costs.change[self._passes_at_width], seconds / 2)
        self.costs.observe(width, self.model.length, seconds)
        return logits

    def commit(self, path: Sequence[int]) -> None:
        started = self.clock()
        self.model.commit(path)
        seconds = self.clock() - started
        self.stats.model_seconds += seconds
        self.stats.rollback_seconds += seconds
        self.seconds_per_commit += (seconds - self.seconds_per_commit) / 4

    def catch_up(self, tokens: Sequence[int], outputs: int) -> tuple[int, Logits]:
        """Commit as many of these tokens as one pass without padding takes. Returns that number, and the logits."""
        width = self.costs.widths[max(0, bisect_right(self.costs.widths, len(tokens)) - 1)]
        count = min(width, len(tokens))
        logits = self.extend(tokens[:count], range(COMMITTED, count - 1), min(outputs, count))
        self.commit(range(count))
        return count, logits
