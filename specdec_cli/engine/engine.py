"""Owns the loaded models, and runs requests on them. It yields one record for each round, and never prints."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType

from specdec_cli.config.options import TREES, Settings
from specdec_cli.decoding.acceptance import MatchRule
from specdec_cli.decoding.loop import Decoder, Round
from specdec_cli.decoding.stats import Stats
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.drafting.chances import FIRST_RECORD, Chances
from specdec_cli.drafting.draft_model import DraftModel
from specdec_cli.drafting.mtp_head import MtpHead
from specdec_cli.drafting.sources import Sources
from specdec_cli.drafting.strategies import STRATEGY_BUILDERS, guesses_asked
from specdec_cli.drafting.track_record import TrackRecord, load_record, record_path, save_record
from specdec_cli.engine.loader import Lineup, Reuse
from specdec_cli.engine.prompting import Prompter
from specdec_cli.engine.request import Request
from specdec_cli.llama.loaded import LoadedModel
from specdec_cli.reporting import Reporter
from specdec_cli.text.answer import Answer
from specdec_cli.text.sandbox import SANDBOX

PREDICTED_CHARACTERS = 8  # For each token that the answer has room for.
LEAST_PREDICTED = 2**16


def target_role(settings: Settings) -> str:
    return "fast" if settings.fast_math else "exact"


class Engine:
    def __init__(self, variants: Sequence[Settings], reporter: Reporter, reuse: Reuse = "nothing") -> None:
        """Requests may use the drafts of any of the `variants`."""
        for settings in variants:
            settings.check_combination()
        self.reporter = reporter
        self.learn = True  # Without it, no run's timings reach another.
        self._reuse = reuse
        self._latest_chances: dict[Path, Chances] = {}  # Of each pair's latest run, by where its record is stored.
        self._stats = Stats()  # Of the current run. Loading counts toward the first.
        started = time.perf_counter()
        if not variants[0].raw:
            SANDBOX.start()
        self.lineup = Lineup(variants, reuse, reporter, lambda message: self._stats.notice(message))
        try:
            self.prompter = Prompter(self.lineup.target.weights, variants[0], self.lineup.context_limit)
        except BaseException:
            self.lineup.close()
            raise
        self._stats.load_seconds = time.perf_counter() - started

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.prompter.close()
        self.lineup.close()
        for path, chances in self._latest_chances.items():
            save_record(path, chances.updated_record())

    def get_ready(self, settings: Settings) -> None:
        """Probe now whatever a run with these settings would."""
        started = time.perf_counter()
        self.lineup.target.calibration(target_role(settings))
        for loaded in filter(None, self.lineup.drafts_for(settings)):
            loaded.calibration("draft")
        self._stats.load_seconds += time.perf_counter() - started

    def run(self, request: Request) -> Iterator[Round]:
        settings, vocabulary = request.settings, self.lineup.target.weights.vocabulary
        settings.check_combination()
        prompt = self.prompter.prompt(request)
        rule = self.prompter.rule(request, prompt)
        if self._stats.prompt_tokens:
            self._stats = Stats()
        stats = self._stats
        stats.strategy, stats.prompt_tokens = settings.method, len(prompt.tokens)
        stats.seed = rule.sampler.seed if rule.sampler.temp else None

        self.get_ready(settings)
        target = self.timed_target(settings)
        draft, stage = self._draft_models(settings, rule, prompt.tokens)
        self._explain_limits(request, target, draft)
        room = self.lineup.context_limit - len(prompt.tokens)
        answer = Answer(prompt.vocabulary, settings.stop, settings.max_tokens, room, prompt.thinking)
        prediction = self._predicted_tokens(request.prediction, answer.tokens_left)
        path = self._record_path(settings, rule)
        record = self._track_record(path) if path else FIRST_RECORD
        sources = Sources(prompt.tokens, vocabulary.is_end, draft, stage, prediction, rule.sampler.guide, record)
        if path and self.learn:
            self._latest_chances[path] = sources.chances
        strategy = STRATEGY_BUILDERS[settings.method](settings, sources, target)
        decoder = Decoder(target, strategy, rule, answer, settings.draft_max)

        text = list(prompt.tokens)
        for round in decoder.run(prompt.tokens):
            text += round.tokens
            round.stats.cached_tokens = self.lineup.target_model.reused
            round.stats.draft_passes = draft.passes if draft else 0
            round.stats.stage_passes = stage.passes if stage else 0
            if self._reuse == "conversation" and self.lineup.target_model.can_trim:
                # Any round may be the last that is asked for, and the next turn must not depend on the strategy.
                decoder.settle(text, pending=1)
            if round.finish_reason == "length" and (guide := rule.sampler.guide):
                round = replace(round, fits_grammar=guide.is_complete(text))
            yield round
            if draft and settings.cache:
                draft.read_prompt()  # Free for later runs, once it is stored. The target's state matters more.

    def timed_target(self, settings: Settings) -> TimedModel:
        return self._timed(self.lineup.target, target_role(settings))

    def _timed(self, loaded: LoadedModel, role: str) -> TimedModel:
        calibration = loaded.start_run(role, self.learn)
        if loaded is self.lineup.target:
            self._stats.bit_exact, self._stats.target_device = calibration.bit_exact, loaded.weights.device
        return TimedModel(loaded.model, calibration.costs, self._stats, reporter=self.reporter)

    def _predicted_tokens(self, prediction: str, answer_room: int) -> list[int]:
        """Indexing takes time and memory, so a prediction is cut well past the longest answer that could match it."""
        most = max(LEAST_PREDICTED, PREDICTED_CHARACTERS * answer_room)
        if len(prediction) > most:
            self._stats.notice(
                f"Guesses came from the first {most:,} characters of the prediction: the answer is shorter."
            )
        return self.lineup.target.weights.vocabulary.tokenize(prediction[:most]) if prediction else []

    def _record_path(self, settings: Settings, rule: MatchRule) -> Path | None:
        """Only `auto` keeps a record. The other strategies must draft the same way on every run."""
        draft, _ = self.lineup.drafts_for(settings)
        if draft is None or settings.method != "auto":
            return None
        return record_path(self.lineup.target.fingerprint, draft.fingerprint, rule.sampler.temp > 0)

    def _track_record(self, path: Path) -> TrackRecord:
        chances = self._latest_chances.get(path)
        return chances.updated_record() if chances else load_record(path, FIRST_RECORD)

    def _draft_models(
        self, settings: Settings, rule: MatchRule, prompt: Sequence[int]
    ) -> tuple[DraftModel | None, DraftModel | None]:
        target = self.lineup.target_model
        loaded_draft, loaded_stage = self.lineup.drafts_for(settings)
        if loaded_draft is None:
            return None, None
        draft, stage = DraftModel(self._timed(loaded_draft, "draft"), rule, prompt, target.vocabulary_size), None
        if loaded_stage:
            stage = DraftModel(self._timed(loaded_stage, "draft"), rule, prompt, target.vocabulary_size, "stage")
        self._stats.draft_device = loaded_draft.weights.device
        if isinstance(loaded_draft.model, MtpHead):
            target.follower = loaded_draft.model.follow
            draft.read_prompt()  # It is free.
        return draft, stage

    def _explain_limits(self, request: Request, target: TimedModel, draft: DraftModel | None) -> None:
        settings, notice, most = request.settings, self._stats.notice, target.costs.widths[-1] - 1
        if guesses_asked(settings) > most:
            is_narrowed = self._stats.bit_exact and most + 1 < self.lineup.target_model.max_width
            wider = " --fast-math allows more." if is_narrowed else ""
            notice(f"Drafts were limited to {most} tokens, the most that this model can verify in a pass.{wider}")
        if draft and settings.method in TREES and 1 in (target.model.max_leaves, draft.timed.model.max_leaves):
            notice("A model's state cannot branch, so each draft was a chain.")
        if request.prediction and settings.method not in ("auto", "lookup", "staged"):
            notice(f"--strategy {settings.method} makes no use of the prediction.")
        if self.lineup.context_limit > (trained := self.lineup.target.weights.trained_context) > 0:
            notice(f"-c is above the {trained:,} tokens that the model was trained for. Text beyond them may be poor.")
