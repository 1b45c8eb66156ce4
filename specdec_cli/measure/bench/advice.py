"""Which arm a race recommends, and why. It works on the arms of the report; the first is the baseline."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from specdec_cli.measure.bench.arms import PLAIN, fast_math_name
from specdec_cli.measure.bench.estimates import LARGEST_DISMISSED, UNCLEAR

LEAST_RUNS_FACTOR, MOST_RUNS_FACTOR = 4, 10  # How much longer a run is asked for.
MIN_GAIN = 0.03  # What a draft's memory, or a flag to remember, must buy.
Figures = dict[str, Any]


def advise(arms: Sequence[Figures], fast_math: bool, seconds: float) -> tuple[str, list[str]]:
    """An arm's name, and the reasons. `fast_math` is the user's own choice: no advice changes the text."""
    baseline = arms[0]
    timed = [arm for arm in arms[1:] if arm["program"] == "specdec" and arm["speedup"] and arm["strategy"] != PLAIN]
    safe = [arm for arm in timed if arm["accept"] == "match" and arm["fast_math"] == fast_math]
    best = min(
        [baseline, *(arm for arm in safe if arm["speedup"] > 1 or arm["verdict"] == "no difference")],
        key=lambda arm: _job_seconds(arm, baseline) * (1 + MIN_GAIN * _burdens(arm)),
    )
    drafting = [arm for arm in safe if arm["drafts"]]
    with_draft = best if best["drafts"] else min(drafting, key=lambda arm: _job_seconds(arm, baseline), default=None)
    compared = safe if best is baseline else [best, *filter(None, [with_draft])]
    if unclear := [arm for arm in compared if arm["verdict"] in UNCLEAR]:
        default = next((arm for arm in safe if arm["strategy"] == "auto"), best)
        return default["name"], [_ask_for_more(unclear, seconds)]
    if best is baseline:
        reasons = ["No arm that keeps the text was clearly faster than plain decoding on whole jobs."]
    else:
        speed = _job_seconds(baseline, baseline) / _job_seconds(best, baseline)
        reasons = [f"With {best['name']}, whole jobs ran at {speed:.2f}x the speed of plain decoding."]
    if with_draft:
        megabytes = sum(draft["bytes"] for draft in with_draft["drafts"]) / 1e6
        worth = "is worth" if with_draft is best else "does not earn"
        reasons.append(f"The draft {worth} its {megabytes:,.0f} MB and {_loading(with_draft):.2f} s of loading.")
    return best["name"], [*reasons, *_about_fast_math([arm for arm in timed if arm["verdict"] not in UNCLEAR])]


def _ask_for_more(unclear: Sequence[Figures], seconds: float) -> str:
    """An interval narrows with the root of the number of runs. It must come within half of what counts as a tie."""
    reaches = [math.log(arm["speedup_high"] / arm["speedup"]) for arm in unclear if arm["speedup_high"]]
    factor = min(MOST_RUNS_FACTOR, max(LEAST_RUNS_FACTOR, (2 * max(reaches, default=0) / LARGEST_DISMISSED) ** 2))
    flags = f"--time {60 * math.ceil(factor * seconds / 60)} --repeats {min(1000, round(factor * unclear[0]['runs']))}"
    return (
        "These timings do not show which way is fastest, so there is no reason yet to change anything. "
        f"For an answer, keep the machine idle and run with {flags}."
    )


def _job_seconds(arm: Figures, baseline: Figures) -> float:
    """A whole job, with the draft's loading. Answers that differ may differ in length, so their decoding is scaled."""
    decoding = arm["decode_seconds"] if arm["same_text"] else baseline["decode_seconds"] / arm["speedup"]
    return float(arm["job_seconds"] - arm["decode_seconds"] + decoding + _loading(arm))


def _loading(arm: Figures) -> float:
    return float(sum(draft["load_seconds"] for draft in arm["drafts"]))


def _burdens(arm: Figures) -> int:
    return bool(arm["drafts"]) + bool(arm["strategy"] != "auto")


def _about_fast_math(arms: Sequence[Figures]) -> Iterator[str]:
    by_name = {arm["name"]: arm for arm in arms}
    for exact in arms:
        if fast := by_name.get(fast_math_name(exact["name"])):
            yield (
                f"--fast-math would make {exact['name']} {fast['speedup'] / exact['speedup']:.2f}x as fast, "
                f"and kept the text in {fast['same_text_runs']} of {fast['runs']} runs."
            )
