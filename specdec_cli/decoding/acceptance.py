"""The rules that decide which guess, if any, the target accepts at one position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from specdec_cli.decoding import noise
from specdec_cli.decoding.model import Logits
from specdec_cli.decoding.sampler import NothingAllowedError, Sampler
from specdec_cli.decoding.tree import Distribution, History, Node


class Verdict(NamedTuple):
    token: int
    guess: Node | None = None  # None when the token is the target's own.
    relaxed: bool = False  # The exact rule would have refused the guess.


class Proposal(NamedTuple):
    """What a draft model offers at one position."""

    ranked: Distribution  # Its likeliest few tokens, best first.
    token: int  # The guess for a chain.
    chance: float
    drawn_from: Distribution | None = None


def _best_ranked(ranked: Distribution) -> Proposal:
    return Proposal(ranked, int(ranked.tokens[0]), float(ranked.probs[0]))


@dataclass(frozen=True)
class MatchRule:
    """Accept the guess that equals the target's token, so the text never depends on the draft."""

    sampler: Sampler

    def propose(self, draft_logits: Logits, history: History) -> Proposal:
        try:
            return self._propose(self.sampler, draft_logits, history)
        except NothingAllowedError:
            # The draft may lack a token that the target has, such as its end token. That only makes a wrong guess.
            return self._propose(replace(self.sampler, guide=None), draft_logits, history)

    def _propose(self, sampler: Sampler, draft_logits: Logits, history: History) -> Proposal:
        return _best_ranked(sampler.forecast(draft_logits, history, shared_noise=True))

    def judge(self, target_logits: Logits, history: History, guesses: Sequence[Node]) -> Verdict:
        token = self.sampler.pick(target_logits, history)
        return Verdict(token, next((guess for guess in guesses if guess.token == token), None))


@dataclass(frozen=True)
class RelaxedRule(MatchRule):
    """Also accept a draft model's guess that the target finds at least `threshold` times as likely as its best."""

    threshold: float

    def judge(self, target_logits: Logits, history: History, guesses: Sequence[Node]) -> Verdict:
        exact = super().judge(target_logits, history, guesses)
        # A lookup guess is never relaxed: accepting repeats because they are repeats makes the text loop.
        drafted = [guess for guess in guesses if guess.source == "draft"]
        if exact.guess is not None or not drafted:
            return exact
        sampler = self.sampler
        if sampler.temp == 0:  # Greedy decoding gives all the mass to one token, so go by the model's own odds.
            sampler = replace(sampler, temp=1, top_k=0, top_p=1, min_p=self.threshold)
        target = sampler.distribution(target_logits, history)
        best = max(drafted, key=lambda guess: target.probability(guess.token))
        if target.probability(best.token) >= self.threshold * target.probs.max():
            return Verdict(best.token, best, relaxed=True)
        return exact


@dataclass(frozen=True)
class RejectionRule(MatchRule):
    """Accept with probability min(1, target / draft), or else sample the residual. Keeps the target's distribution."""

    def _propose(self, sampler: Sampler, draft_logits: Logits, history: History) -> Proposal:
        ranked = sampler.forecast(draft_logits, history, shared_noise=False)
        if sampler.temp == 0:
            return _best_ranked(ranked)
        draft = sampler.distribution(draft_logits, history)
        token = self._draw(draft, "draft", history)
        return Proposal(ranked, token, draft.probability(token), draft)

    def judge(self, target_logits: Logits, history: History, guesses: Sequence[Node]) -> Verdict:
        target = self.sampler.distribution(target_logits, history)
        tests = noise.uniform(self.sampler.seed, "test", history.position, np.arange(len(guesses)))
        for guess, test in zip(guesses, tests, strict=True):
            draft = guess.drawn_from or Distribution(np.array([guess.token]), np.ones(1))
            if test * draft.probability(guess.token) < target.probability(guess.token):
                return Verdict(guess.token, guess)
            target = residual(target, draft)  # A sibling is judged against what the rejection left.
        return Verdict(self._draw(target, "residual", history))

    def _draw(self, distribution: Distribution, purpose: noise.Purpose, history: History) -> int:
        tokens, probs = distribution
        return int(
            tokens[(probs * np.exp(noise.gumbel(self.sampler.seed, purpose, history.position, tokens))).argmax()]
        )


def residual(target: Distribution, draft: Distribution) -> Distribution:
    """max(0, target - draft), normalised."""
    _, in_target, in_draft = np.intersect1d(target.tokens, draft.tokens, assume_unique=True, return_indices=True)
    probs = target.probs.copy()
    probs[in_target] = np.maximum(0, probs[in_target] - draft.probs[in_draft])
    # Equal distributions leave nothing, and only rounding can reject a guess then.
    return Distribution(target.tokens, probs / probs.sum()) if probs.any() else target
