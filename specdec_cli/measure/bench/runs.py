"""One timed answer, and how specdec's own arms produce one."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import NamedTuple, Protocol

from specdec_cli.engine import Engine, Request
from specdec_cli.measure.bench.arms import Arm
from specdec_cli.reporting import CheckingReporter, Reporter


class Job(NamedTuple):
    prompt: str
    max_tokens: int
    seed: int
    learn: bool = False  # Whether its timings correct the costs that later runs start from.


@dataclass
class Run:
    token_ids: list[int]
    decode_seconds: float
    first_token_seconds: float
    job_seconds: float
    drafted: int
    accepted: int
    target_passes: int
    # By depth in a draft: the rounds in which every guess before it was accepted, and those in which it was too.
    reached: Counter[int] = field(default_factory=Counter)
    passed: Counter[int] = field(default_factory=Counter)
    notices: tuple[str, ...] = ()

    @property
    def tokens_per_second(self) -> float | None:
        decoded = len(self.token_ids) - 1  # The first token comes from the prompt's pass.
        return decoded / self.decode_seconds if decoded > 0 and self.decode_seconds > 0 else None


class Runner(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, job: Job) -> Run: ...


@dataclass
class EngineRunner:
    engine: Engine
    arm: Arm
    check: Callable[[], None]  # Raises when the time is up.
    reuse_limit: int | None = None

    @property
    def name(self) -> str:
        return self.arm.name

    def request(self, job: Job) -> Request:
        return Request.of_text(replace(self.arm.settings, max_tokens=job.max_tokens, seed=job.seed), job.prompt)

    def run(self, job: Job) -> Run:
        run, started = Run([], 0, 0, 0, 0, 0, 0), perf_counter()
        reporter = CheckingReporter(Reporter(), self.check)
        for piece in self.engine.run(self.request(job), reporter, job.learn, self.reuse_limit):
            run.first_token_seconds = run.first_token_seconds or perf_counter() - started
            run.token_ids += piece.token_ids
            run.passed.update(range(1, len(piece.token_ids)))
            run.reached.update(range(1, min(piece.draft_depth, len(piece.token_ids) - bool(piece.finish_reason)) + 1))
            self.check()
        run.job_seconds, stats = perf_counter() - started, piece.stats
        run.decode_seconds, run.target_passes = stats.decode_seconds, stats.target_passes
        run.drafted, run.accepted, run.notices = stats.drafted, stats.accepted, stats.notices
        return run
