"""Turns what the draft sources say into chances of acceptance, and learns from each token of the text."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_cli.decoding.tree import Distribution, Source
from specdec_cli.drafting.lookup import COPYING, Match
from specdec_cli.drafting.track_record import TrackRecord

MAX_LOGIT = 6.0
DRIFT = 0.004  # The share of the prior variance that comes back with each token: a text changes as it goes.
RUNNERS_UP = 3
# The draft's logits at the start of a run. They are hopeful, since a draft that never starts is never judged.
TYPICAL_LOGITS = (0.3, -0.8, 1.5, 0.0, 6.0, 3.0, 6.0, 6.0, 5.0, 6.0)
RECENT_TOKENS = 64
FIRST_LOST, LOST_RANGE = -4.0, (-9.0, 2.5)
RIGHT_WHEN_LOST = 0.05
MOST_EXPECTED = 0.85  # Even a good draft is sometimes sure and wrong.
# For each feature, a first weight and its standard deviation. `python -m tools.fit` gives the weights.
PRIORS = {
    "forced": ((2.5, 1.0), (-1.5, 1.0)),
    "match": (
        (0.1, 0.3),  # The intercept.
        (0.45, 0.15),  # The log of the match's length.
        (-0.7, 0.2),  # Whether that length is 1.
        (2.4, 0.4),  # The hit rate of recent matches.
        (1.4, 0.2),  # The log of the number of places that agree,
        (-1.2, 0.2),  # and of those that disagree.
        (0.0, 0.3),  # Whether it resumes a copy.
        (-0.2, 0.3),  # Whether it is in the answer.
        (1.5, 0.6),  # Whether it carries on in the prediction.
    ),
    "draft": ((0.3, 0.4), (1.1, 0.15)),
    "agreed": ((0.2, 0.3), (1.0, 0.1), (0.25, 0.1)),
    "disputed": ((-0.05, 0.3), (0.95, 0.1), (-0.05, 0.1)),
    "overruled match": ((0.7, 0.4), (0.3, 0.15), (1.1, 0.15)),
    "runner-up": ((0.2, 0.4), (0.9, 0.15)),
}
FIRST_RECORD = TrackRecord(
    {name: [weight for weight, _ in prior] for name, prior in PRIORS.items() if name not in ("forced", "match")},
    sorted(TYPICAL_LOGITS),
    FIRST_LOST,
)
RECORD_WEIGHT_TOKENS = 256  # A run of this many counts for as much as the record before it.
FORGOTTEN = 0.1  # Of the record, in a run that never asks the draft: a poor record must not keep it idle for good.


class Evidence(NamedTuple):
    """What each source says about one position."""

    match: Match | None = None
    ranked: Distribution | None = None  # The draft model's likeliest tokens.
    forced: Sequence[int] = ()  # By the grammar, from this position on.


class Guess(NamedTuple):
    token: int
    chance: float
    source: Source


class OnlineLogistic:
    """Logistic regression with a Gaussian belief about its weights: it learns fast where it has seen little."""

    def __init__(self, *priors: tuple[float, float]) -> None:
        self.weights = [weight for weight, _ in priors]
        self._prior_covariance = np.diag([stddev**2 for _, stddev in priors])
        self._covariance = self._prior_covariance.copy()

    def logit(self, features: Sequence[float]) -> float:
        return sum(weight * feature for weight, feature in zip(self.weights, features, strict=True))

    def learn(self, features: Sequence[float], happened: bool) -> None:
        chance = _sigmoid(self.logit(features))
        self._covariance += DRIFT * (self._prior_covariance - self._covariance)
        direction = self._covariance @ features
        # A floor under the curvature keeps one surprise from throwing the weights far.
        curvature = max(chance * (1 - chance), abs(happened - chance) / 4)
        shrink = 1 / (1 + curvature * (direction @ features))
        self.weights = (self.weights + direction * (shrink * (happened - chance))).tolist()
        self._covariance -= np.outer(direction, direction * (curvature * shrink))


class _Question(NamedTuple):
    """Is it this token, given that it is none of those asked about before?"""

    token: int
    source: Source
    model: OnlineLogistic
    features: Sequence[float]


class Chances:
    def __init__(self, record: TrackRecord = FIRST_RECORD) -> None:
        self._record = record
        self.models = models = {name: OnlineLogistic(*prior) for name, prior in PRIORS.items()}
        for name, weights in record.weights.items():
            models[name].weights = weights
        self._forced, self._match, self._draft = models["forced"], models["match"], models["draft"]
        self._agreed, self._disputed = models["agreed"], models["disputed"]
        self._overruled_match, self._runner_up = models["overruled match"], models["runner-up"]
        self._lost = record.lost  # The log-odds that the draft is of no use on this text.
        self._judged = 0  # Tokens that the draft was judged on.
        self._hit_rate = 0.4  # Of recent matches.
        self._recent: deque[tuple[float, float | None, bool]] = deque(maxlen=RECENT_TOKENS)
        ranks = np.argsort(TYPICAL_LOGITS, kind="stable").argsort()
        self._recent.extend((record.logits[rank], None, False) for rank in ranks)
        self._recent_runs: NDArray[np.float64] | None = None

    @property
    def draft_is_proven(self) -> bool:
        return self._lost < FIRST_LOST

    def updated_record(self) -> TrackRecord:
        if not self._judged:
            return self._record.towards(FIRST_RECORD, FORGOTTEN)
        count = len(TYPICAL_LOGITS)
        logits = np.quantile([logit for logit, _, _ in self._recent], (np.arange(count) + 0.5) / count).tolist()
        weights = {name: self.models[name].weights for name in self._record.weights}
        # A draft that was lost on one text gets a fair trial on the next.
        this_run = TrackRecord(weights, logits, min(self._lost, FIRST_LOST))
        return self._record.towards(this_run, self._judged / (self._judged + RECORD_WEIGHT_TOKENS))

    def guesses(self, evidence: Evidence) -> list[Guess]:
        """Likeliest first. The chances add up to less than one."""
        guesses, left = [], 1.0
        if self._lost > 0:
            evidence = evidence._replace(ranked=None)
        for token, source, model, features in self._questions(evidence):
            chance = left * _sigmoid(model.logit(features)) * (self._trust if source == "draft" else 1)
            guesses.append(Guess(token, chance, source))
            left -= chance
        return sorted(guesses, key=lambda guess: -guess.chance)

    def learn(self, evidence: Evidence, token: int) -> None:
        match, ranked, _ = evidence
        if ranked is not None:
            self.learn_of_draft(evidence, token)
        elif evidence.forced:
            self._learn(self._questions(evidence), token)
        if match:
            self._match.learn(self._match_features(match), match.token == token)
            self._hit_rate += ((match.token == token) - self._hit_rate) / 8

    def learn_of_draft(self, evidence: Evidence, token: int) -> None:
        """Also for a token whose match has been learned from already."""
        match, ranked, _ = evidence
        assert ranked is not None
        questions = self._questions(evidence)
        logit, top = _logit(ranked.probs[0]), int(ranked.tokens[0])
        match_logit = self._match.logit(self._match_features(match)) if match else None
        self._recent.append((logit, match_logit, match is not None and match.token == top))
        self._recent_runs = None
        self._judged += 1
        if self._judged % 2 and self._judged < 2 * len(TYPICAL_LOGITS):
            self._recent.popleft()  # A typical logit makes way for two real ones.
        expected = min(MOST_EXPECTED, _sigmoid(self._draft.logit((1, logit))))
        lost = self._lost + math.log(
            RIGHT_WHEN_LOST / expected if top == token else (1 - RIGHT_WHEN_LOST) / (1 - expected)
        )
        self._lost = max(LOST_RANGE[0], min(LOST_RANGE[1], lost))
        if self._lost > 0:  # The calibration is kept for when the draft recovers.
            return
        self._learn(questions, token)
        if match:
            self._draft.learn((1, logit), top == token)

    def recent_draft_runs(self, length: int) -> NDArray[np.float64]:
        """Each row holds the chances of the draft's best guess at consecutive recent tokens, by what is known now."""
        if self._recent_runs is None:
            logit, match_logit, agrees = np.array(self._recent, np.float64).T
            alone = self._draft.weights[0] + self._draft.weights[1] * logit
            features = np.stack([np.ones_like(alone), alone, match_logit])
            with_match = np.where(agrees, self._agreed.weights @ features, self._disputed.weights @ features)
            chances = self._trust / (1 + np.exp(-np.where(np.isnan(match_logit), alone, with_match)))
            self._recent_runs = chances.take(np.add.outer(np.arange(len(chances)), np.arange(length)), mode="wrap")
        return self._recent_runs

    @property
    def _trust(self) -> float:
        """A few confident misses in a row end it sooner than any regression could, and a hit or two restore it."""
        return _sigmoid(-self._lost)

    def _learn(self, questions: Sequence[_Question], token: int) -> None:
        for question in questions:
            question.model.learn(question.features, question.token == token)
            if question.token == token:
                return

    def _questions(self, evidence: Evidence) -> list[_Question]:
        match, ranked, forced = evidence
        if ranked is None and forced:
            # The last forced token may be merged with whatever the model writes next.
            return [_Question(forced[0], "grammar", self._forced, (1, len(forced) == 1))]
        if ranked is None:
            return [_Question(match.token, "lookup", self._match, self._match_features(match))] if match else []
        tokens, probs = ranked.tokens.tolist(), ranked.probs.tolist()
        match_logit = self._match.logit(self._match_features(match)) if match else None
        agrees = match is not None and match.token == tokens[0]
        questions = [_Question(tokens[0], "draft", *self._top_question(_logit(probs[0]), match_logit, agrees))]
        left = max(1 - probs[0], 1e-6)
        if match and match_logit is not None and not agrees:
            share = probs[tokens.index(match.token)] / left if match.token in tokens else 0.01
            questions.append(_Question(match.token, "lookup", self._overruled_match, (1, match_logit, _logit(share))))
        for token, prob in zip(tokens[1 : 1 + RUNNERS_UP], probs[1:], strict=False):
            if match is None or token != match.token:
                questions.append(_Question(token, "draft", self._runner_up, (1, _logit(prob / left))))
            left = max(left - prob, 1e-6)
        return questions

    def _top_question(
        self, logit: float, match_logit: float | None, agrees: bool
    ) -> tuple[OnlineLogistic, Sequence[float]]:
        if match_logit is None:
            return self._draft, (1, logit)
        # Built on the draft's own calibration, so that a useless draft is found out once and not three times.
        return self._agreed if agrees else self._disputed, (1, self._draft.logit((1, logit)), match_logit)

    def _match_features(self, match: Match) -> Sequence[float]:
        return (
            1,
            math.log(match.length),
            match.length == 1,
            self._hit_rate - 0.5,
            math.log(match.agreeing),
            math.log1p(match.disagreeing),
            match.resumes,
            match.origin == "answer",
            match.origin == "prediction" and (match.resumes or match.length >= COPYING),
        )


def _logit(probability: float) -> float:
    """Log-odds, clipped."""
    odds = max(probability, 1e-9) / max(1 - probability, 1e-9)
    return max(-MAX_LOGIT, min(MAX_LOGIT, math.log(odds)))


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max(-30.0, min(30.0, logit))))
