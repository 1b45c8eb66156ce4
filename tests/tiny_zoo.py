"""Tiny models that are written once and shared by the tests that run them through the engine."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import pytest

from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.model import COMMITTED
from specdec_cli.engine import Engine
from specdec_cli.llama import loaded
from specdec_cli.llama.cpu.kernel_choice import why_not_ours
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.placement.offload import ON_CPU
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.reporting import Reporter
from tests.tiny_models import write_model

SAMPLERS = ({"temp": 0.0}, {"temp": 0.9, "seed": 7, "repeat_penalty": 1.1})

needs_our_kernels = pytest.mark.skipif(bool(why_not_ours()), reason=why_not_ours() or "")
BOTH_KERNELS = (pytest.param("specdec", marks=needs_our_kernels), "llama.cpp")


@pytest.fixture
def tiny(tmp_path_factory, monkeypatch):
    """Takes the options of `write_model`. These files are sound, so they skip the rehearsal, which starts a process."""
    monkeypatch.setattr(loaded, "rehearse", lambda *arguments: None)

    def find(architecture="llama", **options):
        name = "-".join([architecture, *(f"{key}_{value}" for key, value in sorted(options.items()))])
        path = tmp_path_factory.getbasetemp() / "zoo" / f"{name}.gguf"
        return path if path.exists() else write_model(path, architecture, **options)

    return find


@pytest.fixture
def rewritable(tiny):
    """Loads a tiny model without the engine, and so with the cache in cell order."""
    with ExitStack() as stack:

        def load(architecture="llama", threads=1, cache_type="f16", kernels="by head", **options):
            if kernels != "llama.cpp" and (reason := why_not_ours()):
                pytest.skip(reason)
            placement = Placement(threads, ON_CPU, cache_type, cache_type, kernels)
            weights = Weights(Header(tiny(architecture, **options)), placement)
            stack.callback(weights.close)
            model = LlamaModel(weights, 4096, is_target=True)
            stack.callback(model.close)
            model.reserve(1000)  # Or the prompt would replace the context, and what a test has patched in it.
            return model

        yield load


def resumes_anywhere(architecture, kernels):
    """Whether a prompt is reused to the very token. Otherwise it is in steps of 64 or 128."""
    return kernels == "specdec" and architecture in ("llama", "moe")


def letters(count, seed=0):
    """Text of one token a character, with phrases that come back so that lookup has something to guess."""
    generator = np.random.default_rng(seed)
    phrases = ["".join(map(chr, generator.integers(97, 123, 9))) + " " for _ in range(12)]
    return "".join(generator.choice(phrases, count // 10 + 1))[:count]


def logits_in_passes(model, text, widths):
    """Of every token, from passes of these widths."""
    model.restore([], None)
    rows = []
    for start, end in pairwise(accumulate(widths, initial=0)):
        width = end - start
        rows.append(model.extend(text[start:end], range(COMMITTED, width - 1), width, width).copy())
        model.commit(range(width))
    return np.concatenate(rows)


def engine_for(*variants, reuse="nothing"):
    return Engine(variants, Reporter(), reuse)


def make_drafting_pay(engine, monkeypatch):
    """Tiny targets are too quick for `auto` to draft for. This one seems slow, and the same at every width."""
    calibration = engine.target.calibration("exact", Reporter())
    slow = replace(calibration, costs=CostTable(dict.fromkeys(calibration.costs.widths, 1.0)))
    monkeypatch.setattr(CostTable, "observe", lambda *arguments: None)
    monkeypatch.setattr(engine.target, "calibration", lambda role, reporter: slow)


def record_logits(engine):
    """Returns a list that receives the logits after each of the target's prompts. Equal text would hide rounding."""
    rows, model = [], engine.target.model
    prefill = model.prefill

    def recording(prompt, advance):
        rows.append(prefill(prompt, advance).copy())
        return rows[-1]

    model.prefill = recording
    return rows
