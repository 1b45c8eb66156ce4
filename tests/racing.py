"""Races on tiny models, and made-up runs for where the figures matter."""

import json
from functools import partial

from specdec_cli.engine import Engine
from specdec_cli.measure.bench.arms import Choices, chosen_arms
from specdec_cli.measure.bench.command import generate_command
from specdec_cli.measure.bench.race import Heat, Plan, Race
from specdec_cli.measure.bench.report import make_report
from specdec_cli.measure.bench.runs import Run
from specdec_cli.measure.bench.suite import Case
from specdec_cli.reporting import Reporter

CASES = [Case(1, "chat", "Tell me about herons."), Case(2, "edit", "one two three one two three one two")]


def race(settings, choices=None, cases=CASES, seconds=600, repeats=1, **plan):
    """Returns the report."""
    arms = chosen_arms(settings, choices or Choices())
    plan = Plan(arms, cases, seconds, repeats, **plan)
    with Engine([arm.settings for arm in arms], Reporter(), "prompts" if plan.depth else "nothing") as engine:
        outcome = Race(engine, plan, Reporter()).run()
        return make_report(engine, plan, outcome, partial(generate_command, profile=None, names_model=True))


def by_name(report):
    return {arm["name"]: arm for arm in report["arms"]}


def made_up_run(decode_seconds, tokens=range(11), first_token_seconds=1.0):
    return Run([*tokens], decode_seconds, first_token_seconds, first_token_seconds + decode_seconds, 0, 0, len(tokens))


def made_up_heats(categories, **runs):
    """Each arm has one run for each of the categories, which stand for different prompts."""
    return [
        Heat(Case(line, category, "Hi"), {name: its[line] for name, its in runs.items()})
        for line, category in enumerate(categories)
    ]


def write_prompts(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
