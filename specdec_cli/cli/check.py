"""`specdec check`"""

from dataclasses import replace
from typing import Any

from specdec_cli.cli import options
from specdec_cli.cli.jobs import print_json, read_settings
from specdec_cli.errors import SpecdecError


@options.with_flags(*options.MODELS, *options.MACHINE, without=["model_stage"])
def check(flags: dict[str, Any], as_json: options.Json = False, quiet: options.Quiet = False) -> None:
    """Check rollback, same text and the cost curve on this device and model."""
    from specdec_cli.bench.report import cost_curve
    from specdec_cli.checkup import check_rollback, check_same_text
    from specdec_cli.engine import Engine, target_role
    from specdec_cli.ui import document
    from specdec_cli.ui.bench_report import cost_chart
    from specdec_cli.ui.console import reader_may_leave
    from specdec_cli.ui.progress import TerminalReporter

    reporter = TerminalReporter(quiet)
    settings = replace(read_settings(flags), strategy="auto", accept="match", cache=False, stop=())
    with Engine([settings], reporter) as engine:
        engine.get_ready(settings)
        with reporter.task("Checking", 2) as advance:
            findings = [check_rollback(engine, settings)]
            advance(1)
            findings += check_same_text(engine, settings)
        weights, calibration = engine.lineup.target.weights, engine.lineup.target.calibration(target_role(settings))
        report: dict[str, Any] = {"model": weights.header.path.name, "architecture": weights.header.architecture}
        report |= {"device": weights.device, "bit_exact": calibration.bit_exact, **cost_curve(calibration.costs.base)}
    with reader_may_leave():
        if as_json:
            print_json(report | {"checks": [finding._asdict() for finding in findings]})
        else:
            exactness = "bit-exact" if calibration.bit_exact else "not bit-exact: no two pass widths round alike"
            lines = [f"{report['model']} ({report['architecture']}) on {report['device']}, {exactness}."]
            lines += [f"{'ok    ' if passed else 'FAILED'} {name}: {detail}." for name, passed, detail in findings]
            document.show([*map(document.Line, lines), cost_chart(report)])
    if not all(finding.passed for finding in findings):
        raise SpecdecError("Drafting can change this model's text here. Use --strategy plain, and report this output.")
