"""`specdec bench`"""

import os
import shlex
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import print_json, read_settings
from specdec_cli.config.options import flag_name, parse_values
from specdec_cli.errors import UsageError

_VARIED = ("model_draft", "strategy", "draft_max", "accept")
_MAX_SECONDS = 7 * 24 * 3600


@options.with_flags(
    *options.MODELS, *options.PROMPT, *options.SAMPLING, *options.DRAFTING, *options.MACHINE, without=_VARIED
)
def bench(
    flags: dict[str, Any],
    drafts: Annotated[
        list[str] | None, typer.Option("-md", "--model-draft", metavar="MODEL", help="A draft. May be repeated.")
    ] = None,
    strategies: Annotated[
        str,
        typer.Option("--strategies", "--strategy", metavar="A,B", help="By default: auto, fixed, auto with no draft."),
    ] = "",
    draft_max: Annotated[str, typer.Option(metavar="N,M", help="Draft lengths to compare.")] = "",
    accept: Annotated[str, typer.Option(metavar="A,B", help="Acceptance rules to compare.")] = "",
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help='Lines of {"category", "prompt"}, or Spec-Bench\'s "turns".')
    ] = None,
    seconds: Annotated[float, typer.Option("--time", metavar="SECONDS", help="The budget, after loading.")] = 300,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="Runs of a prompt, time allowing.")] = 3,
    depth: Annotated[int, typer.Option(metavar="N", min=0, max=2**20, help="Tokens of filler before each prompt.")] = 0,
    llama_server: Annotated[str | None, typer.Option(metavar="PATH", help="Race this llama-server too.")] = None,
    server_args: Annotated[
        list[str] | None, typer.Option(metavar="ARGS", help="One more llama-server arm. May be repeated.")
    ] = None,
    as_json: options.Json = False,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown instead.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure what speculation buys on this machine."""
    from specdec_cli.measure.bench.arms import Choices, chosen_arms
    from specdec_cli.measure.bench.command import generate_command
    from specdec_cli.measure.bench.suite import BUILT_IN, read_suite
    from specdec_cli.ui.console import reader_may_leave
    from specdec_cli.ui.progress import TerminalReporter

    if as_json and as_markdown:
        raise UsageError("Pass --json or --markdown, not both.")
    if not 0 < seconds <= _MAX_SECONDS:
        raise UsageError(f"--time must be a number of seconds above 0 and up to {_MAX_SECONDS}, not {seconds}.")
    reporter, settings = TerminalReporter(quiet), read_settings(flags | {"cache": False})
    cases = read_suite(prompts or BUILT_IN)
    choices = Choices(
        strategies=_values("strategy", strategies.split(",")),
        drafts=_values("model_draft", drafts or []),
        draft_maxes=_values("draft_max", draft_max.split(",")),
        rules=_values("accept", accept.split(",")),
    )
    for arm in chosen_arms(settings, choices):
        arm.settings.check_combination()
    names_model = flags["model"] is not None
    profile = flags["profile"] or (None if names_model else os.environ.get("SPECDEC_PROFILE") or None)
    command_for = partial(generate_command, profile=profile, names_model=names_model)
    server = _find_server(llama_server, server_args or [])
    if server and settings.rpc and not (server_args and all("--rpc" in text for text in server_args)):
        raise UsageError('A peer serves one client. Give each server its own: --server-args "--rpc HOST:PORT,... ".')

    from specdec_cli.engine import Engine, read_target_header, with_default_draft
    from specdec_cli.llama.gguf.heads import why_no_head
    from specdec_cli.llama.placement.threads import default_threads
    from specdec_cli.measure.bench.race import Plan, Race
    from specdec_cli.measure.bench.report import make_report
    from specdec_cli.ui import document
    from specdec_cli.ui.bench_report import bench_blocks

    stops = [signal.SIGTERM]  # Caught so that the servers are stopped on the way out.
    if sys.platform != "win32":
        stops.append(signal.SIGHUP)
    for stop in stops:
        if signal.getsignal(stop) != signal.SIG_IGN:  # As under nohup.
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))
    header = read_target_header(str(settings.model), reporter, settings.threads or default_threads())
    settings = settings if choices.drafts else with_default_draft(settings, reporter)
    arms = chosen_arms(settings, choices, has_head=not why_no_head(header))
    weighs_fast_math = not (choices.strategies or settings.fast_math)
    plan = Plan(arms, cases, seconds, repeats, depth, server, server_args or (), weighs_fast_math)
    with Engine([arm.settings for arm in arms], reporter, reuse="prompts" if depth else "nothing") as engine:
        reporter.notice(f"Measuring for up to {seconds:g} s. Keep the machine idle; Ctrl-C reports what has finished.")
        outcome = Race(engine, plan, reporter).run()
        report = make_report(engine, plan, outcome, command_for)
    with reader_may_leave():
        if as_json:
            print_json(report)
        elif as_markdown:
            print(document.markdown(bench_blocks(report)), flush=True)
        else:
            document.show(bench_blocks(report))
    if outcome.ended_by == "interrupt":
        raise KeyboardInterrupt
    if outcome.error:
        raise outcome.error


def _values(key: str, texts: list[str]) -> list[Any]:
    describe = flag_name if key != "strategy" else lambda key: "Each of --strategies"
    return list(dict.fromkeys(parse_values({key: text.strip()}, describe)[key] for text in texts if text.strip()))


def _find_server(name: str | None, arguments: list[str]) -> Path | None:
    if name is None:
        if arguments:
            raise UsageError("--server-args needs a server to pass them to. Add --llama-server PATH.")
        return None
    for text in arguments:
        try:
            shlex.split(text)
        except ValueError as error:
            raise UsageError(f"--server-args {text!r} cannot be split into words: {error}. Check its quotes.") from None
    if found := shutil.which(Path(name).absolute()) or shutil.which(name):
        return Path(found)
    raise UsageError(f"{name} is not a program. Give --llama-server the path of a llama-server.")
