"""What passes cost in one round, in tokens: the tokens that their time would have yielded at the recent rate."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.decoding.tree import Room

# However wrong the table is, a pass of n rows costs little more than n passes of one.
MAX_COST_PER_ROW = 1.3


class Prices:
    def __init__(
        self, target: TimedModel, room: Room, context: int, recent_rate: float, surcharges: Mapping[int, float]
    ) -> None:
        cheapest = target.costs.cheapest(context, surcharges)
        self.plain_seconds = min(target.costs.seconds(context)) if surcharges else cheapest[1][0]
        self.rate = max(recent_rate, 1 / self.plain_seconds)
        self._context = context
        self._draft_seconds: list[float] = []
        self._replays = target.model.replays_on_rejection
        options = cheapest[room.pending : room.pending + room.guesses + 1]
        # Each list has an entry for every number of guesses, from none.
        self.widths = [width for _, width in options]
        self.seconds = [min(seconds, MAX_COST_PER_ROW * width * self.plain_seconds) for seconds, width in options]
        for count in range(1, len(options)):
            self.seconds[count] += target.seconds_per_commit
        self.of_guesses = [self.rate * (seconds - self.seconds[0]) for seconds in self.seconds]
        self._pending = room.pending
        few = min(4, len(cheapest) - 1)
        self._row_price = self.rate * (cheapest[few][0] - self.plain_seconds) / max(1, few - 1)

    @cached_property
    def cheapest_guess(self) -> float:
        """The least that a guess can cost, on average over a pass."""
        return min((price / count for count, price in enumerate(self.of_guesses) if count), default=1.0)

    @cached_property
    def one_more_guess(self) -> float:
        """What a guess costs in a pass that is already wide. The first few may be free, and say nothing of that."""
        return self.of_guesses[-1] / max(1, len(self.of_guesses) - 1)

    def values(self, probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        """The gain over plain decoding from verifying the first one, two... of these guesses. Each row is a draft."""
        count = probabilities.shape[-1]
        gains = probabilities.cumsum(axis=-1)
        values: NDArray[np.float64] = gains - self.of_guesses[1 : count + 1]
        if self._replays:
            # Unless every row is accepted, and padding never is, those that were must be fed again.
            rows = self._pending + np.arange(1, count + 1)
            values -= self._row_price * (
                self._pending + gains - probabilities * rows * (rows == self.widths[1 : count + 1])
            )
        return values

    def of_prompt(self, costs: CostTable, tokens: int) -> float:
        return self.rate * costs.prompt_seconds(tokens, self._context) if tokens else 0.0

    def of_draft_rows(self, costs: CostTable, rows: int) -> float:
        """Feeding a draft model this many rows, in passes as wide as it takes."""
        full_passes, rest = divmod(rows, costs.widths[-1])
        if not self._draft_seconds:  # A width that seems dearer than a wider one would never be timed again.
            self._draft_seconds = [0.0, *(seconds for seconds, _ in costs.cheapest(self._context)[1:])]
        return self.rate * (full_passes * self._draft_seconds[-1] + self._draft_seconds[rest])
