"""A loaded model with what is known about its kernels on this machine."""

from dataclasses import replace

from specdec_cli.llama import stored_costs
from specdec_cli.llama.fingerprint import fingerprint
from specdec_cli.llama.header import Header
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.mtp import MtpHead
from specdec_cli.llama.probe import PROBE_WORK, Kernels, probe, probe_head
from specdec_cli.llama.rehearsal import rehearse
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.reporting import Reporter


def load_weights(header: Header, placement: Placement, load_mtp: bool) -> Weights:
    if not stored_costs.has_run_before(fingerprint(header, placement), load_mtp):
        rehearse(header.path, load_mtp)
    return Weights(header, placement, load_mtp=load_mtp)


class LoadedModel:
    def __init__(self, model: LlamaModel | MtpHead, reporter: Reporter) -> None:
        self.model = model
        self.weights = model.weights
        self.fingerprint = fingerprint(model.weights.header, model.weights.placement)
        self._reporter = reporter
        self._kernels: dict[str, Kernels] = {}

    def start_run(self, role: str, learn: bool = True) -> Kernels:
        """The role is "exact" or "fast" for a target, or else "draft". Without `learn`, a run changes only a copy."""
        kernels = self.kernels(role)
        if isinstance(self.model, LlamaModel):
            self.model.abandon()
            self.model.row_kernel_widths = kernels.row_kernel_widths
            self.model.streamed, self.model.paired = kernels.streamed, kernels.paired
            self.model.by_head = kernels.by_head
        return kernels if learn else replace(kernels, costs=kernels.costs.as_stored())

    def kernels(self, role: str) -> Kernels:
        role = "head" if isinstance(self.model, MtpHead) else role
        if role not in self._kernels:
            path = stored_costs.costs_path(self.fingerprint, role)
            if (kernels := stored_costs.load_kernels(path)) is None:
                kernels = self._probe(role)
                stored_costs.save_kernels(path, kernels)
            self._kernels[role] = kernels
        return self._kernels[role]

    def close(self) -> None:
        """Stores the costs as live passes have corrected them. The weights may be shared, and stay loaded."""
        for role, kernels in self._kernels.items():
            stored_costs.save_kernels(stored_costs.costs_path(self.fingerprint, role), kernels)
        self.model.close()

    def _probe(self, role: str) -> Kernels:
        if isinstance(self.model, MtpHead):
            return probe_head(self.model)
        self.model.abandon()
        prefixes, self.model.prefixes = self.model.prefixes, None  # The probe's text is not worth keeping.
        try:
            with self._reporter.task(f"Timing {self.weights.header.path.name}, once", PROBE_WORK) as advance:
                kernels = probe(self.model, role == "exact", advance)
        finally:
            self.model.prefixes = prefixes
        if role == "draft":
            kernels.costs = kernels.costs.with_every_width()
        return kernels
