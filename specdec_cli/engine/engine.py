"""Owns the loaded models, and runs one request at a time on them. It never prints."""

import time
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from specdec_cli.config.options import TREES, DraftOptions, RequestOptions, Settings
from specdec_cli.decoding.acceptance import MatchRule
from specdec_cli.decoding.loop import Decoder
from specdec_cli.decoding.model import Logits
from specdec_cli.decoding.sampler import Sampler
from specdec_cli.decoding.stats import Stats
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.drafting.chances import FIRST_RECORD
from specdec_cli.drafting.drafter import Drafter, Drafting, LoadedDraft
from specdec_cli.drafting.sources import Sources
from specdec_cli.drafting.strategies import STRATEGY_BUILDERS, guesses_asked
from specdec_cli.engine.endings import why_incomplete, why_invalid
from specdec_cli.engine.loader import Loader, Reuse
from specdec_cli.engine.logprobs import logprob_of
from specdec_cli.engine.pair_records import PairRecords
from specdec_cli.engine.prediction import count_matches, predicted_tokens
from specdec_cli.engine.prompting import Prompt, Prompter
from specdec_cli.engine.request import Request
from specdec_cli.engine.result import Logprob, Piece, Result
from specdec_cli.llama.loaded import LoadedModel, RunContext
from specdec_cli.llama.placement.probe import Calibration
from specdec_cli.reporting import Reporter
from specdec_cli.text.answer import Answer
from specdec_cli.text.sandbox import SANDBOX
from specdec_cli.text.tools.reader import CallReader


class Job(NamedTuple):
    """A request that has been checked and tokenized. It can run once."""

    request: Request
    drafting: DraftOptions
    prompt: Prompt
    rule: MatchRule


class Engine:
    def __init__(self, variants: Sequence[Settings], reporter: Reporter, reuse: Reuse = "nothing") -> None:
        """The first variant says how the models load. A request may draft as any of them does."""
        for settings in variants:
            settings.check_combination()
        self._settings = variants[0]
        self._reporter = reporter
        self._reuse = reuse
        self._records = PairRecords()
        self._notices: list[str] = []  # Those that no run has reported yet,
        self._load_seconds = 0.0  # and likewise.
        started = time.perf_counter()
        if not self._settings.raw:
            SANDBOX.start()
        self._loader = Loader(variants, reuse, reporter, self._notices.append)
        self.target: LoadedModel = self._loader.target
        self.context_limit: int = self._loader.context_limit
        try:
            self._prompter = Prompter(self.target.weights, self._settings, self.context_limit)
        except BaseException:
            self._loader.close()
            raise
        self._load_seconds = time.perf_counter() - started

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._prompter.close()
        self._loader.close()
        self._records.save()

    @property
    def has_template(self) -> bool:
        return self._prompter.has_template

    def drafts_for(self, drafting: DraftOptions) -> list[LoadedDraft]:
        """The draft, if there is one, and then the draft's own draft."""
        return self._loader.drafts_for(drafting)

    def sampler(self, options: RequestOptions) -> Sampler:
        return self._prompter.sampler(options)

    def calibration(self, drafting: DraftOptions, reporter: Reporter | None = None) -> Calibration:
        return self.target.calibration(_target_role(drafting), reporter or self._reporter)

    def timed_target(self, drafting: DraftOptions) -> TimedModel:
        """For a caller that runs the loop itself."""
        return self.target.start_run(_target_role(drafting), RunContext(Stats(), self._reporter))

    def check(self, request: Request) -> None:
        """Raise now what would fail for every prompt, whatever its messages."""
        self._prompter.check(request)

    def get_ready(self, drafting: DraftOptions | None = None, reporter: Reporter | None = None) -> None:
        """Probe now whatever a run would."""
        started, drafting = time.perf_counter(), drafting or self._settings
        self.calibration(drafting, reporter)
        for draft in self.drafts_for(drafting):
            draft.get_ready(reporter or self._reporter)
        self._load_seconds += time.perf_counter() - started

    def prepare(self, request: Request) -> Job:
        """It runs no model, so one thread may call it while another runs a job."""
        drafting = request.drafting or self._settings
        drafting.check_drafting()
        prompt = self._prompter.prompt(request)
        return Job(request, drafting, prompt, self._prompter.rule(request, drafting, prompt))

    def run(
        self, job: Job | Request, reporter: Reporter | None = None, learn: bool = True, reuse_limit: int | None = None
    ) -> Iterator[Piece]:
        """Without `learn`, its timings reach no other run. It may be dropped after any piece, but not interleaved."""
        job = self.prepare(job) if isinstance(job, Request) else job
        request, drafting, prompt, rule = job
        self.get_ready(drafting, reporter)
        stats = self._first_stats(job)
        context = RunContext(stats, reporter or self._reporter, learn, reuse_limit)
        loaded_drafts = self.drafts_for(drafting)
        follower = loaded_drafts[0].follower if loaded_drafts else None
        target = self.target.start_run(_target_role(drafting), context, follower)
        shared = Drafting(context, rule, prompt.tokens, prompt.messages, self.target.weights.vocabulary)
        drafters = [draft.start(shared, name) for draft, name in zip(loaded_drafts, ("draft", "stage"), strict=False)]
        self._explain_limits(job, target, drafters)

        calls = CallReader(request.tools, prompt.tool_format) if request.tools and prompt.tool_format else None
        options, room = request.options, self.context_limit - len(prompt.tokens)
        answer = Answer(prompt.vocabulary, options.stop, options.max_tokens, room, prompt.thinking, calls)
        prediction = predicted_tokens(request.prediction, answer.tokens_left, prompt.vocabulary, stats)
        sources = self._sources(job, drafters, prediction, learn)
        logprobs: list[Logprob] = []

        def observe(token: int, logits: Logits) -> None:
            stats.thinking_tokens += answer.was_thinking
            if request.logprobs is not None and not (answer.was_thinking or prompt.vocabulary.is_end(token)):
                logprobs.append(logprob_of(token, logits, request.logprobs, prompt.vocabulary))

        strategy = STRATEGY_BUILDERS[drafting.method](drafting, sources, target)
        decoder, result = Decoder(target, strategy, rule, answer, drafting.draft_max, observe), Result()
        for round in decoder.run(prompt.tokens):
            if self._reuse == "conversation" and self.target.model.can_trim:
                # Any round may be the last that is asked for, and the next turn must not depend on the strategy.
                decoder.catch_up(pending=1)
            if drafters and self._settings.cache and (result.token_ids or round.finish_reason):
                drafters[0].read_prompt()  # Once it is stored, it is free for later runs.
            self._update(stats, drafters)
            deltas = calls.take_deltas() if calls else []
            new_logprobs = logprobs[len(result.logprobs) :]
            piece = Piece(
                round.tokens, round.spans, copy(stats), round.draft_depth, deltas, new_logprobs, round.finish_reason
            )
            result.add(piece)
            yield self._last_piece(job, piece, result, answer, prediction) if round.finish_reason else piece

    def _first_stats(self, job: Job) -> Stats:
        drafts, sampler = self.drafts_for(job.drafting), job.rule.sampler
        stats = Stats(
            strategy=job.drafting.method,
            prompt_tokens=len(job.prompt.tokens),
            bit_exact=self.calibration(job.drafting).bit_exact,
            seed=sampler.seed if sampler.temp else None,
            target_device=self.target.weights.device,
            draft_device=drafts[0].weights.device if drafts else None,
            load_seconds=self._load_seconds,
            notices=job.prompt.notices,
        )
        self._load_seconds = 0.0
        return stats

    def _update(self, stats: Stats, drafters: Sequence[Drafter]) -> None:
        stats.draft_prefill_seconds = sum(drafter.prefill_seconds for drafter in drafters)
        stats.cached_tokens = self.target.model.reused
        stats.draft_passes, stats.stage_passes, *_ = [*(drafter.passes for drafter in drafters), 0, 0]
        if self.target.model.cache_has_spilled:
            stats.notice("The cache outgrew the GPU and moved to main memory, which is slower. -c makes room for it.")
        while self._notices:
            stats.notice(self._notices.pop(0))

    def _sources(self, job: Job, drafters: Sequence[Drafter], prediction: Sequence[int], learn: bool) -> Sources:
        """Only `auto` keeps a record of a pair. The other strategies must draft the same way on every run."""
        sampler, pair = job.rule.sampler, None
        if drafters and job.drafting.method == "auto":
            pair = self.target.fingerprint, self.drafts_for(job.drafting)[0].fingerprint, sampler.temp > 0
        draft, stage, *_ = [*drafters, None, None]
        record = self._records.get(pair) if pair else FIRST_RECORD
        sources = Sources(
            job.prompt.tokens, job.prompt.vocabulary.is_end, draft, stage, prediction, sampler.guide, record
        )
        if pair and learn:
            self._records.follow(pair, sources.chances)
        return sources

    def _last_piece(self, job: Job, piece: Piece, result: Result, answer: Answer, prediction: Sequence[int]) -> Piece:
        stats, guide = piece.stats, job.rule.sampler.guide
        piece = replace(piece, stop_string=answer.met_stop_string)
        stats.accepted_prediction_tokens = count_matches(prediction, result.token_ids)
        stats.rejected_prediction_tokens = len(prediction) - stats.accepted_prediction_tokens
        fits = piece.finish_reason == "length" and bool(
            guide and guide.is_complete([*job.prompt.tokens, *result.token_ids])
        )
        if error := why_incomplete(job.request, result, answer.only_thought, fits, self.target.weights.trained_context):
            return replace(piece, error=error)
        if error := why_invalid(job.request, result):
            return replace(piece, error=error, is_invalid=True)
        if stats.generated_tokens == 1 and job.prompt.vocabulary.is_end(result.token_ids[0]):
            stats.notice("The model ended its answer before it had written anything.")
        return (
            replace(piece, finish_reason="tool_calls") if result.tool_calls and piece.finish_reason == "stop" else piece
        )

    def _explain_limits(self, job: Job, target: TimedModel, drafters: Sequence[Drafter]) -> None:
        drafting, notice, most = job.drafting, target.stats.notice, target.costs.widths[-1] - 1
        if guesses_asked(drafting) > most:
            is_narrowed = target.stats.bit_exact and most + 1 < self.target.model.max_width
            wider = " --fast-math allows more." if is_narrowed else ""
            notice(f"Drafts were limited to {most} tokens, the most that this model can verify in a pass.{wider}")
        if drafters and drafting.method in TREES and 1 in (target.model.max_leaves, drafters[0].max_leaves):
            notice("A model's state cannot branch, so each draft was a chain.")
        if job.request.prediction and drafting.method not in ("auto", "lookup", "staged"):
            notice(f"--strategy {drafting.method} makes no use of the prediction.")
        if self.context_limit > (trained := self.target.weights.trained_context) > 0:
            notice(f"-c is above the {trained:,} tokens that the model was trained for. Text beyond them may be poor.")


def _target_role(drafting: DraftOptions) -> str:
    return "fast" if drafting.fast_math else "exact"
