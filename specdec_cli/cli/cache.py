"""`specdec cache`"""

import time

import typer

from specdec_cli.cli import options
from specdec_cli.cli.jobs import print_json
from specdec_cli.ui.console import printable

app = typer.Typer(help="List or delete what --cache has stored.", no_args_is_help=True)


@app.command("list")
def list_prompts(as_json: options.Json = False) -> None:
    """Show each stored state, most recently used first."""
    from specdec_cli.llama.cache.prompt_files import list_entries, prompt_folder

    entries = list_entries()
    if as_json:
        print_json(
            [
                {
                    "model": e.model,
                    "tokens": len(e.tokens),
                    "bytes": e.size,
                    "last_used": e.last_used,
                    "path": str(e.path),
                }
                for e in entries
            ]
        )
        return
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        print(printable(f"{used}  {len(entry.tokens):7,} tokens  {entry.size / 1e6:8,.1f} MB  {entry.model}"))
    print(
        printable(f"{len(entries)} stored, {sum(entry.size for entry in entries) / 1e6:,.1f} MB, in {prompt_folder()}")
    )


@app.command()
def clear() -> None:
    """Delete them all. Models and measured costs stay."""
    from specdec_cli.llama.cache import prompt_files as prompt_cache

    entries = prompt_cache.clear()
    print(f"Deleted {len(entries)}, {sum(entry.size for entry in entries) / 1e6:,.1f} MB.")
