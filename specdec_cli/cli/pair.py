"""`specdec pair`"""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import print_json, read_settings
from specdec_cli.models.reference import is_name_and_tag, parse_reference


@options.with_flags(options.MODELS[-1], *options.SAMPLING, *options.MACHINE)
def pair(
    flags: dict[str, Any],
    target: Annotated[
        str | None,
        typer.Argument(metavar="TARGET", help="The model to speed up, as for -m. By default, the profile's."),
    ] = None,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="CANDIDATE", help="Models or folders to try. By default, all in `specdec models list`."),
    ] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own prompts, as for bench.")] = None,
    save: Annotated[str | None, typer.Option(metavar="NAME|FILE", help="Save the winner as a profile.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Let --save replace a profile.")] = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Find the small model that speeds up a large one most.

    The small one, the draft, guesses what the large one, the target, will write. The winner is remembered, and -m
    TARGET then uses it. A trial takes a minute or two.
    """
    from specdec_cli.config.profiles import new_profile_path, save_profile
    from specdec_cli.engine import read_target_header, save_verdict
    from specdec_cli.llama.gguf.heads import why_no_head
    from specdec_cli.llama.placement.threads import default_threads
    from specdec_cli.measure.bench.suite import BUILT_IN, read_suite
    from specdec_cli.measure.pair.discovery import find_candidates
    from specdec_cli.measure.pair.screening import Candidate, screen_all
    from specdec_cli.measure.pair.trials import judge
    from specdec_cli.ui import document
    from specdec_cli.ui.console import reader_may_leave
    from specdec_cli.ui.pair_report import pair_blocks
    from specdec_cli.ui.progress import TerminalReporter

    reporter, settings = TerminalReporter(quiet), read_settings(flags | {"model": target})
    target = str(settings.model)
    destination = None if save is None else new_profile_path(save, force)
    cases, threads = read_suite(prompts or BUILT_IN), settings.threads or default_threads()
    header = read_target_header(target, reporter, threads)
    found, missing = find_candidates(names or (), header.path, reporter, threads)
    candidates = judge(header, screen_all(header, found, threads), settings, cases, reporter)
    candidates += [Candidate(name, name, reason=reason) for name, reason in missing.items()]
    winner = next((candidate.draft for candidate in candidates if candidate.verdict == "faster"), None)
    if any(candidate.predicted_speedup for candidate in candidates):
        save_verdict(header.path, Path(winner) if winner else None)
    winner = next((model.named for model in found if model.named and str(model.path) == winner), winner)
    if not why_no_head(header):
        reporter.notice(
            "The target has an MTP head, which -md would displace. Compare the two with `specdec bench -md`."
        )
    with reader_may_leave():
        if as_json:
            print_json([asdict(candidate) for candidate in candidates])
        else:
            document.show(pair_blocks(candidates, target, winner))
    if destination:
        paths = {model.named: model.path for model in found} | {target: header.path}
        save_profile(destination, _for_profile(target, paths), winner and _for_profile(winner, paths), force)
        use = shlex.join(["--profile", str(save)])
        reporter.notice(f"Saved {destination}{'' if winner else ', with no draft'}. Use it with {use}")


def _for_profile(name: str, paths: dict[str, Path]) -> str:
    """In a profile, a name such as LM Studio's would be taken for a path beside that file."""
    is_path = isinstance(parse_reference(name), Path) and not is_name_and_tag(name)
    return str(paths.get(name, name)) if is_path else name
