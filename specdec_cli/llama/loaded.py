"""A loaded model with what is known about its passes on this machine."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from specdec_cli.decoding.stats import Stats
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.model import Follower, LlamaModel, PromptReuse, RunPlan
from specdec_cli.llama.placement import stored_costs
from specdec_cli.llama.placement.fingerprint import fingerprint
from specdec_cli.llama.placement.probe import PROBE_WORK, Calibration, probe
from specdec_cli.llama.placement.rehearsal import rehearse
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.reporting import Reporter


class RunContext(NamedTuple):
    """What every model in one run shares."""

    stats: Stats
    reporter: Reporter
    learn: bool = True  # Without it, the run corrects only a copy of the costs.
    reuse_limit: int | None = None


def load_weights(header: Header, placement: Placement, load_mtp: bool, notice: Callable[[str], None]) -> Weights:
    """On llama.cpp's kernels if ours failed their rehearsal, which is remembered so that the text stays the same."""
    key = fingerprint(header, placement)
    failure = stored_costs.load_fallback(key)
    is_new = not failure and not stored_costs.has_run_before(key, load_mtp)
    if is_new and (failure := rehearse(header.path, placement, load_mtp)):
        stored_costs.save_fallback(key, failure)
    if failure:
        notice(
            f"{header.path.name} runs on llama.cpp's kernels: specdec's failed a trial ({failure}). "
            f"To try them again, delete {stored_costs.fallback_path(key)}"
        )
        placement = replace(placement, kernels="llama.cpp")
    return Weights(header, placement, load_mtp=load_mtp)


class LoadedModel:
    def __init__(self, model: LlamaModel, reuse: PromptReuse | None = None) -> None:
        self.model = model
        self.weights = model.weights
        self.fingerprint = fingerprint(model.weights.header, model.weights.placement)
        self._reuse = reuse
        self._calibrations = stored_costs.Calibrations(self.fingerprint)

    def calibration(self, role: str, reporter: Reporter) -> Calibration:
        """The role is "exact" or "fast" for a target, or else "draft"."""
        return self._calibrations.get(role, lambda: self._probe(role, reporter))

    def start_run(self, role: str, context: RunContext, follower: Follower | None = None) -> TimedModel:
        found = self.calibration(role, context.reporter)
        self.model.start(RunPlan(found.by_head, found.covered, self._reuse, context.reuse_limit, follower))
        costs = found.costs if context.learn else found.costs.as_stored()
        return TimedModel(self.model, costs, context.stats, reporter=context.reporter)

    def close(self) -> None:
        """The weights may be shared, and stay loaded."""
        self._calibrations.save()
        self.model.close()

    def _probe(self, role: str, reporter: Reporter) -> Calibration:
        with reporter.task(f"Timing {self.weights.header.path.name}, once", PROBE_WORK) as advance:
            calibration = probe(self.model, role == "exact", advance)
        if role == "draft":
            return replace(calibration, costs=calibration.costs.for_a_draft(can_pad=not self.model.is_recurrent))
        return calibration
