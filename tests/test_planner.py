"""The planner's decisions, replayed on made-up answers against a simulated clock."""

import random
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from specdec_cli.config.options import Settings
from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.tree import Distribution
from specdec_cli.drafting import width_keeper
from specdec_cli.drafting.planner import Planner
from specdec_cli.measure.pair.simulation import Recording, simulate
from tools.curves import CURVES, machines
from tools.replay import speedups, spoil

PROMPT = list(range(40))


def prose(tokens=256, seed=0):
    """No token repeats. The draft is honest about its chances, and its second choice is often the right one."""
    pick, answer, forecasts = random.Random(seed), list(range(100, 100 + tokens)), []
    for token in answer:
        top = pick.choice([0.4, 0.5, 0.7, 0.9, 0.98, 0.99])
        probs, ranked = [top, (1 - top) * 0.6, (1 - top) * 0.2], [token + 10_000 * rank for rank in (1, 2, 3, 4)]
        ranked[pick.choices(range(4), [*probs, 1 - sum(probs)])[0]] = token
        forecasts.append(Distribution(np.array(ranked[:3]), np.array(probs)))
    return Recording(PROMPT, answer, None, forecasts)


def copying(tokens=256):
    text = list(range(100, 100 + tokens))
    return Recording([*text, 1, 2], text, None)


@pytest.fixture
def drafts(monkeypatch):
    """Each draft that the planner makes."""
    made, propose = [], Planner.propose
    monkeypatch.setattr(Planner, "propose", lambda *arguments: made.append(propose(*arguments)) or made[-1])
    return made


def branches(draft):
    return any(len(node.children) > 1 for node in [draft.root, *draft.root.descendants()])


def scaled(costs, factors):
    return CostTable({width: seconds * factors(width) for width, seconds in costs.base.items()}, costs.growth)


def test_where_a_change_of_width_is_dear_the_width_seldom_changes(drafts, monkeypatch):
    recordings = [prose(seed=seed) for seed in range(3)]
    kept = np.mean(speedups(recordings, "auto", "cuda"))
    assert np.mean(np.diff([draft.min_width for draft in drafts]) != 0) < 0.15
    assert machines("cuda")[1].costs.widths[0] == 2 and machines("q4")[1].costs.widths[0] == 1
    monkeypatch.setattr(width_keeper, "CHANGES_PER_MOVE", 0)
    assert kept > 1.02 * np.mean(speedups(recordings, "auto", "cuda"))


def test_a_paused_draft_comes_back_though_no_single_round_repays_the_change_of_width():
    good = prose(400)
    recording = replace(good, forecasts=[*spoil(good).forecasts[:60], *good.forecasts[60:]])
    target, draft = machines("flat")
    target.costs.change = (0.03, 0.03)
    assert simulate(recording, Settings(), target, draft).paused_tokens < 200


@pytest.mark.parametrize("curve", CURVES)
def test_auto_is_as_fast_as_any_other_strategy(curve):
    recordings = [prose(seed=seed) for seed in range(2)]
    others = ("plain", "fixed:1", "fixed:3", "fixed:7", "threshold", "tree", "lookup")
    best = max(np.mean(speedups(recordings, name, curve)) for name in others)
    assert np.mean(speedups(recordings, "auto", curve)) > 0.96 * best


@pytest.mark.parametrize("curve", CURVES)
def test_a_useless_draft_costs_under_five_percent_and_is_said_to_be_paused(curve):
    assert speedups([spoil(prose())], "auto", curve)[0] > 0.95
    assert simulate(spoil(prose()), Settings(), *machines(curve)).paused_tokens > 200


@pytest.mark.parametrize("curve", ["flat", "q8-slow-memory"])
def test_drafting_resumes_when_the_draft_recovers(curve):
    good = prose(768)
    recording = Recording(PROMPT, good.answer, None, [*spoil(good).forecasts[:256], *good.forecasts[256:]])
    assert simulate(recording, Settings(), *machines(curve)).accepted > 200


def test_it_branches_on_a_flat_curve(drafts):
    simulate(prose(), Settings(), *machines("flat"))
    assert sum(map(branches, drafts)) > len(drafts) / 2


@pytest.mark.parametrize("curve", ["steep", "q4-llama.cpp"])
def test_it_never_branches_on_a_steep_curve(drafts, curve):
    simulate(prose(), Settings(), *machines(curve))
    assert drafts and not any(map(branches, drafts))


def test_it_stays_below_a_cliff(drafts):
    simulate(prose(), Settings(), *machines("cliff"))
    assert max(draft.min_width for draft in drafts) == 8


@pytest.mark.parametrize(("curve", "least", "most"), [("f16-llama.cpp", 2, 4), ("q8-fast-memory", 1, 2)])
def test_an_untried_draft_gets_more_steps_where_they_are_cheap(drafts, curve, least, most):
    simulate(spoil(prose()), Settings(), *machines(curve))
    assert max(len(node.path) for draft in drafts[:2] for node in draft.root.descendants()) in range(least, most + 1)


def test_a_draft_that_is_known_to_read_prompts_quickly_is_given_a_longer_one():
    recording = replace(prose(64), prompt=list(range(1000, 2000)))
    target, draft = machines("q8-slow-memory")
    assert simulate(recording, Settings(), target, draft).drafted == 0
    believed = draft.costs.as_stored()
    believed.observe_prompt(100, 100, believed.prompt_seconds(100, 100) / 10)
    assert simulate(recording, Settings(), target, draft._replace(believed=believed.as_stored())).drafted > 30


@pytest.mark.parametrize("curve", ["q8-slow-memory", "f16-llama.cpp", "f16"])
def test_a_long_prompt_is_not_read_for_a_short_answer_but_is_for_a_long_one(curve):
    def job_seconds(tokens, strategy):
        answer = prose(tokens)
        recording = replace(answer, prompt=list(range(1000, 3000)), end_token=answer.answer[-1])
        stats = simulate(recording, Settings(strategy=strategy), *machines(curve))
        return stats.prefill_seconds + stats.decode_seconds

    assert job_seconds(30, "auto") < 1.03 * job_seconds(30, "plain")
    assert job_seconds(600, "auto") < 0.95 * job_seconds(600, "plain")


def test_a_slow_prompt_is_half_believed_and_a_short_one_not_at_all():
    costs = CostTable({1: 0.01, 16: 0.032}, (0, 0), prompt_share=0.2)
    costs.observe_prompt(8, 500, 1e-6)
    costs.observe_prompt(100, 100, 4 * costs.prompt_seconds(100, 100))
    assert costs.prompt_seconds(1000, 1000) == pytest.approx(0.8)


def test_it_pads_to_a_wider_pass_that_is_cheaper(drafts):
    simulate(prose(), Settings(draft_max=5), *machines("q8-llama.cpp"))
    widths = {draft.min_width for draft in drafts}
    assert 6 not in widths and 4 in widths


def test_copied_text_nears_the_ceiling_without_a_draft():
    costs = machines("q8")[0].costs.base
    assert speedups([copying()], "auto-alone", "q8")[0] > 0.85 * 32 * costs[1] / costs[32]


def test_a_prediction_with_a_few_wrong_lines_gains_much_and_a_useless_one_costs_little():
    recording = prose(400)
    text = list(recording.answer)
    edited = [*text[:80], *range(9000, 9010), *text[90:200], *range(9010, 9020), *text[200:300], *text[310:]]
    shuffled = random.Random(0).sample(text, len(text))
    good, useless, none = speedups([replace(recording, prediction=p) for p in (edited, shuffled, ())], "auto", "q8")
    assert good > 1.4 * none
    assert useless > 0.97 * none


def test_dear_rollbacks_make_it_guess_less():
    target, draft = machines("q8-slow-memory")
    cheap = simulate(prose(), Settings(), target, draft)
    dear = simulate(prose(), Settings(), target._replace(max_leaves=1, replays_on_rejection=True), draft)
    assert dear.drafted - dear.accepted < (cheap.drafted - cheap.accepted) / 2


@pytest.mark.parametrize(
    ("of_target", "of_draft"),
    [
        pytest.param(lambda width: 3, lambda width: 3, id="all too slow"),
        pytest.param(lambda width: 1 / 3, lambda width: 1 / 3, id="all too fast"),
        pytest.param(lambda width: 3 if width > 1 else 1, lambda width: 1, id="wide passes too slow"),
        pytest.param(lambda width: 3 if width == 1 else 1, lambda width: 1, id="one row too slow"),
        pytest.param(lambda width: 1 / 3 if width == 16 else 1, lambda width: 1, id="one width too fast"),
        pytest.param(lambda width: 1, lambda width: 3, id="the draft too slow"),
    ],
)
def test_a_table_that_is_three_times_wrong_recovers(of_target, of_draft):
    target, draft = machines("q8-slow-memory")
    misled = target._replace(believed=scaled(target.costs, of_target))
    misled_draft = draft._replace(believed=scaled(draft.costs, of_draft))
    simulate(prose(512, seed=1), Settings(), misled, misled_draft)
    best = simulate(prose(), Settings(), target, draft).decode_seconds
    assert simulate(prose(), Settings(), misled, misled_draft).decode_seconds < 1.08 * best


def test_wild_timings_leave_a_table_that_recovers():
    pick, truth = random.Random(0), machines("q8")[0].costs
    costs = deepcopy(truth)
    for step in range(3000):
        width, slowdown = pick.choice([1, 1, 1, 4, 8]), pick.choice([1, 1, 3, 30]) if step < 2900 else 1
        costs.observe(width, 50 + step % 200, truth.base[width] * slowdown)
    seconds = dict(zip(costs.widths, costs.seconds(150), strict=True))
    assert [seconds[width] for width in (1, 4, 8)] == pytest.approx(
        [truth.base[width] for width in (1, 4, 8)], rel=0.15
    )


def test_one_slow_pass_changes_little():
    costs = machines("q8")[0].costs
    for seconds in [0.045] * 20 + [5.0]:
        costs.observe(1, 0, seconds)
    assert costs.base[1] < 0.051
