"""Tries candidate drafts on answers that the target writes once."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from statistics import fmean, geometric_mean
from time import monotonic
from typing import NamedTuple

from specdec_cli.config.options import Settings
from specdec_cli.decoding.acceptance import MatchRule
from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.sampler import Sampler
from specdec_cli.decoding.stats import Stats
from specdec_cli.drafting.drafter import Drafting
from specdec_cli.drafting.kinds import kind_of
from specdec_cli.drafting.text_draft import LoadedTextDraft
from specdec_cli.engine import Engine, Request, Result, budget_for, place
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.loaded import LoadedModel, RunContext, load_weights
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.measure.bench.suite import Case
from specdec_cli.measure.pair.screening import Candidate, Screened
from specdec_cli.measure.pair.simulation import Machine, Recording, record_forecasts, simulate
from specdec_cli.reporting import Reporter
from specdec_cli.text.messages import Message

ANSWER_TOKENS = 96
WRITING_SECONDS = 60
TEXT_STEPS = 1.3  # For each guess of a draft with another tokenizer, which runs a token ahead.
MIN_GAIN = 0.03  # Over lookup alone.


class Sample(NamedTuple):
    """What the target wrote, and how it ran."""

    recordings: Sequence[Recording]
    sampler: Sampler
    machine: Machine
    placement: Placement
    messages: Sequence[Sequence[Message]] = ()  # For each recording.


def write_answers(settings: Settings, cases: Sequence[Case], reporter: Reporter) -> Sample:
    tokens, seed, recordings = settings.max_tokens or ANSWER_TOKENS, settings.seed or 0, []
    settings = replace(settings, strategy="auto", accept="match", model_draft=None, seed=seed, max_tokens=tokens)
    with Engine([settings], reporter) as engine:
        engine.get_ready(settings)
        deadline, messages = monotonic() + WRITING_SECONDS, []
        target, model = engine.target, engine.target.model
        settings = replace(settings, raw=settings.raw or not engine.has_template)
        with reporter.task("Writing sample answers", len(cases)) as advance:
            for case in cases:
                request, result = Request.of_text(settings, case.prompt), Result()
                try:
                    job = engine.prepare(request)
                except SpecdecError as error:
                    raise UsageError(f"The prompt on line {case.line}: {error}") from None
                for piece in engine.run(job, Reporter()):
                    result.add(piece)
                messages.append(job.prompt.messages)
                last = result.token_ids[-1]
                end_token = last if target.weights.vocabulary.is_end(last) else None
                recordings.append(Recording(job.prompt.tokens, result.token_ids, end_token))
                advance(1)
                if monotonic() > deadline:
                    break
        machine = Machine(engine.calibration(settings).costs, model.max_leaves, model.replays_on_rejection)
        return Sample(recordings, engine.sampler(settings), machine, target.weights.placement, messages)


def predict(recordings: Sequence[Recording], target: Machine, draft: Machine | None) -> float:
    """`auto` against plain decoding, as `specdec bench` would put it."""
    ratios = [
        simulate(recording, Settings(strategy="plain"), target, None).decode_seconds
        / simulate(recording, Settings(), target, draft).decode_seconds
        for recording in recordings
        if len(recording.answer) > 1
    ]
    return geometric_mean(ratios or [1])


def listen_to_draft(
    target: Header, draft: Header, sample: Sample, settings: Settings, reporter: Reporter
) -> tuple[list[Recording], Machine]:
    """The recordings with this draft's forecasts, and how it runs."""
    offload = budget_for(target, False, [draft], settings, lambda message: None).drafts[0]
    placement = place(draft, settings, sample.placement.threads, offload, reporter.notice)
    with closing(load_weights(draft, placement, False, reporter.notice)) as weights:
        if kind_of(target, draft) is LoadedTextDraft:
            return _listen_through_text(target, weights, sample, reporter)
        longest = max(len(recording.prompt) + len(recording.answer) for recording in sample.recordings)
        model = LlamaModel(weights, longest, is_target=False)
        with closing(LoadedModel(model)) as loaded:
            loaded.calibration("draft", reporter)
            timed, recordings = loaded.start_run("draft", RunContext(Stats(), Reporter())), []
            shared_vocabulary = min(target.vocabulary_size, draft.vocabulary_size)
            with reporter.task(f"Trying {draft.path.name}", len(sample.recordings)) as advance:
                for recording in sample.recordings:
                    forecasts = record_forecasts(timed, sample.sampler, recording, shared_vocabulary)
                    recordings.append(replace(recording, forecasts=forecasts))
                    advance(1)
            return recordings, Machine(timed.costs, model.max_leaves, model.replays_on_rejection)


def _listen_through_text(
    target: Header, weights: Weights, sample: Sample, reporter: Reporter
) -> tuple[list[Recording], Machine]:
    """A draft with another tokenizer is asked token by token, as it would be in a run."""
    longest = max(len(recording.prompt) + len(recording.answer) for recording in sample.recordings)
    draft = LoadedTextDraft(
        weights, longest, lambda weights, limit: LoadedModel(LlamaModel(weights, limit, is_target=False))
    )
    with closing(draft), closing(Weights(target, Placement(1), dry_run=True)) as tokenizer:
        draft.get_ready(reporter)
        context, rule, recordings = RunContext(Stats(), Reporter()), MatchRule(sample.sampler), []
        with reporter.task(f"Trying {weights.header.path.name}", len(sample.recordings)) as advance:
            for recording, messages in zip(sample.recordings, sample.messages, strict=True):
                drafter = draft.start(
                    Drafting(context, rule, recording.prompt, messages, tokenizer.vocabulary), "draft"
                )
                text, forecasts = list(recording.prompt), []
                for token in recording.answer:
                    drafter.forecast([()])
                    forecasts.append(drafter.proposals[()].ranked)
                    text.append(token)
                    drafter.follow(text)
                recordings.append(replace(recording, forecasts=forecasts))
                advance(1)
        costs = {width: TEXT_STEPS * seconds for width, seconds in drafter.costs.base.items()}
        return recordings, Machine(CostTable(costs, drafter.costs.growth, change=drafter.costs.change), max_leaves=1)


def judge(
    target: Header, screened: Sequence[Screened], settings: Settings, cases: Sequence[Case], reporter: Reporter
) -> list[Candidate]:
    """Best first. The target is loaded only if some candidate qualifies."""
    candidates = [candidate for candidate, _ in screened]
    if trials := [(candidate, header) for candidate, header in screened if header]:
        sample = write_answers(settings, cases, reporter)
        lookup = predict(sample.recordings, sample.machine, None)
        for candidate in candidates:
            candidate.lookup_speedup = lookup
        for candidate, header in trials:
            try:
                recordings, machine = listen_to_draft(target, header, sample, settings, reporter)
            except SpecdecError as error:
                candidate.compatible, candidate.verdict = False, "incompatible"
                candidate.reason = str(error).rstrip(".")
            else:
                _score(candidate, recordings, sample.machine, machine, lookup)
    return sorted(candidates, key=lambda one: (-(one.predicted_speedup or 0), not one.compatible, one.size_ratio or 0))


def _score(
    candidate: Candidate, recordings: Sequence[Recording], target: Machine, draft: Machine, lookup: float
) -> None:
    candidate.agreement = fmean(agreed for recording in recordings for agreed in recording.agreements)
    candidate.step_seconds = draft.costs.seconds(0)[0]
    candidate.predicted_speedup = predict(recordings, target, draft)
    share = candidate.step_seconds / target.costs.seconds(0)[0]
    candidate.verdict = "faster" if candidate.predicted_speedup > lookup * (1 + MIN_GAIN) else "no gain"
    candidate.reason = (
        f"it is right {candidate.agreement:.0%} of the time, and a step costs {share:.0%} of the target's"
    )
