"""Runs every arm on every prompt, interleaved, until the work or the time budget ends."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import product
from math import inf
from pathlib import Path
from time import monotonic
from typing import Literal, NamedTuple

from specdec_cli.engine import Engine
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.measure.bench import peer
from specdec_cli.measure.bench.arms import BASELINE, Arm, with_baseline
from specdec_cli.measure.bench.runs import EngineRunner, Job, Run, Runner
from specdec_cli.measure.bench.suite import Case, filler
from specdec_cli.reporting import CheckingReporter, Reporter

USUAL_TOKENS, FEWEST_TOKENS = 96, 24
PROMPTS_WORTH_SHORTER_ANSWERS = 6
WARM_UP = "Repeat this twice: The quick grey heron waits by the cold river, and the fish swim slowly past its feet."
WARM_UP_TOKENS = 24
WARM_UP_SHARE = 0.1  # Of the budget.


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Plan:
    arms: Sequence[Arm]
    cases: Sequence[Case]
    seconds: float
    repeats: int
    depth: int = 0  # Tokens of filler before each prompt.
    server: Path | None = None
    server_arguments: Sequence[str] = ()
    weighs_fast_math: bool = True


class Heat(NamedTuple):
    """Every arm's run on one prompt. Only whole heats count, so that all arms meet the same prompts and noise."""

    case: Case
    runs: dict[str, Run]


@dataclass
class Outcome:
    arms: Sequence[Arm] = ()
    heats: list[Heat] = field(default_factory=list)
    max_tokens: int = 0
    ended_by: Literal["completion", "time", "interrupt", "error"] = "completion"
    error: SpecdecError | None = None
    seconds: float = 0.0
    notices: list[str] = field(default_factory=list)


class Race:
    def __init__(self, engine: Engine, plan: Plan, reporter: Reporter) -> None:
        self._engine = engine
        self._plan = plan
        self._reporter = reporter
        self._silent = CheckingReporter(Reporter(), self._check)
        self._deadline = inf
        self._filler = ""
        self._notices: dict[str, None] = {}

    def run(self) -> Outcome:
        outcome, started = Outcome(), monotonic()
        self._deadline = started + self._plan.seconds
        try:
            with ExitStack() as peers:
                outcome.arms = self._arms()
                runners = self._runners(outcome.arms, peers)
                outcome.max_tokens = self._warm_up(runners)
                for heat in self._heats(runners, outcome.max_tokens):
                    outcome.heats.append(heat)
        except OutOfTime:
            outcome.ended_by = "time"
        except KeyboardInterrupt:
            if not outcome.heats:
                raise
            outcome.ended_by = "interrupt"
        except SpecdecError as error:
            if not outcome.heats:
                raise
            outcome.ended_by, outcome.error = "error", error
        if not outcome.heats and outcome.ended_by == "time":
            raise SpecdecError(
                f"No prompt was finished by every arm in {self._plan.seconds:g} s. Raise --time, or lower -n."
            )
        if not outcome.heats:
            raise SpecdecError("Every answer ended at its first token, so there was nothing to time. Raise -n.")
        outcome.seconds, outcome.notices = monotonic() - started, list(self._notices)
        return outcome

    def _check(self) -> None:
        if monotonic() >= self._deadline:
            raise OutOfTime

    def _arms(self) -> list[Arm]:
        engine, plan = self._engine, self._plan
        calibration = engine.calibration(plan.arms[0].settings, self._silent)
        widths = calibration.costs.widths
        arms = with_baseline(plan.arms, pads_single_rows=widths[0] > 1)
        if plan.weighs_fast_math and widths[-1] < engine.target.model.max_width:
            arms += [arm.with_fast_math() for arm in arms if arm.settings.method == "auto"][:1]
        for arm in arms:
            self._engine.get_ready(arm.settings, self._silent)
        return arms

    def _runners(self, arms: Sequence[Arm], peers: ExitStack) -> list[Runner]:
        engine, plan = self._engine, self._plan
        runners = [EngineRunner(engine, arm, self._check, plan.depth or None) for arm in arms]
        if plan.depth:
            tokens_per_sentence = len(engine.target.weights.vocabulary.tokenize(filler(50))) / 50
            self._filler = f"{filler(max(1, round(plan.depth / tokens_per_sentence)))}\n\nSet that log aside.\n\n"
        context = max(self._prompt_tokens(runners[0], case) for case in plan.cases)
        if not plan.server:
            return [*runners]
        context += max(arms[0].settings.max_tokens or 0, USUAL_TOKENS) + len(WARM_UP)
        draft = next((draft for arm in arms for draft in engine.drafts_for(arm.settings)), None)
        course = peer.Course(runners[0], draft, context, bool(plan.depth), self._seconds_left)
        started = peer.start_peers(plan.server, plan.server_arguments, course)
        return [*runners, *map(peers.enter_context, started)]

    def _seconds_left(self) -> float:
        return self._deadline - monotonic()

    def _prompt_tokens(self, baseline: EngineRunner, case: Case) -> int:
        try:
            return len(self._engine.prepare(baseline.request(Job(self._filler + case.prompt, 1, 0))).prompt.tokens)
        except SpecdecError as error:
            depth = f", after --depth {self._plan.depth}" if self._plan.depth else ""
            raise UsageError(f"The prompt on line {case.line}{depth}: {error}") from None

    def _warm_up(self, runners: Sequence[Runner]) -> int:
        """Costs are learned here, as earlier use would have, and frozen after. Returns how long the answers may be."""
        engine, plan = self._engine, self._plan
        one_row = engine.calibration(plan.arms[0].settings).costs.seconds(plan.depth)[0]
        tokens = max(2, min(WARM_UP_TOKENS, int(WARM_UP_SHARE * plan.seconds / len(runners) / one_row)))
        runs = []
        with self._reporter.task("Warming up", len(runners)) as advance:
            for runner in runners:
                runs.append(runner.run(Job(self._filler + WARM_UP, tokens, 0, learn=True)))
                advance(1)
        self._notices = {notice: None for run in runs for notice in run.notices}
        per_token = sum(1 / (run.tokens_per_second or 1 / one_row) for run in runs)
        # A third of the time is left for the prompts.
        per_heat = 2 / 3 * self._seconds_left() / min(len(plan.cases), PROMPTS_WORTH_SHORTER_ANSWERS)
        return plan.arms[0].settings.max_tokens or max(FEWEST_TOKENS, min(USUAL_TOKENS, int(per_heat / per_token)))

    def _heats(self, runners: Sequence[Runner], max_tokens: int) -> Iterator[Heat]:
        plan, seed = self._plan, self._plan.arms[0].settings.seed or 0
        total, budget, shown = plan.repeats * len(plan.cases) * len(runners), self._seconds_left(), 0.0
        with self._reporter.task("Measuring", 1) as advance:
            for index, (_, case) in enumerate(product(range(plan.repeats), plan.cases)):
                # Each arm gets every place in the order, and neighbours on both sides.
                turn = index // 2 % len(runners)
                order, runs = [*runners[turn:], *runners[:turn]][:: -1 if index % 2 else 1], {}
                for runner in order:
                    runs[runner.name] = runner.run(Job(self._filler + case.prompt, max_tokens, seed))
                    done = max((index * len(runners) + len(runs)) / total, 1 - self._seconds_left() / budget)
                    advance(done - shown)
                    shown = done
                if runs[BASELINE].tokens_per_second:
                    yield Heat(case, {runner.name: runs[runner.name] for runner in runners})
