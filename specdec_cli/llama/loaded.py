"""A loaded model with what is known about its passes on this machine."""

from collections.abc import Callable
from dataclasses import replace

from specdec_cli.drafting.mtp_head import MtpHead
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.placement import stored_costs
from specdec_cli.llama.placement.fingerprint import fingerprint
from specdec_cli.llama.placement.probe import PROBE_WORK, Calibration, probe, probe_head
from specdec_cli.llama.placement.rehearsal import rehearse
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.reporting import Reporter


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
    def __init__(self, model: LlamaModel | MtpHead, reporter: Reporter) -> None:
        self.model = model
        self.weights = model.weights
        self.fingerprint = fingerprint(model.weights.header, model.weights.placement)
        self._reporter = reporter
        self._calibrations: dict[str, Calibration] = {}

    def start_run(self, role: str, learn: bool = True) -> Calibration:
        """The role is "exact" or "fast" for a target, or else "draft". Without `learn`, a run changes only a copy."""
        calibration = self.calibration(role)
        if isinstance(self.model, LlamaModel):
            self.model.abandon()
            self.model.by_head, self.model.covered = calibration.by_head, calibration.covered
        return calibration if learn else replace(calibration, costs=calibration.costs.as_stored())

    def calibration(self, role: str) -> Calibration:
        role = "head" if isinstance(self.model, MtpHead) else role
        if role not in self._calibrations:
            path = stored_costs.costs_path(self.fingerprint, role)
            if (calibration := stored_costs.load_calibration(path)) is None:
                calibration = self._probe(role)
                stored_costs.save_calibration(path, calibration)
            self._calibrations[role] = calibration
        return self._calibrations[role]

    def close(self) -> None:
        """Stores the costs as live passes have corrected them. The weights may be shared, and stay loaded."""
        for role, calibration in self._calibrations.items():
            stored_costs.save_calibration(stored_costs.costs_path(self.fingerprint, role), calibration)
        self.model.close()

    def _probe(self, role: str) -> Calibration:
        if isinstance(self.model, MtpHead):
            return probe_head(self.model)
        self.model.abandon()
        prefixes, self.model.prefixes = self.model.prefixes, None  # The probe's text is not worth keeping.
        try:
            with self._reporter.task(f"Timing {self.weights.header.path.name}, once", PROBE_WORK) as advance:
                calibration = probe(self.model, role == "exact", advance)
        finally:
            self.model.prefixes = prefixes
        if role == "draft":
            calibration.costs = calibration.costs.with_every_width()
        return calibration
