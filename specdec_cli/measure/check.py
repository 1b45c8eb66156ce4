"""Checks on the user's own model and device that rollback works, and that every strategy gives the same text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from specdec_cli.config.options import Settings
from specdec_cli.decoding.acceptance import MatchRule, Verdict
from specdec_cli.decoding.loop import Decoder, Strategy
from specdec_cli.decoding.model import Logits
from specdec_cli.decoding.sampler import Sampler
from specdec_cli.decoding.tree import Draft, History, Node, Room
from specdec_cli.drafting.strategies import Plain
from specdec_cli.engine import Engine, Request
from specdec_cli.llama.placement.probe import ROUNDING_SHARE
from specdec_cli.measure.bench.suite import filler
from specdec_cli.measure.kernel_comparison import Comparison
from specdec_cli.text.answer import Answer

TOKENS = 48
GPU_CACHE_STEP = 256  # Attention on a GPU changes with the cache's length, in steps of this many cells.
LONGEST_WINDOW = 4096
PROMPT = (
    "Repeat this, and then explain it: The tide rose, the tide fell, and the tide rose again before the ferry left."
)


class Finding(NamedTuple):
    check: str
    passed: bool
    detail: str


def check_rollback(engine: Engine, settings: Settings) -> Finding:
    """Feeds one text twice: plainly, and among wrong guesses. It runs past a sliding window and a GPU's cache step."""
    weights = engine.target.weights
    length = min(max(GPU_CACHE_STEP, min(weights.window, LONGEST_WINDOW)) + TOKENS // 2, engine.context_limit - 1)
    text = weights.vocabulary.with_bos(weights.vocabulary.tokenize(filler(length)))[:length]
    start = max(1, length - TOKENS)

    def logits_under(strategy: Strategy) -> Logits:
        rule, target = _FollowText(Sampler(), text), engine.timed_target(settings)
        for _ in Decoder(target, strategy, rule, Answer(_Endless(), (), None, length - start)).run(text[:start]):
            pass
        return np.stack(rule.logits)

    plain, drafted = logits_under(Plain()), logits_under(_PartlyWrong(text))
    difference = float(np.abs(plain - drafted).max())
    if not difference:
        return Finding("rollback", True, f"the logits of {len(plain)} tokens are the same bit for bit")
    bit_exact = engine.calibration(settings).bit_exact
    is_rounding = not bit_exact and bool((plain - drafted).std() < ROUNDING_SHARE * plain.std())
    # Other wrong guesses in passes of the same shapes round alike, so any change is a trace that they left.
    # That needs a device that repeats itself, and no experts, whose kernels depend on what the other rows wake.
    if is_rounding and not weights.header.count("expert_count"):
        other = logits_under(_PartlyWrong(text, error=2))
        is_rounding = np.array_equal(drafted, other) or not np.array_equal(drafted, logits_under(_PartlyWrong(text)))
    cause = "rounding" if is_rounding else "rejected guesses"
    return Finding("rollback", is_rounding, f"{cause} moved the logits by up to {difference:.2g}")


def check_same_text(engine: Engine, settings: Settings) -> Iterator[Finding]:
    strategies = ["auto", "lookup"]
    if engine.drafts_for(settings):  # `auto` may choose never to ask it.
        strategies += ["fixed", "tree"] if settings.model_draft else ["mtp"]
    raw = settings.raw or not engine.has_template
    for temp in (0.0, 0.8):
        texts = {}
        for strategy in ("plain", *strategies):
            variant = replace(settings, strategy=strategy, temp=temp, seed=1, max_tokens=TOKENS, raw=raw)
            rounds = list(engine.run(Request.of_text(variant, PROMPT)))
            texts[strategy] = [token for round in rounds for token in round.token_ids]
        differing = [strategy for strategy in strategies if texts[strategy] != texts["plain"]]
        detail = f"{', '.join(differing)} differed from plain" if differing else f"{', '.join(strategies)} equal plain"
        if differing and not rounds[-1].stats.bit_exact:
            detail += ", as rounding may make them when a run is not bit-exact"
        yield Finding(
            f"same text, {'sampled' if temp else 'greedy'}", not (differing and rounds[-1].stats.bit_exact), detail
        )


def check_kernels(comparison: Comparison) -> Finding:
    verdict = "as rounding may make them" if comparison.agree else "which is more than rounding"
    detail = f"specdec's logits differ from llama.cpp's by {comparison.difference:.1%} of their spread, {verdict}"
    return Finding("kernels", comparison.agree, detail)


@dataclass(frozen=True)
class _FollowText(MatchRule):
    """Makes the target write `text`, and keeps the logits that it gave on the way."""

    text: Sequence[int]
    logits: list[Logits] = field(default_factory=list)

    def judge(self, target_logits: Logits, history: History, guesses: Sequence[Node]) -> Verdict:
        self.logits.append(target_logits.copy())
        token = self.text[history.position]
        return Verdict(token, next((guess for guess in guesses if guess.token == token), None))


@dataclass
class _PartlyWrong:
    """Right guesses and then wrong ones, in ever-changing numbers, sometimes behind a wrong sibling."""

    text: Sequence[int]
    error: int = 1  # Decides which wrong tokens are guessed, and nothing else.
    rounds: int = 0

    def propose(self, text: Sequence[int], room: Room) -> Draft:
        self.rounds += 1
        truth, root = self.text[len(text) :], Node()
        tip, branches = root, room.leaves > 1 and room.guesses > 1 and self.rounds % 2 == 0
        if branches and room.depth:
            root.add(_near(truth[0], self.error), 1, "draft")
        for depth in range(min(room.depth, room.guesses - branches, 1 + self.rounds % 7)):
            tip = tip.add(truth[depth] if depth < self.rounds % 4 else _near(truth[depth], self.error + 2), 1, "draft")
        return Draft(root)


def _near(token: int, distance: int) -> int:
    return token - distance if token >= distance else token + distance


class _Endless:
    def piece(self, token: int) -> bytes:
        return b""

    def spelling(self, token: int) -> str:
        return ""

    def is_end(self, token: int) -> bool:
        return False
