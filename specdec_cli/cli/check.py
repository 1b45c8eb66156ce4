"""`specdec check`"""

from dataclasses import replace
from typing import Any

from specdec_cli.cli import options
from specdec_cli.cli.jobs import print_json, read_settings
from specdec_cli.errors import SpecdecError


@options.with_flags(*options.MODELS, *options.MACHINE, without=["model_stage"])
def check(flags: dict[str, Any], as_json: options.Json = False, quiet: options.Quiet = False) -> None:
    """Check rollback, same text, the kernels and the cost curve on this device and model."""
    from specdec_cli.engine import Engine, with_default_draft
    from specdec_cli.measure.bench.report import cost_curve
    from specdec_cli.measure.check import check_kernels, check_rollback, check_same_text
    from specdec_cli.measure.kernel_comparison import compare_kernels
    from specdec_cli.ui import document
    from specdec_cli.ui.bench_report import cost_chart
    from specdec_cli.ui.console import reader_may_leave
    from specdec_cli.ui.progress import TerminalReporter

    reporter = TerminalReporter(quiet)
    settings = replace(read_settings(flags), strategy="auto", accept="match", cache=False, stop=())
    settings = with_default_draft(settings, reporter)
    with Engine([settings], reporter) as engine:
        engine.get_ready(settings)
        with reporter.task("Checking", 2) as advance:
            findings = [check_rollback(engine, settings)]
            advance(1)
            findings += check_same_text(engine, settings)
        weights, calibration = engine.target.weights, engine.calibration(settings)
        report: dict[str, Any] = {"model": weights.header.path.name, "architecture": weights.header.architecture}
        report |= {"device": weights.device, "kernels": weights.placement.whose_kernels}
        report |= {"bit_exact": calibration.bit_exact, **cost_curve(calibration.costs.base)}
        report["width_change_seconds"] = sum(calibration.costs.change)
    keeps_the_text = all(finding.passed for finding in findings)
    comparison = compare_kernels(weights.header, settings, weights.placement, reporter)
    findings += [check_kernels(comparison)] if comparison else []
    timings = comparison.timings if comparison else {}
    with reader_may_leave():
        if as_json:
            report["kernel_timings"] = {name: timing._asdict() for name, timing in timings.items()}
            print_json(report | {"checks": [finding._asdict() for finding in findings]})
        else:
            exactness = "bit-exact" if calibration.bit_exact else "not bit-exact: the same text only up to rounding"
            lines = [f"{report['model']} ({report['architecture']}) on {report['device']}, {exactness}."]
            lines[0] += f" The kernels are {report['kernels']}'s."
            lines += [f"{'ok    ' if passed else 'FAILED'} {name}: {detail}." for name, passed, detail in findings]
            if change := sum(calibration.costs.change):
                lines.append(f"A change in the number of rows costs {1000 * change:.1f} ms.")
            lines += [_describe_timing(name, *timing) for name, timing in timings.items()]
            document.show([*map(document.Line, lines), cost_chart(report)])
    if not keeps_the_text:
        raise SpecdecError("Drafting can change this model's text here. Use --strategy plain, and report this output.")
    if comparison and not comparison.agree:
        raise SpecdecError(
            "specdec's kernels are wrong for this model. Use --kernels llama.cpp, and report this output."
        )


def _describe_timing(kernels: str, prompt_tokens_per_second: float, pass_seconds: dict[int, float]) -> str:
    rows, times = ", ".join(map(str, pass_seconds)), ", ".join(f"{1000 * one:.1f}" for one in pass_seconds.values())
    return f"--kernels {kernels}: prompts at {prompt_tokens_per_second:,.0f} tokens/s; {rows} rows in {times} ms."
