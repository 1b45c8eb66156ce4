"""Decides, before anything loads, which layers go to the GPU."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import REINSTALL
from specdec_cli.llama.model import SNAPSHOTS
from specdec_cli.llama.placement import devices
from specdec_cli.llama.weights import ALL_LAYERS

WORKSPACE_BYTES = 512 << 20  # For one model's compute buffers.
BUDGETED_CONTEXT = 4096  # Tokens, unless -c says otherwise.
_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 1.07, "f8_e4m3": 1}  # The other types take at most 0.75.
_WITH_SNAPSHOTS = ("nemotron_h", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen4exp")  # Of those with `ssm` keys.


class Offload(NamedTuple):
    target: int
    drafts: int | None  # None if they must be left out.


def plan_offload(
    target: Header,
    drafts: Sequence[Header],
    asked: tuple[int | None, int | None],
    context: int | None,
    cache_types: tuple[str, str],
    notice: Callable[[str], None],
) -> Offload:
    """What -ngl and -ngld ask for is done, whatever it takes. By default the target is served first."""
    target_layers, draft_layers = asked[0], asked[0] if asked[1] is None else asked[1]
    gpus = devices.gpus()
    if not gpus:
        if any(asked):
            backend = "METAL" if sys.platform == "darwin" else "CUDA"
            notice(
                "llama.cpp sees no GPU, so the models run on the CPU. To build it for one: "
                f'CMAKE_ARGS="-DGGML_{backend}=on" {REINSTALL}'
            )
        return Offload(0, 0)

    def needed(header: Header, layers: int | None) -> float:
        tokens = min(context or BUDGETED_CONTEXT, header.count("context_length") or BUDGETED_CONTEXT)
        share = 1 if layers in (None, ALL_LAYERS) else min(1, (layers or 0) / (header.count("block_count") + 1))
        caches = cache_bytes(header, tokens, cache_types) + state_bytes(header, header is target)
        return share and share * (header.weight_bytes + caches) + WORKSPACE_BYTES

    for_target = needed(target, target_layers)
    for_drafts = sum(needed(draft, draft_layers) for draft in drafts)
    drafts_are_forced = asked[1] is not None
    free = sum(gpu.free_bytes for gpu in gpus) - (for_drafts if drafts_are_forced else 0)
    if target_layers is None:
        target_layers = ALL_LAYERS
        if for_target > free:
            share = max(0, free - WORKSPACE_BYTES) / (for_target - WORKSPACE_BYTES)
            target_layers = int(share * target.count("block_count"))
            notice(f"Only {target_layers} of the target's layers fit on the GPU. -ngl overrides that.")
    if not drafts_are_forced and for_drafts > max(0, free - for_target):
        notice("The draft was left out: the GPU has no room for it beside the target. -ngld 0 runs it on the CPU.")
        return Offload(target_layers, None)
    return Offload(target_layers, ALL_LAYERS if draft_layers is None else draft_layers)


def cache_bytes(header: Header, tokens: int, cache_types: tuple[str, str]) -> float:
    """On the high side where the header lists the KV heads layer by layer."""
    heads = header.count("attention.head_count") or 1
    layers = header.count("block_count") / (header.count("full_attention_interval") or 1)
    head_width = header.count("attention.key_length") or header.count("embedding_length") // heads
    values = layers * (header.count("attention.head_count_kv") or heads) * head_width
    return tokens * values * sum(_BYTES_PER_VALUE.get(kind, 0.75) for kind in cache_types)


def state_bytes(header: Header, is_target: bool) -> int:
    """A recurrent state, which is as large for a short text as for a long one. Counts every layer as recurrent."""
    values = header.count("ssm.inner_size") * (header.count("ssm.state_size") + header.count("ssm.conv_kernel"))
    copies = 1 + SNAPSHOTS if is_target and header.architecture in _WITH_SNAPSHOTS else 1
    return 4 * header.count("block_count") * values * copies
