"""llama.cpp's sampler chain in numpy: penalties, top-k, top-p, min-p, then temperature."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from specdec_cli.decoding import noise
from specdec_cli.decoding.constraint import Constraint, Guide
from specdec_cli.decoding.model import Logits
from specdec_cli.decoding.tree import Distribution, History
from specdec_cli.errors import SpecdecError

FORECAST_TOKENS = 8
_COLUMNS = 1024
FORECAST_REACH = 9.0  # Tokens this far below the top logit hold too little mass to change a forecast.
NEGLIGIBLE_REACH = 12.0  # And a token this far below it is drawn a few times in a million.


class NothingAllowedError(SpecdecError):
    def __init__(self) -> None:
        super().__init__("The grammar allows no token that this model has. Check it for unusual characters.")


@dataclass(frozen=True)
class Sampler:
    """Stateless: a token depends only on its logits and its history. Defaults are llama.cpp's, but for `temp`."""

    temp: float = 0.0
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    suppressed: tuple[int, ...] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    guide: Guide | None = None

    def pick(self, logits: Logits, history: History) -> int:
        """The token at this position: by definition, the survivor with the highest noisy score."""
        logits, top = self._adjust(logits, history)
        if self.temp == 0:
            return top
        tokens = np.flatnonzero(logits >= self._cutoff(logits, logits[top]))
        return int(tokens[self._add_noise(logits[tokens], tokens, history).argmax()])

    def distribution(self, logits: Logits, history: History) -> Distribution:
        """The distribution that `pick` draws from."""
        logits, top = self._adjust(logits, history)
        if self.temp == 0:
            return Distribution(np.array([top]), np.ones(1))
        tokens = np.flatnonzero(logits >= self._cutoff(logits, logits[top]))
        return Distribution(tokens, _softmax(logits[tokens].astype(np.float64) / self.temp))

    def forecast(self, logits: Logits, history: History, shared_noise: bool) -> Distribution:
        """The likeliest few tokens, best first. With `shared_noise`, the first is the one that `pick` gives."""
        logits, top = self._adjust(logits, history, FORECAST_REACH / 2)
        noisy = shared_noise and self.temp > 0
        cutoff = self._cutoff(logits, logits[top]) if noisy else logits[top]
        tokens = np.flatnonzero(logits >= min(cutoff, logits[top] - FORECAST_REACH))
        scores = logits[tokens]
        if noisy:
            survives = scores >= cutoff
            drawn = self._add_noise(scores[survives], tokens[survives], history)
            # The target may let through what this model filtered out, so that keeps its mass, below the winner.
            scores = np.minimum(scores, drawn.max() - 0.01)
            scores[survives] = drawn
        best = np.flatnonzero(scores >= _kth_largest(scores, FORECAST_TOKENS))
        best = best[np.argsort(-scores[best], kind="stable")[:FORECAST_TOKENS]]
        return Distribution(tokens[best], _softmax(scores)[best])

    def _add_noise(self, logits: Logits, tokens: NDArray[np.intp], history: History) -> Logits:
        scores = noise.gumbel(self.seed, "text", history.position, tokens)
        scores *= self.temp
        scores += logits
        return scores

    def _adjust(self, logits: Logits, history: History, reach: float = 0.0) -> tuple[Logits, int]:
        """The logits after bias, suppression, penalties and the grammar, and the top token. The input is unchanged."""
        penalised = self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty
        if penalised or self.suppressed or self.bias:
            logits = logits.copy()
            biased = [token for token in self.bias if token < len(logits)]
            logits[biased] += [self.bias[token] for token in biased]
            logits[[token for token in self.suppressed if token < len(logits)]] = -np.inf
        if penalised:
            counts = Counter(token for token in history.last(self.repeat_last_n) if token < len(logits))
            seen = logits[list(counts)]
            seen = np.where(seen > 0, seen / self.repeat_penalty, seen * self.repeat_penalty)
            seen -= np.fromiter(counts.values(), np.float32) * self.frequency_penalty + self.presence_penalty
            logits[list(counts)] = seen
        top = int(logits.argmax())
        if not math.isfinite(logits[top]):
            raise SpecdecError("A model gave logits that are not numbers. Its file is damaged: download it again.")
        if self.guide and (constraint := self.guide.at(history)):
            return _constrain(logits, top, constraint, max(reach, self._reach))
        return logits, top

    @property
    def _reach(self) -> float:
        """How far below the best logit a token can matter. Tokens beyond min-p still weigh in top-p."""
        if self.temp == 0:
            return 0.0
        return NEGLIGIBLE_REACH / 2 - math.log(self.min_p) if self.min_p > 0 else NEGLIGIBLE_REACH * max(1, self.temp)

    def _cutoff(self, logits: Logits, top: float) -> float:
        """The lowest logit that survives. Each filter keeps everything above some logit, so none sorts tokens."""
        floor = top + math.log(self.min_p) if self.min_p > 0 else float(np.finfo(np.float32).min)
        if 0 < self.top_k < len(logits):
            logits = _largest(logits, self.top_k)
            floor = max(floor, float(logits[0]))
        return max(floor, _nucleus_cutoff(logits, top, self.top_p)) if self.top_p < 1 else floor


def _constrain(logits: Logits, top: int, constraint: Constraint, reach: float) -> tuple[Logits, int]:
    """Keep the allowed tokens within `reach` of the best one. Asking about the whole vocabulary is the last resort."""
    asked, allowed = np.inf, np.empty(0, np.intp)
    for count in (0, 64, 2048, len(logits), None):
        if len(allowed):
            floor = float(logits[allowed].max() - reach)
        elif count is None:
            raise NothingAllowedError
        else:
            floor = _kth_largest(logits, count) if count else float(logits[top] - reach)
        if floor < asked:
            tokens = np.flatnonzero(logits >= floor)
            tokens = tokens[(logits[tokens] < asked) & (logits[tokens] > -np.inf)]
            allowed, asked = np.concatenate([allowed, tokens[constraint.allows(tokens)]]), floor
    allowed = allowed[logits[allowed] >= floor]
    masked = np.full_like(logits, -np.inf)
    masked[allowed] = logits[allowed]
    return masked, int(allowed[logits[allowed].argmax()])


def _largest(values: Logits, k: int) -> Logits:
    """The k largest, the least of them first."""
    if k * 4 < _COLUMNS < len(values):
        # The k-th largest of the columns' maxima is a floor, and is far cheaper than partitioning a vocabulary.
        maxima = values[: len(values) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
        values = values[np.flatnonzero(values >= np.partition(maxima, -k)[-k])]
    return np.partition(values, -k)[-k:]


def _kth_largest(values: Logits, k: int) -> float:
    return float(_largest(values, k)[0] if k < len(values) else values.min())


def _softmax(scores: NDArray[np.floating]) -> NDArray[np.floating]:
    weights: NDArray[np.floating] = np.exp(scores - scores.max())
    weights /= weights.sum()
    return weights


def _nucleus_cutoff(logits: Logits, top: float, top_p: float) -> float:
    """The lowest logit among the fewest tokens that hold `top_p` of the mass."""
    total = float(np.exp(logits - top).sum())
    # All the tokens below this bound together weigh less than the tail that top-p drops.
    bound = min(top, top + math.log((1 - top_p) * total / len(logits)))
    for floor in (max(bound, top - 7), max(bound, top - 11), bound):  # The first nearly always holds enough.
        ranked = np.sort(logits[np.flatnonzero(logits >= floor)])[::-1]
        mass = np.exp(ranked - top).cumsum(dtype=np.float64)
        if mass[-1] >= top_p * total:
            break
    return float(ranked[min(int(mass.searchsorted(top_p * total)), len(ranked) - 1)])
