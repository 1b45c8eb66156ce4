"""Runs one text on specdec's kernels and on llama.cpp's, to compare their logits and their speed."""

import time
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from specdec_cli.config.options import KERNELS, Settings
from specdec_cli.decoding.model import COMMITTED, Logits
from specdec_cli.engine import place
from specdec_cli.llama.cpu.kernel_choice import why_not_ours
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.loaded import load_weights
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.placement.probe import agree_up_to_rounding, relative_difference, sample_tokens
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.reporting import Reporter

PROMPT_TOKENS, WIDTHS, REPEATS = 128, (1, 4, 8), 3


class Timing(NamedTuple):
    prompt_tokens_per_second: float
    pass_seconds: dict[int, float]  # By rows.


class Comparison(NamedTuple):
    agree: bool
    difference: float  # As a share of the logits' spread.
    timings: dict[str, Timing]  # By kernels.


def compare_kernels(header: Header, settings: Settings, placement: Placement, reporter: Reporter) -> Comparison | None:
    """None where ours cannot run, or were turned off. The model is loaded for each in turn, as repacking differs."""
    if settings.kernels == "llama.cpp" or why_not_ours(placement.offload):
        return None
    logits, timings = [], {}
    settings = replace(settings, cache_type_k="f16", cache_type_v="f16")  # A quantised cache would magnify rounding.
    with reporter.task("Comparing kernels", len(KERNELS)) as advance:
        for kernels in KERNELS:
            wanted = place(
                header, replace(settings, kernels=kernels), placement.threads, placement.offload, reporter.notice
            )
            with closing(load_weights(header, wanted, False, reporter.notice)) as weights:
                if weights.placement != wanted:
                    return None
                rows, timings[kernels] = _run(weights)
            logits.append(rows)
            advance(1)
    ours, theirs = logits
    return Comparison(agree_up_to_rounding(ours, theirs), relative_difference(ours, theirs), timings)


def _run(weights: Weights) -> tuple[Logits, Timing]:
    """Noise only ever slows a pass, so each figure is the best of a few."""
    tokens = sample_tokens(weights.vocabulary, PROMPT_TOKENS + REPEATS * sum(WIDTHS))
    with closing(LlamaModel(weights, len(tokens), is_target=True)) as model:
        model.prefill(tokens[:1], lambda amount: None)  # Pages the weights in.
        started = time.perf_counter()
        logits = [model.prefill(tokens[:PROMPT_TOKENS], lambda amount: None)[None].copy()]
        timing = Timing(PROMPT_TOKENS / (time.perf_counter() - started), {})
        for width in WIDTHS * REPEATS:
            started = time.perf_counter()
            rows = model.extend(tokens[model.length :][:width], range(COMMITTED, width - 1), width, width)
            seconds = time.perf_counter() - started
            timing.pass_seconds[width] = min(seconds, timing.pass_seconds.get(width, seconds))
            logits.append(rows.copy())
            model.commit(range(width))
    return np.concatenate(logits), timing
