"""A small share of the time, spent on checking beliefs that would otherwise never be tested."""

from collections.abc import Sequence

from specdec_cli.decoding.costs import CostTable
from specdec_cli.drafting.prices import Prices

SHARE_OF_TIME = 0.015
BEST_CASE_SHARE = 0.4  # A width that no live pass has timed may cost this share of what the table says.
MIN_BEST_CASE_GAIN = 0.3  # Tokens.
TRIAL_ROWS = 4


class Exploration:
    def __init__(self, costs: CostTable) -> None:
        self._costs = costs
        self._seconds = 0.0

    def earn(self, seconds_decoding: float) -> None:
        self._seconds += SHARE_OF_TIME * seconds_decoding
        self._costs.age()

    def spend(self, seconds: float) -> bool:
        affordable = seconds <= self._seconds
        self._seconds -= seconds * affordable
        return affordable

    def choose(self, values: Sequence[float], prices: Prices) -> int:
        """The best number of guesses, or one that tries an untimed width, if the expected loss is affordable."""
        best = max(range(len(values)), key=values.__getitem__)
        for count in sorted(range(len(values)), key=lambda count: -values[count]):
            if count == best or prices.widths[count] == prices.widths[best]:
                continue
            loss = values[best] - values[count]
            if loss > prices.rate * self._seconds:
                break
            best_case = max(BEST_CASE_SHARE * prices.seconds[count], prices.seconds[0] if count else 0)
            best_case_gain = prices.rate * (prices.seconds[count] - best_case) - loss
            if best_case_gain > MIN_BEST_CASE_GAIN and self._costs.is_untimed(prices.widths[count]):
                self.spend(loss / prices.rate)
                return count
        return best

    def width_without_guesses(self, pending: int, prices: Prices) -> int:
        """A table that overstates one row, or all wider passes, would never be corrected by the passes it leads to."""
        costs = self._costs
        if costs.change:  # Its probe timed every width with care, and a trial would cost two changes.
            return prices.widths[0]
        narrowest = next(width for width in costs.widths if width >= pending)
        if costs.is_untimed(narrowest):
            return narrowest
        wide = max(width for width in costs.widths if width <= max(narrowest, TRIAL_ROWS))
        return wide if costs.is_untimed(wide) and self.spend(prices.plain_seconds) else prices.widths[0]
