"""Bench's arms and its schedule, on tiny models and a scripted clock."""

from collections import defaultdict
from dataclasses import replace

import pytest

from specdec_cli.config.options import Settings
from specdec_cli.decoding.costs import CostTable
from specdec_cli.engine import Engine
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.loaded import LoadedModel
from specdec_cli.measure.bench import race as race_module
from specdec_cli.measure.bench.arms import Choices, chosen_arms, with_baseline
from specdec_cli.measure.bench.race import WARM_UP
from specdec_cli.measure.bench.runs import EngineRunner
from specdec_cli.ui.bench_report import bench_blocks
from specdec_cli.ui.document import markdown
from tests.racing import CASES, by_name, made_up_run, race
from tests.running import settings_for
from tests.tiny_models import DRAFT_NOISE, write_model

TWO_ARMS = Choices(["fixed", "lookup"])


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("race")
    draft = write_model(folder / "draft.gguf", noise=DRAFT_NOISE)
    return settings_for(write_model(folder / "target.gguf"), model_draft=draft, max_tokens=16)


class Script:
    """Each run takes a second, and reports whatever `result` makes up."""

    def __init__(self):
        self.calls = []
        self.result = lambda name: made_up_run(10)

    def run(self, runner, job):
        self.calls.append((runner.name, job.prompt, job.learn))
        runner.check()
        return self.result(runner.name)


@pytest.fixture
def script(monkeypatch):
    script = Script()
    monkeypatch.setattr(EngineRunner, "run", lambda runner, job: script.run(runner, job))
    monkeypatch.setattr(race_module, "monotonic", lambda: len(script.calls))
    return script


@pytest.mark.parametrize(
    ("values", "choices", "names"),
    [
        ({}, {}, "auto"),
        ({"model_draft": "d"}, {}, "auto|fixed|auto, no draft"),
        ({"model_draft": "d", "strategy": "tree"}, {}, "auto|fixed|tree|auto, no draft"),
        ({"model_draft": "d"}, {"rules": ["relaxed"]}, "auto|fixed relaxed|auto, no draft"),
        (
            {"model_draft": "d"},
            {"strategies": ["auto", "lookup", "fixed"], "rules": ["rejection", "relaxed"]},
            "auto|lookup rejection|lookup|fixed rejection|fixed relaxed",
        ),
        (
            {},
            {"strategies": ["plain", "fixed"], "drafts": ["a.gguf", "o/r:Q4"], "draft_maxes": [0, 4]},
            "plain|fixed max 0 a|fixed max 4 a|fixed max 0 r:Q4|fixed max 4 r:Q4",
        ),
        ({}, {"strategies": ["auto"], "drafts": ["/home/me/a.gguf", "b/a.gguf"]}, "auto a (1)|auto a (2)"),
    ],
)
def test_every_combination_that_makes_sense_is_an_arm(values, choices, names):
    arms = chosen_arms(Settings(**values), Choices(**choices))
    assert "|".join(arm.name for arm in arms) == names
    for arm in arms:
        arm.settings.check_combination()


def test_a_rule_that_no_strategy_takes_is_refused(settings):
    with pytest.raises(UsageError, match="cannot go with --strategy auto"):
        race(settings, Choices(["auto"], rules=["rejection"]))


def test_where_plain_pads_the_baseline_does_not():
    arms = with_baseline(chosen_arms(Settings(model_draft="d"), Choices(["auto", "plain"])), pads_single_rows=True)
    assert [(arm.name, arm.settings.fast_math, arm.settings.model_draft) for arm in arms] == [
        ("baseline", True, None),
        ("plain", False, None),
        ("auto", False, "d"),
    ]


def test_arms_are_warmed_up_and_then_take_every_place_without_learning(settings, script):
    race(settings, TWO_ARMS, repeats=3)
    warm_up, *heats = (script.calls[start : start + 3] for start in range(0, len(script.calls), 3))
    assert warm_up == [(name, WARM_UP, True) for name in ("baseline", "fixed", "lookup")]
    assert [{call[1:] for call in heat} for heat in heats] == [{(case.prompt, False)} for case in CASES] * 3
    assert len({tuple(name for name, _, _ in heat) for heat in heats}) == 6


def test_the_budget_ends_the_race_and_only_whole_heats_count(settings, script):
    report = race(settings, TWO_ARMS, seconds=11, repeats=100)
    assert (report["ended_by"], report["seconds"], len(report["runs"])) == ("time", 11, 6)
    assert "until the time budget ran out" in markdown(bench_blocks(report))


def test_a_budget_too_small_for_one_heat_names_the_flag(settings, script):
    with pytest.raises(SpecdecError, match="Raise --time"):
        race(settings, TWO_ARMS, seconds=5)


def test_a_slow_model_gets_shorter_answers(settings, script):
    lengths = [race(replace(settings, max_tokens=None), TWO_ARMS, seconds=s)["max_tokens"] for s in (60, 600, 6000)]
    assert 24 == lengths[0] < lengths[1] < lengths[2] == 96


def test_ctrl_c_reports_what_has_finished(settings, script):
    def result(name):
        if len(script.calls) == 8:
            raise KeyboardInterrupt
        return made_up_run(10)

    script.result = result
    report = race(settings, TWO_ARMS)
    assert (report["ended_by"], report["prompts"], len(report["runs"])) == ("interrupt", 1, 3)


def test_a_loss_leads_the_report_and_plain_is_advised(settings, script):
    script.result = lambda name: made_up_run({"baseline": 10, "plain": 10, "fixed": 12.5}[name])
    text = markdown(bench_blocks(race(settings, Choices(["plain", "fixed"]))))
    assert text.startswith("**Speculation ran at only 0.80x the speed of plain decoding")
    assert text.split("\n")[2] == f"    specdec generate -m {settings.model} --threads 1 --strategy plain"


def test_an_arm_whose_answers_are_one_token_long_gets_no_speed(settings, script):
    script.result = lambda name: made_up_run(0, tokens=[1]) if name == "fixed" else made_up_run(10)
    report = race(settings, Choices(["fixed"]))
    assert (by_name(report)["fixed"]["speedup"], report["advice"]["arm"]) == (None, "baseline")
    assert "fixed: n/a plain decoding, too short to time." in markdown(bench_blocks(report))


def test_a_model_with_few_exact_widths_is_also_timed_with_fast_math(settings, script, monkeypatch):
    calibration = LoadedModel.calibration

    def padded(loaded, role, reporter):
        real = calibration(loaded, role, reporter)
        return replace(real, costs=CostTable({2: 0.1, 3: 0.1})) if role == "exact" else real

    def result(name):
        tokens = range(1, 12) if name in ("baseline", "auto --fast-math") else range(11)
        return made_up_run({"auto": 8, "auto --fast-math": 4}.get(name, 10), tokens)

    monkeypatch.setattr(LoadedModel, "calibration", padded)
    script.result = result
    report = race(replace(settings, model_draft=None))
    same_text = {arm["name"]: arm["same_text"] for arm in report["arms"]}
    assert same_text == {"baseline": False, "plain": True, "auto": True, "auto --fast-math": False}
    assert report["advice"]["command"] == f"specdec generate -m {settings.model} --threads 1"
    assert "--fast-math would make auto 2.00x as fast, and kept the text in 0 of 2 runs." in report["advice"]["reasons"]


def test_one_token_answers_leave_nothing_to_time(settings):
    with pytest.raises(SpecdecError, match="Raise -n"):
        race(replace(settings, max_tokens=1), TWO_ARMS)


def test_repeats_have_equal_greedy_counts_and_plain_text(settings):
    report, counts = race(settings, Choices(["fixed", "threshold", "tree", "lookup"]), repeats=3), defaultdict(list)
    for run in report["runs"]:
        counts[run["arm"], run["line"]].append((run["tokens"], run["drafted"], run["accepted"], run["target_passes"]))
    assert len(counts) == 10
    assert all(repeats == repeats[:1] * 3 for repeats in counts.values())
    assert all(arm["same_text"] for arm in report["arms"])
    accepted = sum(run["accepted"] for run in report["runs"] if run["arm"] == "fixed")
    depths = by_name(report)["fixed"]["acceptance_by_depth"]
    assert sum(depth["accepted"] for depth in depths) == accepted > 0
    assert all(depth["accepted"] <= depth["tested"] for depth in depths)


def test_drafts_lengths_and_rules_reach_the_engine(settings):
    choices = Choices(["fixed"], [settings.model_draft, settings.model], [1, 40], ["match", "relaxed"])
    report = race(settings, choices)
    arms = by_name(report)
    assert arms["fixed max 1 target"]["acceptance_rate"] == 1 > arms["fixed max 1 draft"]["acceptance_rate"]
    assert (arms["fixed max 1 target"]["tokens_per_pass"], arms["fixed max 40 target"]["tokens_per_pass"]) == (
        16 / 9,
        8,
    )
    assert not arms["fixed max 40 relaxed draft"]["same_text"]
    assert "Drafts were limited" in report["notices"][0]


def test_depth_is_read_once_and_the_prompt_every_time(settings, monkeypatch):
    endings, run = [], Engine.run

    def watched(*arguments):
        for round in run(*arguments):
            yield round
        endings.append(round.stats)

    monkeypatch.setattr(Engine, "run", watched)
    report = race(settings, TWO_ARMS, cases=[CASES[0]._replace(prompt="Herons? " * 30)], repeats=2, depth=600)
    assert all(arm["same_text"] for arm in report["arms"])
    assert len(endings) == 9
    assert all(800 < stats.prompt_tokens < 950 and 500 < stats.cached_tokens <= 600 for stats in endings[3:])


def test_a_depth_beyond_the_context_is_named(settings):
    with pytest.raises(UsageError, match="line 1, after --depth 5000"):
        race(settings, TWO_ARMS, depth=5000)
