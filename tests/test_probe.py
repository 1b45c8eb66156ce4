"""Which widths the probe calls exact on each set of kernels, and how its findings are stored."""

import json
import platform

import numpy as np
import pytest

from specdec_cli.decoding.costs import CostTable
from specdec_cli.llama import ggml
from specdec_cli.llama.placement import stored_costs
from specdec_cli.llama.placement.fingerprint import fingerprint
from specdec_cli.llama.placement.probe import EXPERT_KERNEL_ROWS, WIDTHS, Calibration, probe
from tests.tiny_zoo import letters, logits_in_passes


def probed(model, exact=True):
    return probe(model, exact, lambda amount: None)


@pytest.mark.parametrize(
    ("architecture", "weights"),
    [("llama", "Q4_K_M"), ("llama", "F16"), ("llama", "BF16"), ("moe", "Q4_K_M"), ("moe", "Q8_0"), ("gemma3", "Q8_0")],
)
def test_a_covered_model_is_exact_at_every_width(rewritable, architecture, weights):
    found = probed(rewritable(architecture, kernels="specdec", weights=weights))
    assert (tuple(found.costs.widths), found.bit_exact, found.covered) == (WIDTHS, True, True)


@pytest.mark.parametrize(
    ("architecture", "cache_type", "kernels"),
    [
        ("llama", "q8_0", "specdec"),
        ("mamba", "f16", "specdec"),
        ("llama", "f16", "by head"),
        ("llama", "f16", "llama.cpp"),
    ],
)
def test_a_pass_in_which_llama_cpp_has_a_part_is_not_covered(rewritable, architecture, cache_type, kernels):
    assert not probed(rewritable(architecture, 1, cache_type, kernels)).covered


@pytest.mark.parametrize("kernels", ["by head", "llama.cpp"])
def test_experts_on_llama_cpps_kernels_are_never_exact_at_eight_rows(rewritable, monkeypatch, kernels):
    model = rewritable("moe", kernels=kernels)
    extend = model.extend
    monkeypatch.setattr(model, "extend", lambda *given: extend(*given) * 0)  # Every width agrees, as by luck.
    found = probed(model)
    assert found.bit_exact and found.costs.widths[-1] == max(width for width in WIDTHS if width < 8)
    assert probed(model, exact=False).costs.widths[-1] > EXPERT_KERNEL_ROWS


def test_experts_on_llama_cpps_kernels_agree_over_a_long_text_at_the_widths_called_exact(rewritable):
    """The router is of floats, where a lone row rounds differently. Quantised inputs hide that in most rows."""
    model = rewritable("moe", kernels="llama.cpp", seed=2)
    found, text = probed(model), list(letters(1200).encode())
    narrowest, *others = (logits_in_passes(model, text, [width] * (1200 // width)) for width in found.costs.widths)
    assert not found.bit_exact or all(np.array_equal(logits, narrowest[: len(logits)]) for logits in others)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only there has a lone float row a kernel of its own")
@pytest.mark.parametrize("weights", ["F16", "BF16"])
@pytest.mark.parametrize(("exact", "narrowest"), [(True, 2), (False, 1)])
def test_a_lone_float_row_on_llama_cpps_kernels_is_padded_for_the_same_text(rewritable, weights, exact, narrowest):
    # An odd vocabulary keeps the last layer's kernel the same, so that a BF16 row can agree by chance.
    found = probed(rewritable(kernels="llama.cpp", weights=weights, padding=1), exact)
    assert (found.costs.widths[0], found.bit_exact) == (narrowest, exact)


@pytest.mark.parametrize("flags", [(True, False, True), (False, True, False)])
def test_what_it_found_is_stored(tmp_path, flags):
    stored_costs.save_calibration(tmp_path / "costs.json", Calibration(CostTable({1: 0.1, 4: 0.2}), *flags))
    found = stored_costs.load_calibration(tmp_path / "costs.json")
    assert (found.bit_exact, found.by_head, found.covered) == flags
    assert found.costs.base == pytest.approx({1: 0.1, 4: 0.2})


def test_a_cost_file_from_before_our_kernels_is_a_miss(tmp_path):
    old = {"widths": [[1, 0.1, 1]], "growth": [0, 0], "prompt_share": CostTable({1: 0.1}).prompt_share}
    old |= {"bit_exact": True, "streamed": True, "paired": False, "by_head": True}
    (path := tmp_path / "costs.json").write_text(json.dumps(old))
    assert stored_costs.load_calibration(path) is None


def test_an_edited_cost_file_is_a_miss(tmp_path):
    stored_costs.save_calibration(path := tmp_path / "costs", Calibration(CostTable({1: 0.1, 4: 0.2}), False))
    saved = path.read_text()
    for old, new in (('"bit_exact": false', '"bit_exact": true'), ("[4,", "[Infinity,")):
        assert old in saved
        path.write_text(saved.replace(old, new))
        assert stored_costs.load_calibration(path) is None


def test_the_key_holds_every_library_and_the_variables_that_they_read(rewritable, monkeypatch):
    weights = rewritable().weights
    first = fingerprint(weights.header, weights.placement)
    monkeypatch.setenv("LLAMA_API_KEY", "unrelated")
    assert fingerprint(weights.header, weights.placement) == first
    monkeypatch.setenv("GGML_CPU_TILED_MM", "0")
    assert fingerprint(weights.header, weights.placement) != first
    assert any("ggml-cpu" in path.name for path in ggml.library_files())
