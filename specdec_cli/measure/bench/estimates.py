"""A speed-up and its uncertainty, from ratios of runs that were timed side by side."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, variance
from typing import NamedTuple

UNCLEAR = TOO_FEW, TOO_UNEVEN = "too few runs to tell", "too uneven to tell"
MIN_REPEATED = 3  # Degrees of freedom.
SMALLEST_DIFFERENCE = 0.02  # Below this, even a steady difference is not worth a word.
LARGEST_DISMISSED = 0.15  # Above this, an interval that holds 1 shows noise rather than a tie.
WIDEST_TIE = 4  # Nor is it one, if the interval's ends lie further apart than this factor.


class Estimate(NamedTuple):
    value: float | None = None  # None when there was nothing to time.
    low: float | None = None  # The 95% interval. One ratio alone has none.
    high: float | None = None

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "too short to time"
        if self.low is None or self.high is None:
            return TOO_FEW
        size, may_be_level = abs(math.log(self.value)), self.low <= 1 <= self.high
        if size < SMALLEST_DIFFERENCE or may_be_level:
            is_tie = size < LARGEST_DISMISSED and self.high < self.low * WIDEST_TIE
            return "no difference" if is_tie else TOO_UNEVEN
        return "faster" if self.value > 1 else "slower"


def geometric_mean(ratios_by_prompt: Iterable[Sequence[float]]) -> Estimate:
    """Each prompt weighs the same. With repeats the interval holds timing noise; without, the prompts' spread too."""
    logs = [list(map(math.log, ratios)) for ratios in ratios_by_prompt if ratios]
    if not logs:
        return Estimate()
    means = [fmean(repeats) for repeats in logs]
    mean, freedom = fmean(means), sum(len(repeats) - 1 for repeats in logs)
    if freedom >= MIN_REPEATED or (freedom and len(logs) == 1):
        noise = sum(variance(repeats) * (len(repeats) - 1) for repeats in logs if len(repeats) > 1) / freedom
        error = math.sqrt(noise * sum(1 / len(repeats) for repeats in logs)) / len(logs)
    elif freedom := len(logs) - 1:
        error = math.sqrt(variance(means) / len(means))
    else:
        return Estimate(math.exp(mean))
    reach = error * _t_quantile(freedom)
    return Estimate(math.exp(mean), math.exp(mean - reach), math.exp(mean + reach))


def _t_quantile(freedom: int) -> float:
    """Student's 97.5% point, within 0.5%."""
    return 1.96 + sum(term / freedom**power for power, term in enumerate((2.372, 2.823, 2.556, 1.59, 1.4), 1))
