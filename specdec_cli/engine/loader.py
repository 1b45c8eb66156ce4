"""Finds, checks, places and loads the models that some settings call for."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Literal

from specdec_cli.config.options import USE_NO_DRAFT, DraftOptions, LoadOptions, Settings
from specdec_cli.drafting.drafter import LoadedDraft
from specdec_cli.drafting.kinds import kind_of, why_unfit_to_draft
from specdec_cli.drafting.mtp_head import LoadedMtpHead
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.cache.prefixes import Prefixes
from specdec_cli.llama.cache.prompt_files import PromptCache
from specdec_cli.llama.cache.prompt_memory import PromptMemory
from specdec_cli.llama.cpu.kernel_choice import choose_kernels
from specdec_cli.llama.gguf import heads, long_rope
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.gguf.pairing import why_not_a_model
from specdec_cli.llama.loaded import LoadedModel, load_weights
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.placement import rpc, threads
from specdec_cli.llama.placement.budget import Budget, Wishes, plan_offload
from specdec_cli.llama.placement.fingerprint import fingerprint
from specdec_cli.llama.placement.offload import Offload
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.models.resolve import resolve_model
from specdec_cli.reporting import Reporter

# What one run leaves in memory for the next: nothing, the prompt's beginning, or the answer as well.
Reuse = Literal["nothing", "prompts", "conversation"]
Slot = tuple[Literal["draft", "stage"], str]  # One file may serve in both, with a cache in each.
BUILT_IN_HEAD: Slot = ("draft", "")
DEFAULT_CONTEXT = 4096  # For a file that does not say what it was trained for.


def read_target_header(reference: str, reporter: Reporter, thread_count: int) -> Header:
    header = Header(resolve_model(reference, reporter, thread_count))
    if heads.is_head_only(header):
        raise SpecdecError(f"{header.path} is an MTP head, not a whole model. Pass its model to -m, and it to -md.")
    if reason := why_not_a_model(header):
        raise SpecdecError(f"{header.path} cannot generate text: {reason}. Pass a language model to -m.")
    return header


def budget_for(
    target: Header, has_head: bool, drafts: Sequence[Header], settings: LoadOptions, notice: Callable[[str], None]
) -> Budget:
    wishes = Wishes(
        target_layers=settings.gpu_layers,
        draft_layers=settings.gpu_layers_draft,
        context=settings.ctx_size,
        cache_types=(settings.cache_type_k, settings.cache_type_v),
        peers=settings.rpc,
        cpu_expert_layers=sys.maxsize if settings.cpu_moe else settings.n_cpu_moe,
        overrides=settings.override_tensor,
    )
    return plan_offload(target, has_head, drafts, wishes, notice)


def place(
    header: Header, settings: LoadOptions, thread_count: int, offload: Offload, notice: Callable[[str], None]
) -> Placement:
    kernels = choose_kernels(settings.kernels, offload, notice)
    factors = long_rope.choose_factors(header, settings.ctx_size)
    return Placement(thread_count, offload, settings.cache_type_k, settings.cache_type_v, kernels, factors)


class Loader:
    """One target, and the drafts of every variant. The first variant's settings decide how they all load."""

    def __init__(
        self, variants: Sequence[Settings], reuse: Reuse, reporter: Reporter, notice: Callable[[str], None]
    ) -> None:
        self._settings = settings = variants[0]
        self._reuse, self._reporter, self._notice = reuse, reporter, notice
        self._threads = self._thread_count()
        assert settings.model
        self._header = read_target_header(settings.model, reporter, self._threads)
        self._headers: dict[str, Header] = {}
        slots = {slot: None for variant in variants for slot in self._slots(variant) if slot}
        drafts = [self._headers[slot[1]] for slot in slots if slot != BUILT_IN_HEAD]
        if settings.rpc:
            rpc.refuse_duplicates(settings.rpc)
            rpc.exit_if_lost(settings.rpc, reporter.last_words)
        self._budget = budget_for(self._header, BUILT_IN_HEAD in slots, drafts, settings, reporter.notice)
        draft_offloads = iter(self._budget.drafts)

        self._drafts: dict[Slot, LoadedDraft] = {}
        self._memory = PromptMemory(settings.cache_ram << 20) if settings.cache_ram else None
        with ExitStack() as self._loaded:
            weights = self._load(self._header, self._budget.target, load_mtp=BUILT_IN_HEAD in slots)
            self.context_limit = settings.ctx_size or weights.trained_context or DEFAULT_CONTEXT
            self.target = self._open_model(weights, self.context_limit, is_target=True)
            self._loaded.callback(self.target.close)
            for slot in slots:
                if slot == BUILT_IN_HEAD:
                    self._add_draft(slot, LoadedMtpHead, weights)
                else:
                    kind = kind_of(self._header, header := self._headers[slot[1]])
                    self._add_draft(slot, kind, self._load(header, next(draft_offloads), kind.is_mtp_head))
            self._loaded = self._loaded.pop_all()

    def drafts_for(self, drafting: DraftOptions) -> list[LoadedDraft]:
        return [self._drafts[slot] for slot in self._slots(drafting) if slot in self._drafts]

    def close(self) -> None:
        self._loaded.close()

    def _thread_count(self) -> int:
        asked, usable = self._settings.threads, threads.usable_cpus()
        if asked and asked > usable:
            self._notice(f"-t {asked} was lowered to {usable}, the number of CPUs that this process may use.")
        return min(asked, usable) if asked else threads.default_threads()

    def _slots(self, settings: DraftOptions) -> tuple[Slot | None, Slot | None]:
        method = settings.method
        if method in USE_NO_DRAFT or settings.no_draft:
            return None, None
        if settings.model_draft:
            is_head = heads.is_head_only(self._draft_header(settings.model_draft))
            if method == "staged" and settings.model_stage:
                if heads.is_head_only(self._draft_header(settings.model_stage)):
                    raise UsageError("An MTP head can draft only for its own model. Pass it to -md, not --model-stage.")
                return ("draft", settings.model_draft), ("stage", settings.model_stage)
            if is_head or method != "mtp":
                return ("draft", settings.model_draft), None
        reason = heads.why_no_head(self._header)
        if reason and method == "mtp":
            raise UsageError(
                f"--strategy mtp cannot run on {self._header.path}: {reason}. "
                "Pass the head's own file to -md, or use --strategy auto."
            )
        if reason and self._header.count("nextn_predict_layers"):
            self._notice(f"The target drafts by lookup alone: {reason}. Pass a head or a draft to -md.")
        return None if reason else BUILT_IN_HEAD, None

    def _draft_header(self, reference: str) -> Header:
        if reference not in self._headers:
            header = Header(resolve_model(reference, self._reporter, self._threads))
            if reason := why_unfit_to_draft(self._header, header):
                raise SpecdecError(
                    f"{header.path} cannot draft for {self._header.path.name}: {reason}. "
                    "Use a small language model; `specdec pair` finds one."
                )
            self._headers[reference] = header
        return self._headers[reference]

    def _add_draft(self, slot: Slot, kind: type[LoadedDraft], weights: Weights) -> None:
        self._drafts[slot] = kind(weights, self.context_limit, self._open_model)
        self._loaded.callback(self._drafts[slot].close)

    def _load(self, header: Header, offload: Offload, load_mtp: bool) -> Weights:
        placement = place(header, self._settings, self._threads, offload, self._notice)
        with self._reporter.task(f"Loading {header.path.name}", 1):
            weights = load_weights(header, placement, load_mtp, self._notice)
        weights.gpu_tokens = self._budget.gpu_tokens
        self._loaded.callback(weights.close)
        return weights

    def _open_model(self, weights: Weights, context_limit: int, is_target: bool = False) -> LoadedModel:
        model, disk = LlamaModel(weights, context_limit, is_target=is_target), None
        if self._settings.cache:
            key, max_bytes = fingerprint(weights.header, weights.placement), int(self._settings.cache_size * 1e9)
            disk = PromptCache(weights.header.path, key, max_bytes, self._notice, not is_target)
        if not disk and self._reuse == "nothing":
            return LoadedModel(model)
        return LoadedModel(model, Prefixes(model, disk, self._memory, conversation=self._reuse == "conversation"))
