"""The report of a race, as `--json` prints it. The terminal and Markdown forms are drawn from this alone."""

import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, geometric_mean
from typing import Any

import psutil

from specdec_cli import __version__
from specdec_cli.config.options import Settings
from specdec_cli.engine import Engine
from specdec_cli.llama.library import llama_cpp
from specdec_cli.llama.placement import devices
from specdec_cli.llama.weights import Weights
from specdec_cli.measure.bench import estimates
from specdec_cli.measure.bench.advice import advise
from specdec_cli.measure.bench.arms import BASELINE, PLAIN, Arm
from specdec_cli.measure.bench.race import Heat, Outcome, Plan

FORMAT = 1
Report = dict[str, Any]


def make_report(engine: Engine, plan: Plan, outcome: Outcome, command_for: Callable[[Settings], str]) -> Report:
    heats, settings = outcome.heats, plan.arms[0].settings
    own = {arm.name: arm for arm in outcome.arms}
    reference = PLAIN if own[BASELINE].settings.fast_math != settings.fast_math else BASELINE
    rivals = [name for name in heats[0].runs if name not in own]
    arms = [
        _describe(engine, name, own.get(name)) | arm_figures(heats, name, reference, rivals if name in own else ())
        for name in heats[0].runs
    ]
    advised, reasons = advise(arms, settings.fast_math, outcome.seconds)
    # The baseline may use fast math only to get at single rows.
    command = command_for(replace(own[advised].settings, fast_math=settings.fast_math))
    calibration = engine.calibration(settings)
    return {
        "format": FORMAT,
        "versions": {
            "specdec": __version__,
            "llama_cpp_python": llama_cpp.__version__,
            "python": platform.python_version(),
        },
        "hardware": {
            "cpu": devices.cpu_name(),
            "threads": engine.target.weights.placement.threads,
            "gpus": [gpu.description for gpu in devices.gpus()],
            "memory_bytes": psutil.virtual_memory().total,
            "system": f"{platform.system()} {platform.machine()}",
        },
        "target": _model(engine.target.weights) | {"bit_exact": calibration.bit_exact},
        "prompts": len({heat.case for heat in heats}),
        "max_tokens": outcome.max_tokens,
        "depth": plan.depth,
        "temp": engine.sampler(settings).temp,
        "seconds": outcome.seconds,
        "ended_by": outcome.ended_by,
        **cost_curve(dict(zip(calibration.costs.widths, calibration.costs.seconds(plan.depth), strict=True))),
        "arms": arms,
        "advice": {"arm": advised, "reasons": reasons, "command": command},
        "notices": outcome.notices,
        "runs": [_run(heat, name) for heat in heats for name in heat.runs],
    }


def arm_figures(heats: Sequence[Heat], name: str, reference: str, rivals: Sequence[str]) -> Report:
    """`reference` is the arm whose text counts as plain decoding's."""
    by_category = defaultdict(list)
    for heat in heats:
        by_category[heat.case.category].append(heat)
    return _figures(heats, name, reference) | {
        "categories": {category: _figures(its, name, reference) for category, its in by_category.items()},
        "acceptance_by_depth": _by_depth(heats, name),
        "against": {rival: _speedup(heats, name, rival) for rival in rivals},
    }


def cost_curve(seconds_by_width: dict[int, float]) -> Report:
    """The ceiling is what a free draft that is always right would reach."""
    one_token = seconds_by_width[min(seconds_by_width)]
    return {
        "cost_curve": [{"rows": rows, "seconds": seconds} for rows, seconds in seconds_by_width.items()],
        "ceiling": max(rows * one_token / seconds for rows, seconds in seconds_by_width.items()),
    }


def _model(weights: Weights) -> Report:
    """The file's name alone: a report gets pasted in public, and a path holds the user's name."""
    return {
        "file": weights.header.path.name,
        "bytes": weights.header.weight_bytes,
        "device": weights.device,
        "kernels": weights.placement.whose_kernels,
        "load_seconds": weights.load_seconds,
    }


def _describe(engine: Engine, name: str, arm: Arm | None) -> Report:
    if arm is None:
        return {"name": name, "program": "llama-server"}
    settings, target = arm.settings, engine.target
    drafts = [draft for draft in engine.drafts_for(settings) if draft.weights is not target.weights]
    return {
        "name": name,
        "program": "specdec",
        "strategy": settings.method,
        "model_draft": settings.model_draft,
        "no_draft": settings.no_draft,
        "draft_max": settings.draft_max,
        "accept": settings.accept,
        "fast_math": settings.fast_math,
        "drafts": [_model(draft.weights) for draft in drafts],
    }


def _speedup(heats: Sequence[Heat], name: str, rival: str) -> Report:
    ratios = defaultdict(list)
    for case, runs in heats:
        if (ours := runs[name].tokens_per_second) and (theirs := runs[rival].tokens_per_second):
            ratios[case].append(ours / theirs)
    estimate = estimates.geometric_mean(ratios.values())
    return {
        "speedup": estimate.value,
        "speedup_low": estimate.low,
        "speedup_high": estimate.high,
        "verdict": estimate.verdict,
        "worst_speedup": min(map(geometric_mean, ratios.values()), default=None),
    }


def _figures(heats: Sequence[Heat], name: str, reference: str) -> Report:
    runs = [heat.runs[name] for heat in heats]
    speeds, drafted = [run.tokens_per_second for run in runs if run.tokens_per_second], sum(run.drafted for run in runs)
    same = sum(heat.runs[name].token_ids == heat.runs[reference].token_ids for heat in heats)
    return _speedup(heats, name, BASELINE) | {
        "tokens_per_second": geometric_mean(speeds) if speeds else None,
        "first_token_seconds": fmean(run.first_token_seconds for run in runs),
        "decode_seconds": fmean(run.decode_seconds for run in runs),
        "job_seconds": fmean(run.job_seconds for run in runs),
        "acceptance_rate": sum(run.accepted for run in runs) / drafted if drafted else None,
        "tokens_per_pass": sum(len(run.token_ids) for run in runs) / max(1, sum(run.target_passes for run in runs)),
        "same_text": same == len(runs),
        "same_text_runs": same,
        "runs": len(runs),
    }


def _by_depth(heats: Sequence[Heat], name: str) -> list[Report]:
    reached: Counter[int] = sum((heat.runs[name].reached for heat in heats), Counter())
    passed: Counter[int] = sum((heat.runs[name].passed for heat in heats), Counter())
    return [{"depth": depth, "tested": reached[depth], "accepted": passed[depth]} for depth in sorted(reached)]


def _run(heat: Heat, name: str) -> Report:
    run = heat.runs[name]
    figures = ("decode_seconds", "first_token_seconds", "job_seconds", "drafted", "accepted", "target_passes")
    about = {"arm": name, "line": heat.case.line, "category": heat.case.category, "tokens": len(run.token_ids)}
    return about | {figure: getattr(run, figure) for figure in figures}
