"""Keeps a target's passes to one width where a change is dear, until another width has shown that it would pay."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from specdec_cli.decoding.timed_model import TimedModel

CHANGES_PER_MOVE = 1.5  # Many moves are undone later.


class WidthKeeper:
    def __init__(self, target: TimedModel) -> None:
        self._target = target
        self._price = CHANGES_PER_MOVE * sum(target.costs.change)
        self._width = 0
        self._missed: dict[int, float] = {}  # The seconds that each other width would have saved of late.

    def surcharges(self) -> Mapping[int, float]:
        """Seconds to add to each width's cost in this round."""
        if self._price and (width := self._target.width) != self._width:
            self._width, self._missed = width, {other: 0.0 for other in self._target.costs.widths if other != width}
        return {width: max(0.0, self._price - missed) for width, missed in self._missed.items()}

    def weigh(self, probabilities: Sequence[float], pending: int, context: int, rate: float) -> None:
        """Takes a round's guesses, best first."""
        if self._width < pending:
            return
        tokens, costs = [0.0, *accumulate(probabilities)], self._target.costs
        gains = {
            width: tokens[min(width - pending, len(probabilities))] / rate - seconds
            for width, seconds in zip(costs.widths, costs.seconds(context), strict=True)
            if width >= pending
        }
        for width in self._missed.keys() & gains.keys():
            self._missed[width] = max(0.0, self._missed[width] + gains[width] - gains[self._width])
