"""Bench's statistics and advice, on made-up runs."""

import numpy as np
import pytest
from scipy import stats

from specdec_cli.measure.bench.advice import advise
from specdec_cli.measure.bench.estimates import geometric_mean
from specdec_cli.measure.bench.report import arm_figures, cost_curve
from tests.racing import made_up_heats, made_up_run


@pytest.mark.parametrize("prompts", [2, 3, 4, 6, 12, 80])
def test_without_repeats_the_interval_is_students_over_the_prompts(prompts):
    logs = np.random.default_rng(prompts).normal(0.2, 0.1, prompts)
    low, high = stats.ttest_1samp(logs, 0).confidence_interval(0.95)
    estimate = geometric_mean([ratio] for ratio in np.exp(logs))
    assert estimate.value == pytest.approx(stats.gmean(np.exp(logs)))
    assert np.log([estimate.low, estimate.high]) - logs.mean() == pytest.approx([low, high] - logs.mean(), rel=0.005)


def test_with_repeats_the_interval_holds_the_truth_19_times_in_20():
    random, truths, held = np.random.default_rng(0), np.log([0.8, 1.0, 1.5, 2.5]), 0
    for _ in range(5000):
        ratios = [np.exp(random.normal(truth, 0.1, count)) for truth, count in zip(truths, (3, 3, 2, 2), strict=True)]
        estimate = geometric_mean(map(list, ratios))
        held += estimate.low < np.exp(truths.mean()) < estimate.high
    assert 0.94 < held / 5000 < 0.96


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([1.3, 1.32, 1.28], "faster"),
        ([0.84, 0.85, 0.83], "slower"),
        ([1.05, 0.96, 1.02], "no difference"),
        ([1.01, 1.011, 1.012], "no difference"),
        ([0.9, 2.5, 1.4], "too uneven to tell"),
        ([0.5, 2.1], "too uneven to tell"),
        ([1.5], "too few runs to tell"),
        ([], "too short to time"),
    ],
)
def test_verdicts(ratios, verdict):
    assert geometric_mean([ratio] for ratio in ratios).verdict == verdict


def test_plain_against_plain_reads_as_no_difference():
    random = np.random.default_rng(0)
    verdicts = [geometric_mean(np.exp(random.normal(0, 0.04, (12, 3))).tolist()).verdict for _ in range(200)]
    assert verdicts.count("no difference") >= 198


def test_figures_by_arm_and_by_category():
    ours = [made_up_run(2.5), made_up_run(10, tokens=range(1, 12), first_token_seconds=3)]
    ours[0].drafted, ours[0].accepted, ours[0].target_passes = 8, 6, 5
    heats = made_up_heats(["edit", "chat"], baseline=[made_up_run(10)] * 2, ours=ours, peer=[made_up_run(20)] * 2)
    figures = arm_figures(heats, "ours", "baseline", ["peer"])
    expected = {"speedup": 2, "worst_speedup": 1, "tokens_per_second": 2, "first_token_seconds": 2, "job_seconds": 8.25}
    expected |= {"acceptance_rate": 0.75, "tokens_per_pass": 22 / 16, "same_text_runs": 1, "same_text": False}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert figures["against"]["peer"]["speedup"] == pytest.approx(4)
    edit, chat = figures["categories"].values()
    assert (edit["speedup"], edit["same_text"], chat["same_text"]) == (pytest.approx(4), True, False)


def test_the_ceiling_is_the_best_width_of_a_curve_with_a_cliff():
    assert cost_curve({1: 1.0, 4: 1.25, 8: 2.0, 16: 16.0})["ceiling"] == 4


def arm(name, decode_seconds, first_token_seconds=1.0, loading=None, tokens=range(11), **about):
    """Against a baseline that takes 1 s and then 10 s."""
    runs = [made_up_run(decode_seconds, tokens, first_token_seconds)] * 3
    heats = made_up_heats("abc", baseline=[made_up_run(10)] * 3, ours=runs)
    drafts = [] if loading is None else [{"bytes": 150e6, "load_seconds": loading}]
    usual = {"program": "specdec", "strategy": "auto", "accept": "match", "fast_math": False, "drafts": drafts}
    return arm_figures(heats, "ours", "baseline", ()) | usual | about | {"name": name}


@pytest.mark.parametrize(
    ("arms", "advised", "words"),
    [
        ([arm("draft", 6, loading=0.2), arm("lookup", 9)], "draft", "is worth its 150 MB and 0.20 s"),
        ([arm("draft", 6, loading=4), arm("lookup", 9)], "lookup", "does not earn its 150 MB and 4.00 s"),
        ([arm("draft", 8.9, loading=0), arm("lookup", 9)], "lookup", "1.10x"),
        ([arm("draft", 6, 5, loading=0), arm("lookup", 9)], "lookup", "does not earn"),
        ([arm("draft", 12, loading=0), arm("lookup", 11)], "baseline", "No arm"),
        ([arm("lookup", 10.1)], "lookup", "0.99x"),
        ([arm("relaxed", 2, accept="relaxed"), arm("peer", 2, program="llama-server")], "baseline", "No arm"),
        ([arm("short", 2, tokens=range(3)), arm("lookup", 9)], "lookup", "1.10x"),
        ([arm("auto", 9), arm("auto --fast-math", 6, fast_math=True)], "auto", "make auto 1.50x as fast"),
        ([arm("auto", 0, tokens=[1]), arm("auto --fast-math", 6, fast_math=True)], "baseline", "No arm"),
    ],
)
def test_advice_counts_loading_memory_and_the_text(arms, advised, words):
    name, reasons = advise([arm("baseline", 10, strategy="plain"), *arms], fast_math=False, seconds=60)
    assert name == advised
    assert words in " ".join(reasons)


@pytest.mark.parametrize("verdict", ["too uneven to tell", "too few runs to tell"])
def test_without_evidence_the_advice_is_to_measure_for_longer(verdict):
    arms = [arm("baseline", 10, strategy="plain"), arm("auto", 13, loading=0.1, verdict=verdict), arm("lookup", 9)]
    name, (reason,) = advise(arms, fast_math=False, seconds=30)
    assert name == "auto"
    assert "do not show" in reason and "--time 120 --repeats 12" in reason and "earn" not in reason
