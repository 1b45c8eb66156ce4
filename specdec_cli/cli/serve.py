"""`specdec serve`"""

import signal
import sys
from contextlib import closing
from dataclasses import replace
from typing import Annotated, Any

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import read_settings
from specdec_cli.errors import UsageError

CACHE_RAM_MIB = 2048


@options.with_flags(
    *options.MODELS,
    *options.PROMPT,
    *options.SAMPLING,
    *options.DRAFTING,
    *options.MACHINE,
    *options.CACHE,
    *options.MEMORY,
    without=["raw"],
)
def serve(
    flags: dict[str, Any],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8080,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="SPECDEC_API_KEY", help="Clients must send this.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name that clients may use. May be repeated.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A web site whose pages may call. May be repeated.")
    ] = None,
    max_queue: Annotated[int, typer.Option(metavar="N", min=0, help="Requests that may wait their turn.")] = 32,
    quiet: options.Quiet = False,
) -> None:
    """Serve the model to OpenAI clients.

    The prompt and sampling flags are defaults, which a request can override.
    """
    from specdec_cli import Model
    from specdec_cli.server.guard import Access
    from specdec_cli.server.jobs import Jobs
    from specdec_cli.server.listening import Server, base_url, listen
    from specdec_cli.server.wording import in_fields
    from specdec_cli.ui.progress import TerminalReporter
    from specdec_cli.ui.request_log import RequestLog

    if api_key is not None and not (api_key.strip() == api_key != "" and api_key.isascii() and api_key.isprintable()):
        raise UsageError(
            "The API key must be printable ASCII, with no space at its ends. Check the variable that holds it."
        )
    if "*" in (*(allow_host or ()), *(allow_origin or ())):
        raise UsageError("* would let any web page use the model. Name each host or origin.")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))  # Until the server takes it over.
    reporter, settings = TerminalReporter(quiet), read_settings(flags | {"raw": False})
    settings = replace(settings, cache_ram=CACHE_RAM_MIB) if settings.cache_ram is None else settings
    hosts = [name.lower().partition(":")[0] for name in [host, *(allow_host or ())]]
    access = Access(api_key, hosts, [origin.lower().rstrip("/") for origin in allow_origin or ()])
    with listen(host, port, access) as listener, Model(settings, reporter, reword=in_fields) as model:
        model.warm_up(raw=not model.has_template)
        with closing(Jobs(model, max_queue, RequestLog(reporter))) as jobs:
            reporter.notice(f"Serving {model.name} at {base_url(listener)}")
            Server(jobs, access).run([listener])
