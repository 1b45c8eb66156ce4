"""What a person reads of a bench report: what was found and the command to use, and then the figures."""

from collections.abc import Iterator
from typing import Any

from specdec_cli.ui.document import Block, Chart, Command, Line, Table
from specdec_cli.ui.summary import counted, figure

Report = dict[str, Any]
DEPTHS_SHOWN = 8
_HEADS = ("speed-up", "tokens\n/s", "first\ntoken s", "whole\njob s", "accepted", "tokens\n/pass", "same\ntext")
_ENDINGS = {
    "completion": "",
    "time": ", until the time budget ran out",
    "error": ", until an arm failed",
    "interrupt": ", until it was interrupted",
}


def bench_blocks(report: Report) -> Iterator[Block]:
    arms, lead = report["arms"], _lead(report)
    yield Line(_headline(lead), strong=True)
    yield Command(report["advice"]["command"])
    yield Line("")
    yield Line(f"{lead['name']}: {_ratio(lead)} plain decoding, {lead['verdict']}.")
    for rival, against in lead["against"].items():
        yield Line(f"Against {rival}: {_ratio(against)}, {against['verdict']}.")
    yield from _setup(report)
    yield Chart("Decoding speed, with its 95% interval", [_speed_bar(arm, arm is arms[0]) for arm in arms])
    yield Table("By arm", ("", *_HEADS), [(arm["name"], *_cells(arm)) for arm in arms])
    rows = []
    for category in arms[0]["categories"]:
        rows.append((category, *[""] * len(_HEADS)))
        rows += [(f"  {arm['name']}", *_cells(arm["categories"][category])) for arm in arms]
    yield Table("By category", ("", *_HEADS), rows)
    yield cost_chart(report)
    if depths := lead["acceptance_by_depth"][:DEPTHS_SHOWN]:
        yield Chart(f"Acceptance by depth, for {lead['name']}", [_depth_bar(**depth) for depth in depths])
    yield Line("")
    yield from map(Line, report["notices"])
    yield Line(" ".join(report["advice"]["reasons"]))


def _headline(lead: Report) -> str:
    findings = {
        "faster": f"Speculation made answers {_times(lead['speedup'])} as fast as plain decoding on this machine.",
        "slower": f"Speculation ran at only {_times(lead['speedup'])} the speed of plain decoding on this machine.",
        "no difference": "Speculation made no difference to the speed on this machine.",
    }
    return findings.get(lead["verdict"], "These timings do not show whether speculation is faster here.") + " Use:"


def cost_chart(report: Report) -> Chart:
    first = report["cost_curve"][0]["seconds"]
    bars = [
        (
            counted(point["rows"], "row"),
            point["seconds"],
            f"{_digits(point['seconds'] * 1000)} ms, {point['seconds'] / first:.2f}x",
        )
        for point in report["cost_curve"]
    ]
    return Chart(f"The cost of a pass, which allows at most {report['ceiling']:.2f}x", bars)


def _lead(report: Report) -> Report:
    """The advised arm. Where that is plain decoding, the best of the others, so that "slower" gets said."""
    own: list[Report] = [arm for arm in report["arms"][1:] if arm["program"] == "specdec"]
    advised = report["advice"]["arm"]
    return max(own, key=lambda arm: (arm["name"] == advised, arm["strategy"] != "plain", arm["speedup"] or 0))


def _setup(report: Report) -> Iterator[Line]:
    hardware, target, versions = report["hardware"], report["target"], report["versions"]
    drafts = {draft["file"]: None for arm in report["arms"] for draft in arm.get("drafts", ())}
    yield Line(f"{target['file']} on {target['device']}" + (f", drafted by {', '.join(drafts)}." if drafts else "."))
    yield Line(
        f"{', '.join([hardware['cpu'], *hardware['gpus']])}, {counted(hardware['threads'], 'thread')}, "
        f"{hardware['system']}. specdec {versions['specdec']}, llama-cpp-python {versions['llama_cpp_python']}."
    )
    depth = f" after {report['depth']:,} tokens of filler" if report["depth"] else ""
    yield Line(
        f"{counted(report['arms'][0]['runs'], 'run')} of each arm on {counted(report['prompts'], 'prompt')}{depth}, "
        f"up to {report['max_tokens']} tokens at temperature {report['temp']:g}, in {report['seconds']:.0f} s"
        f"{_ENDINGS[report['ended_by']]}."
    )


def _ratio(figures: Report) -> str:
    interval = f" ({figures['speedup_low']:.2f} to {figures['speedup_high']:.2f})" if figures["speedup_low"] else ""
    return f"{_times(figures['speedup'])}{interval}"


def _times(ratio: float | None) -> str:
    return "n/a" if ratio is None else f"{ratio:.2f}x"


def _digits(value: float | None) -> str:
    """About three that count: a GPU's figures and a CPU's lie far apart."""
    return "n/a" if value is None else f"{value:.{sum(value < limit for limit in (1, 10, 100))}f}"


def _speed_bar(arm: Report, is_baseline: bool) -> tuple[str, float, str]:
    return arm["name"], arm["speedup"] or 0, "1.00x" if is_baseline else f"{_ratio(arm)} {arm['verdict']}"


def _depth_bar(depth: int, tested: int, accepted: int) -> tuple[str, float, str]:
    return f"guess {depth}", accepted / tested, f"{accepted / tested:.0%} of {tested}"


def _cells(figures: Report) -> list[str]:
    return [
        _times(figures["speedup"]),
        *(_digits(figures[key]) for key in ("tokens_per_second", "first_token_seconds", "job_seconds")),
        figure(figures["acceptance_rate"], ".0%"),
        f"{figures['tokens_per_pass']:.2f}",
        f"{figures['same_text_runs']}/{figures['runs']}",
    ]
