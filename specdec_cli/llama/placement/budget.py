"""Decides, before anything loads, which weights go to which GPU, and how long a text their caches can hold there."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_cli.errors import UsageError
from specdec_cli.llama.gguf import heads
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import REINSTALL
from specdec_cli.llama.placement import devices
from specdec_cli.llama.placement.dry_run import Footprint, footprint_of
from specdec_cli.llama.placement.offload import CPU, ON_CPU, Offload, Override, experts_on_cpu
from specdec_cli.llama.weights import Placement

MARGIN_BYTES = 512 << 20  # Left free on each GPU, for the driver and the back end's own pools.
BUDGETED_CONTEXT = 4096  # Tokens, unless -c says otherwise.
ALL_LAYERS = -1

Bytes = NDArray[np.float64]  # For each GPU.


class Wishes(NamedTuple):
    """What the user asked for. None leaves it to the free memory."""

    target_layers: int | None = None
    draft_layers: int | None = None
    context: int | None = None
    cache_types: tuple[str, str] = ("f16", "f16")
    peers: tuple[str, ...] = ()
    cpu_expert_layers: int = 0
    overrides: tuple[tuple[str, str], ...] = ()  # A pattern, and a device's name.


class Budget(NamedTuple):
    target: Offload
    drafts: list[Offload]
    gpu_tokens: int = sys.maxsize  # The longest text whose caches all fit.


class _Model:
    """Its needs on the GPUs, under any offload."""

    def __init__(self, header: Header, footprint: Footprint) -> None:
        self.layers = header.layers
        self._footprint = footprint
        tensors = header.all_tensors
        blocks = ((re.match(r"blk\.(\d+)\.", name), name) for name in tensors)
        self._weights: list[tuple[int | None, str, int]] = [
            (int(block[1]), name, tensors[name].size) for block, name in blocks if block and int(block[1]) < self.layers
        ]
        # The embeddings stay on the CPU. Where they are the output layer too, the GPU gets a copy.
        for name in tensors.keys() & {"output.weight", "token_embd.weight"}:
            is_output = name == "output.weight" or "output.weight" not in tensors
            self._weights.append((self.layers - 1 if is_output else None, name, tensors[name].size))

    def count(self, asked: int | None) -> int:
        return self.layers if asked is None or asked == ALL_LAYERS else min(asked, self.layers)

    def fit(self, wanted: Offload, layers: int, room: Bytes, tokens: int) -> Offload | None:
        """Spreads the last `layers` in proportion to each GPU's room, as nearly as whole layers allow."""
        sizes, pinned, spills, workspace = self._parts(wanted.overrides, layers, len(room), tokens)
        if (pinned > room.clip(0)).any():
            return None
        room = (room - pinned - workspace).clip(0)
        share = float(max(1, sizes.sum()) / max(1, room.sum()))
        while share <= 1:
            share, counts = min(1, share * 1.02), list[int]()
            for limit in room * share:
                counts.append(int(sizes[sum(counts) :].cumsum().searchsorted(limit, "right")) if limit else 0)
            if sum(counts) == layers:
                return wanted._replace(layers=tuple(counts), spills=spills)
            if share == 1:
                break
        return None

    def force(self, wanted: Offload, layers: int, room: Bytes, tokens: int) -> Offload:
        """Whether it fits or not. A GPU whose room is -inf gets nothing."""
        boundless = np.where(np.isfinite(room), room.clip(1) * 2.0**50, 0)
        offload = self.fit(wanted, layers, room, tokens) or self.fit(wanted, layers, boundless, tokens)
        return offload if offload and layers else ON_CPU

    def load(self, offload: Offload, gpus: int, tokens: int) -> Bytes:
        if not offload.uses_gpu:
            return np.zeros(gpus)
        sizes, pinned, _, workspace = self._parts(offload.overrides, sum(offload.layers), gpus, tokens)
        held = np.array([part.sum() for part in np.split(sizes, np.cumsum(offload.layers)[:-1])]) + pinned
        loads: Bytes = held + workspace * (held > 0)
        return loads

    def _parts(
        self, overrides: Sequence[Override], layers: int, gpus: int, tokens: int
    ) -> tuple[Bytes, Bytes, bool, float]:
        """Each offloaded layer's size, what overrides pin to each GPU, whether weights spill, and the workspace."""
        sizes, workspace = self._footprint.at(tokens)
        pinned, spilled, first = np.zeros(gpus), np.zeros(self.layers), self.layers - layers
        for layer, name, size in self._weights:
            device = next((device for pattern, device in overrides if re.search(pattern, name)), None)
            if device is not None and device != CPU:
                pinned[device] += size
            elif layer is not None:
                (spilled if device == CPU or layer < first else sizes)[layer] += size
        # For a prompt, a GPU borrows the CPU's weights, a layer at a time.
        return sizes[first:], pinned, bool(spilled.any()), workspace + spilled.max()


def plan_offload(
    target: Header, has_head: bool, drafts: Sequence[Header], wishes: Wishes, notice: Callable[[str], None]
) -> Budget:
    """What -ngl and -ngld ask for is done, whatever it takes. By default the target is served first."""
    gpus = devices.gpus(wishes.peers)
    overrides = tuple((pattern, _index_of(name, gpus)) for pattern, name in wishes.overrides)
    draft_layers = wishes.target_layers if wishes.draft_layers is None else wishes.draft_layers
    if not gpus and (wishes.target_layers or draft_layers):
        notice(
            "llama.cpp sees no GPU, so the models run on the CPU. To build it for one: "
            f'CMAKE_ARGS="-DGGML_{"METAL" if sys.platform == "darwin" else "CUDA"}=on" {REINSTALL}'
        )
    if not gpus or wishes.target_layers == draft_layers == 0:
        return Budget(ON_CPU, [ON_CPU] * len(drafts))

    tokens = wishes.context or min(BUDGETED_CONTEXT, target.count("context_length") or BUDGETED_CONTEXT)
    free = np.array([gpu.free_bytes - MARGIN_BYTES for gpu in gpus], float)
    is_local, base = np.array([gpu.is_local for gpu in gpus]), Offload(peers=wishes.peers)
    placed: list[tuple[_Model, Offload]] = []

    @cache  # A draft may be placed twice.
    def measure(header: Header, is_target: bool, with_head: bool) -> _Model:
        whole = base._replace(layers=(*[0] * (len(gpus) - 1), header.layers))
        placement = Placement(1, whole, *wishes.cache_types)
        return _Model(header, footprint_of(header, placement, is_target, with_head))

    def room(tokens: int) -> Bytes:
        left: Bytes = free - sum(model.load(offload, len(gpus), tokens) for model, offload in placed)
        return left

    def place_draft(header: Header, notice: Callable[[str], None]) -> Offload:
        """On this machine, since its passes are many and short, and on one GPU."""
        if not is_local.any() or draft_layers == 0:
            return ON_CPU
        model, local = measure(header, False, heads.is_head_only(header)), np.where(is_local, room(tokens), -np.inf)
        layers = model.count(draft_layers)
        offload = model.force(base, layers, np.where(np.arange(len(gpus)) == local.argmax(), local, -np.inf), tokens)
        if wishes.draft_layers is None and (model.load(offload, len(gpus), tokens) > local.clip(0)).any():
            notice(f"{header.path.name} runs on the CPU: the GPU has no room for it. -ngld overrides that.")
            return ON_CPU
        placed.append((model, offload))
        return offload

    model = measure(target, True, has_head)
    expert_layers = target.layers - 1 if target.count("expert_count") else 0
    wanted = base._replace(overrides=overrides + experts_on_cpu(range(min(wishes.cpu_expert_layers, expert_layers))))
    # A draft needs its room on one GPU, so it chooses first, unless that would crowd out some of the target.
    for_drafts = [place_draft(draft, lambda message: None) for draft in drafts]
    layers = model.count(wishes.target_layers)
    is_crowded = wishes.draft_layers is None and not (
        all(offload.uses_gpu for offload in for_drafts) and model.fit(wanted, layers, room(tokens), tokens)
    )
    if is_crowded:
        placed.clear()
    if wishes.target_layers is None:
        for_target = _most_that_fits(model, wanted, expert_layers, room(tokens), tokens, notice)
    else:
        for_target = model.force(wanted, layers, room(tokens), tokens)
    placed.append((model, for_target))
    for_drafts = [place_draft(draft, notice) for draft in drafts] if is_crowded else for_drafts
    left, per_token = room(tokens), room(tokens) - room(tokens + 1)
    more_tokens = min(left[per_token > 0] / per_token[per_token > 0], default=sys.maxsize)
    return Budget(for_target, for_drafts, tokens + max(0, int(more_tokens)))


def _most_that_fits(
    model: _Model, wanted: Offload, expert_layers: int, room: Bytes, tokens: int, notice: Callable[[str], None]
) -> Offload:
    """Experts leave first: a token reads few of them, and all of everything else."""

    def retreats() -> Iterator[tuple[int, int, str]]:
        yield 0, model.layers, ""
        for spilled in range(1, expert_layers + 1):
            yield spilled, model.layers, f"The experts of {spilled} of the target's layers run on the CPU"
        for layers in range(model.layers - 1, 0, -1):
            yield expert_layers, layers, f"{model.layers - layers} of the target's layers run on the CPU"

    for spilled, layers, message in retreats():
        overrides = wanted.overrides + experts_on_cpu(range(spilled))
        if offload := model.fit(wanted._replace(overrides=overrides, is_fitted=bool(message)), layers, room, tokens):
            if message:
                notice(f"{message}: the GPU has no room for them. -ngl overrides that.")
            return offload
    notice("The target runs on the CPU: the GPU has no room for it. -ngl overrides that.")
    return ON_CPU


def _index_of(name: str, gpus: Sequence[devices.Gpu]) -> int:
    """llama.cpp writes a peer's device as RPC0[HOST:PORT], counting from 0 on each peer."""
    indices = {"CPU": CPU} | {gpu.name: index for index, gpu in enumerate(gpus)}
    spellings = {known.lower(): index for known, index in indices.items()}
    for index, gpu in enumerate(gpus):
        on_peer = [other.description for other in gpus[:index]].count(gpu.description)
        spellings[f"rpc{on_peer}[{gpu.description}]".lower()] = index
    if name.lower() not in spellings:
        raise UsageError(f"--override-tensor names the device {name}. Use one of those here: {', '.join(indices)}.")
    return spellings[name.lower()]
