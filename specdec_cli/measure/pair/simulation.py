"""Replays a recorded answer through the real loop and strategies, with a cost table in place of each model.

The text does not depend on the strategy, so one recording serves them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from specdec_cli.config.options import Settings
from specdec_cli.decoding.acceptance import MatchRule
from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.loop import Decoder
from specdec_cli.decoding.model import MAX_WIDTH, Logits, known_tokens
from specdec_cli.decoding.sampler import Sampler
from specdec_cli.decoding.stats import Stats
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.decoding.tree import Distribution, History
from specdec_cli.drafting.draft_model import DraftModel
from specdec_cli.drafting.sources import Sources
from specdec_cli.drafting.strategies import STRATEGY_BUILDERS
from specdec_cli.reporting import Advance
from specdec_cli.text.answer import Answer


@dataclass(frozen=True)
class Recording:
    prompt: Sequence[int]
    answer: Sequence[int]
    end_token: int | None  # The answer's last, if the model ended it.
    forecasts: Sequence[Distribution] = ()  # The draft's, for each token of the answer.
    prediction: Sequence[int] = ()

    def piece(self, token: int) -> bytes:
        return b""

    def spelling(self, token: int) -> str:
        return ""

    def is_end(self, token: int) -> bool:
        return token == self.end_token

    @property
    def agreements(self) -> list[bool]:
        return [bool(ranked.tokens[0] == token) for ranked, token in zip(self.forecasts, self.answer, strict=True)]


class Machine(NamedTuple):
    """How one model runs."""

    costs: CostTable
    max_leaves: int = MAX_WIDTH
    replays_on_rejection: bool = False
    believed: CostTable | None = None  # Corrected in place. By default the planner starts with a copy of the truth.


def record_forecasts(
    draft: TimedModel, sampler: Sampler, recording: Recording, shared_vocabulary: int
) -> list[Distribution]:
    """What the draft would guess at each token of the answer, given the true text before it."""
    text = [*recording.prompt, *recording.answer]
    known = known_tokens(text, draft.model.vocabulary_size)
    forecasts: list[Distribution] = []
    logits = draft.prefill(known[: len(recording.prompt)], "Reading the prompt (draft)")[None]
    while True:
        for row in logits:
            history = History(text, len(recording.prompt) + len(forecasts))
            forecasts.append(sampler.forecast(row[:shared_vocabulary], history, shared_noise=True))
        if len(forecasts) == len(recording.answer):
            return forecasts
        # The first few go one by one, as draft steps do, so that their cost is measured live.
        unread = known[draft.model.length : -1]
        _, logits = draft.catch_up(unread[: 1 + len(forecasts) % 2] if len(forecasts) < 8 else unread, MAX_WIDTH)


def simulate(
    recording: Recording,
    settings: Settings,
    target: Machine,
    draft: Machine | None,
    slowdown: Callable[[], float] = lambda: 1.0,
) -> Stats:
    """`slowdown` gives a factor for each pass, to try the planner under noise."""
    stats, clock, rule = Stats(), _Clock(), MatchRule(_RecordedSampler(recording=recording))

    def timed(machine: Machine) -> TimedModel:
        model = _CostedModel(machine, clock, slowdown)
        return TimedModel(model, machine.believed or machine.costs.as_stored(), stats, lambda: clock.now)

    timed_target = timed(target)
    draft_model = DraftModel(timed(draft), rule, recording.prompt, 1) if draft else None
    sources = Sources(recording.prompt, recording.is_end, draft_model, prediction=recording.prediction)
    strategy = STRATEGY_BUILDERS[settings.method](settings, sources, timed_target)
    answer = Answer(recording, (), None if recording.end_token is not None else len(recording.answer), _UNLIMITED)
    for _ in Decoder(timed_target, strategy, rule, answer, settings.draft_max).run(recording.prompt):
        pass
    stats.draft_passes = draft_model.passes if draft_model else 0
    return stats


_UNLIMITED = 2**30


@dataclass
class _Clock:
    now: float = 0.0


@dataclass(frozen=True)
class _RecordedSampler(Sampler):
    recording: Recording = field(kw_only=True)

    def pick(self, logits: Logits, history: History) -> int:
        return self.recording.answer[history.position - len(self.recording.prompt)]

    def forecast(self, logits: Logits, history: History, shared_noise: bool) -> Distribution:
        """Below a wrong guess nothing was recorded. There only the draft's confidence matters, and any will do."""
        forecasts = self.recording.forecasts
        return forecasts[min(history.position - len(self.recording.prompt), len(forecasts) - 1)]


class _CostedModel:
    vocabulary_size = context_limit = _UNLIMITED

    def __init__(self, machine: Machine, clock: _Clock, slowdown: Callable[[], float]) -> None:
        self.max_leaves = machine.max_leaves
        self.replays_on_rejection = machine.replays_on_rejection
        self.length = 0
        self._costs = machine.costs
        self._clock = clock
        self._slowdown = slowdown
        self._pass_ends = [0]
        self._width, self._unpaid_change = 0, list[float]()

    def unread(self, prompt: Sequence[int]) -> int:
        return len(prompt)

    def prefill(self, prompt: Sequence[int], advance: Advance) -> Logits:
        self.length = len(prompt)
        self._clock.now += len(prompt) * self._costs.seconds(len(prompt) // 2)[-1] / self._costs.widths[-1]
        return np.zeros(1, np.float32)

    def extend(self, tokens: Sequence[int], parents: Sequence[int], width: int, outputs: int) -> Logits:
        self._clock.now += self._costs.seconds(self.length)[self._costs.widths.index(width)] * self._slowdown()
        if width != self._width:
            self._width, self._unpaid_change = width, list(self._costs.change)
        self._clock.now += self._unpaid_change.pop(0) if self._unpaid_change else 0
        self._pass_ends.append(self._pass_ends[-1] + width)
        return np.zeros((outputs, 1), np.float32)

    def commit(self, path: Sequence[int]) -> None:
        whole_passes = max(end for end in self._pass_ends if end <= len(path))
        self.length += whole_passes if self.replays_on_rejection else len(path)
        self._pass_ends = [0]
