"""What a pass costs by width and by context length, corrected by every pass that is timed."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

# Relative errors, as standard deviations.
TIMING_NOISE = 0.10  # Of one pass.
LEVEL_STDDEV = 0.25  # Of a stored table as a whole: the machine may be busier than it was.
SLOPE_STDDEV = 0.08  # Of what a doubling of the width adds.
WIDTH_STDDEV = 0.08  # Of one width against its neighbours.
CONTEXT_STDDEVS = (0.3, 0.06)
LEVEL_DRIFT = 0.03  # From one pass to the next.
SHAPE_DRIFT = 0.002  # The share of the prior variance about the shape that comes back with each pass.

CONTEXT_SCALE = 1000  # Tokens.
LEAST_GROWTH, USUAL_GROWTH, MOST_GROWTH = (0.0, -0.2), (0.4, 0.0), (1.5, 0.2)
SURPRISE = 2.5  # Standard deviations.
SLOW_PASSES_BELIEVED = 3
EVIDENCE_KEPT = 1 - 1 / 500  # From one round to the next.
MIN_EVIDENCE, MAX_EVIDENCE = 0.5, 4
MIN_TIMED_PROMPT = 32  # Tokens. A shorter one costs what a pass of its width does.
PROMPT_SHARE_RANGE = (0.01, 1.0)
STEPS_PER_CHANGE = 5  # Of a draft that is not padded.


class CostTable:
    """seconds = base[width] * (1 + context / CONTEXT_SCALE) ** (growth[0] + growth[1] * log2(width)).

    A Kalman filter tracks the logarithms, so no run of wild timings can drive a cost to zero. Its covariance lets one
    width's timing correct the others, and tells a change in the machine's load from a change in the curve's shape.
    """

    def __init__(
        self,
        base: Mapping[int, float],
        growth: tuple[float, float] = USUAL_GROWTH,
        evidence: Mapping[int, float] | None = None,
        prompt_share: float = 1.0,
        change: Sequence[float] = (),
    ) -> None:
        # The seconds added to the first pass of another width, and to the second. CUDA records its graph again.
        self.change = tuple(change)
        self.prompt_share = prompt_share  # What a prompt's token costs, against a row of the widest pass.
        self.widths = tuple(sorted(base))
        self._evidence = np.array([(evidence or {}).get(width, 0) for width in self.widths], float)
        self._doublings = np.log2(self.widths)
        self._state = np.array([*np.log([base[width] for width in self.widths]), *growth])
        self._level = np.pad(np.ones((len(base), len(base))), (0, 2))
        shape = SLOPE_STDDEV**2 * np.minimum.outer(self._doublings, self._doublings) + WIDTH_STDDEV**2 * np.eye(
            len(base)
        )
        self._drift = LEVEL_DRIFT**2 * self._level + SHAPE_DRIFT * np.pad(shape, (0, 2))
        self._covariance = LEVEL_STDDEV**2 * self._level + np.pad(shape, (0, 2))
        self._covariance[-2:, -2:] = np.diag(np.square(CONTEXT_STDDEVS))
        self._slow_streak = dict.fromkeys(self.widths, 0)

    @property
    def base(self) -> dict[int, float]:
        return dict(zip(self.widths, self.seconds(0), strict=True))

    @property
    def growth(self) -> tuple[float, float]:
        return float(self._state[-2]), float(self._state[-1])

    def evidence(self, width: int) -> float:
        """How many live passes of this width back its cost. Old ones count for less, and the probe's for nothing."""
        return float(self._evidence[self.widths.index(width)])

    def is_untimed(self, width: int) -> bool:
        return self.evidence(width) < MIN_EVIDENCE

    def age(self) -> None:
        self._evidence *= EVIDENCE_KEPT

    def as_stored(self) -> CostTable:
        """A copy with the uncertainty that a new process starts with."""
        evidence = dict(zip(self.widths, self._evidence.tolist(), strict=True))
        return CostTable(self.base, self.growth, evidence, self.prompt_share, self.change)

    def for_a_draft(self, can_pad: bool) -> CostTable:
        """Every width, since its rounding does not matter.

        A round's first step has one row or two. Where a change of width costs more than a row, every step has two.
        """
        seconds = self.seconds(0)
        pads = can_pad and bool(self.change) and sum(self.change) > STEPS_PER_CHANGE * (seconds[1] - seconds[0])
        widths = range(1 + pads, self.widths[-1] + 1)
        base = dict(zip(widths, np.interp(widths, self.widths, seconds).tolist(), strict=True))
        return CostTable(base, self.growth, change=self.change)

    def seconds(self, context: int) -> list[float]:
        """The cost of each of `widths` after `context` tokens."""
        for_all, per_doubling = self._state[-2:] * math.log1p(context / CONTEXT_SCALE)
        costs: list[float] = np.exp(self._state[:-2] + for_all + per_doubling * self._doublings).tolist()
        return costs

    def cheapest(self, context: int, surcharges: Mapping[int, float] | None = None) -> list[tuple[float, int]]:
        """At index n, the cost and the width of the cheapest pass that holds n rows."""
        exact = dict(zip(self.widths, self.seconds(context), strict=True))
        for width, seconds in (surcharges or {}).items():
            exact[width] += seconds
        best, options = (math.inf, 0), []
        for rows in range(self.widths[-1], -1, -1):
            best = min(best, (exact.get(rows, math.inf), rows))
            options.append(best)
        return options[::-1]

    def prompt_seconds(self, tokens: int, length: int) -> float:
        """Reading the last `tokens` of a prompt of this length, in wider passes than these and without logits."""
        return self.prompt_share * tokens * self.seconds(max(0, length - tokens // 2))[-1] / self.widths[-1]

    def observe_prompt(self, tokens: int, length: int, seconds: float) -> None:
        if tokens >= MIN_TIMED_PROMPT:
            error = seconds / self.prompt_seconds(tokens, length)
            # Noise only ever slows a pass, so a slow prompt is half believed.
            self.prompt_share = float(np.clip(self.prompt_share * min(error, math.sqrt(error)), *PROMPT_SHARE_RANGE))

    def observe(self, width: int, context: int, seconds: float) -> None:
        index, depth = self.widths.index(width), math.log1p(context / CONTEXT_SCALE)
        self._covariance += self._drift
        terms = np.zeros_like(self._state)
        terms[index], terms[-2], terms[-1] = 1, depth, depth * self._doublings[index]
        error = math.log(max(seconds, 1e-9)) - terms @ self._state
        limit = SURPRISE * math.sqrt(terms @ self._covariance @ terms + TIMING_NOISE**2)
        self._slow_streak[width] = self._slow_streak[width] + 1 if error > limit else 0
        if error < -limit or self._slow_streak[width] >= SLOW_PASSES_BELIEVED:
            # Noise only ever slows a pass, so one fast pass, or several slow ones, prove the table wrong:
            # at this width alone if nothing backed it, and mostly as a whole if something did.
            own_share = 1 / (1 + self._evidence[index]) ** 2 if self._evidence.any() else 1 / 4
            self._covariance += error**2 * (1 - own_share) * self._level
            self._covariance[index, index] += error**2 * own_share
            if error < 0 and self.is_untimed(width):  # What slowed the probe there may have slowed it elsewhere.
                untimed = np.pad(self._evidence < MIN_EVIDENCE, (0, 2))
                self._covariance += error**2 * np.outer(untimed, untimed)
        else:
            error = min(error, limit)
        if not self._slow_streak[width]:
            self._evidence[index] = min(MAX_EVIDENCE, self._evidence[index] + 1)

        gain = self._covariance @ terms
        variance = terms @ gain + TIMING_NOISE**2
        self._state += gain * (error / variance)
        self._state[-2:] = self._state[-2:].clip(LEAST_GROWTH, MOST_GROWTH)
        self._covariance -= np.outer(gain, gain / variance)
