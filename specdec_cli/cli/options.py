"""The flags that become settings. Their values stay text here: `settings` checks flags and profiles alike."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from specdec_cli.cli.spellings import respell, unescape
from specdec_cli.config.options import ACCEPT_RULES, STRATEGIES, flag_name
from specdec_cli.ui.console import printable, send

Command = Callable[..., None]


class Flag(NamedTuple):
    key: str
    metavar: str | None  # None for a switch.
    help: str
    aliases: tuple[str, ...] = ()


MODELS = (
    Flag(
        "model",
        "MODEL",
        "The model that answers: a GGUF path, a Hugging Face repo[:quant] or URL, or a name from "
        "`specdec models list`. Default: SmolLM2-1.7B with a small draft, a 3.7 GB download.",
        ("-m", "-hf"),
    ),
    Flag(
        "model_draft",
        "MODEL",
        "A small model that guesses ahead, of any family; or an MTP head in a file of its own.",
        ("-md", "-hfd"),
    ),
    Flag("no_draft", None, "Use no draft model and no MTP head, so that auto drafts by lookup alone."),
    Flag("model_stage", "MODEL", "With --strategy staged, a third model that drafts for the draft."),
    Flag("profile", "NAME|FILE", "A pair and its settings. See `specdec profiles`."),
)
PROMPT = (
    Flag("system", "TEXT", "The system prompt.", ("-sys",)),
    Flag("raw", None, "Use no chat template, and read control tokens in the prompt."),
    Flag("chat_template_file", "FILE", "A Jinja template to use instead of the model's own."),
    Flag("chat_template_kwargs", "JSON", "Variables for the template, as a JSON object."),
    Flag("reasoning", "on|off", "Ask the template to turn thinking on or off."),
    Flag("max_tokens", "N", "Stop after this many tokens.", ("-n",)),
    Flag("stop", "TEXT", r"Stop before this text, in which \n is a line end. May be repeated."),
)
SAMPLING = (
    Flag("temp", "X", "Temperature. Default 0, or the profile's or the GGUF's, which edit ignores."),
    Flag("top_k", "N", "Keep the N likeliest tokens. Default 40; 0 is off."),
    Flag("top_p", "X", "Keep the likeliest that add up to X. Default 0.95; 1 is off."),
    Flag("min_p", "X", "Keep those at least X times as likely as the best. Default 0.05; 0 is off."),
    Flag("repeat_penalty", "X", "Above 1 discourages recent tokens. Default 1."),
    Flag("repeat_last_n", "N", "How many tokens the penalties look back. Default 64."),
    Flag("presence_penalty", "X", "Taken once from a recent token's logit. Default 0."),
    Flag("frequency_penalty", "X", "Taken for each time it occurred. Default 0."),
    Flag("seed", "N", "Random by default, and reported."),
)
DRAFTING = (
    Flag("strategy", "NAME", f"{', '.join(STRATEGIES)}. Default auto."),
    Flag("draft_max", "N", "At most this many guesses in a round. For fixed and mtp the default is 3."),
    Flag("draft_threshold", "X", "For threshold and lookup: the likelihood at which a draft ends. Default 0.4."),
    Flag("tree_width", "N", "For tree and staged: nodes on a level. Default 2."),
    Flag("tree_depth", "N", "For tree and staged: levels. Default 4."),
    Flag("accept", "RULE", f"{', '.join(ACCEPT_RULES)}. Default match; the others change the text."),
    Flag("relaxed_threshold", "X", "For relaxed: a guess's least likelihood, against the target's best. Default 0.3."),
    Flag("fast_math", None, "Use every pass width. The text is then the same only up to rounding."),
)
MACHINE = (
    Flag("ctx_size", "N", "A limit on prompt plus answer. By default the context grows as needed.", ("-c",)),
    Flag("threads", "N", "By default, the cores that this process may use.", ("-t",)),
    Flag("kernels", "NAME", "Whose CPU kernels run: specdec or llama.cpp. By default specdec, on x86."),
    Flag("gpu_layers", "N", "Layers on the GPU, for both models; -1 is all. By default, all that fit.", ("-ngl",)),
    Flag("gpu_layers_draft", "N", "The same for the draft alone.", ("-ngld",)),
    Flag(
        "cpu_moe", None, "Keep all of the target's experts on the CPU. By default, those that do not fit.", ("-cmoe",)
    ),
    Flag("n_cpu_moe", "N", "The same for its first N layers.", ("-ncmoe",)),
    Flag("override_tensor", "PATTERN=DEVICE", "Put matching tensors on a device. May be repeated.", ("-ot",)),
    Flag("rpc", "HOST:PORT,...", "Run the target on these ggml-rpc-server peers. Trusted networks only."),
    Flag("cache_type_k", "TYPE", "The KV cache's type for keys, such as q8_0. Default f16.", ("-ctk",)),
    Flag("cache_type_v", "TYPE", "The same for values.", ("-ctv",)),
    Flag("verbose", None, "Write llama.cpp's own log to stderr.", ("-v",)),
)
CACHE = (
    Flag("cache", None, "Keep the prompt's state on disk for later runs. This stores your text."),
    Flag("cache_size", "GB", "A limit on all that --cache has stored. Default 4."),
)
MEMORY = (Flag("cache_ram", "MIB", "A limit on other conversations' prompts in memory. Default 2048."),)

_REPEATABLE = ("stop", "override_tensor")
_SECTIONS = {
    "Models": MODELS,
    "Prompt and answer": PROMPT,
    "Sampling": SAMPLING,
    "Drafting": DRAFTING,
    "Machine": MACHINE,
    "Prompt cache": CACHE + MEMORY,
}


def model_names(incomplete: str) -> list[str]:
    """For shell completion. With none, the shell offers files."""
    from specdec_cli.models.stores import stored_models

    return [model.name for model in stored_models() if incomplete and model.name.startswith(incomplete)]


Files = Annotated[
    list[str] | None,
    typer.Option("-f", "--file", metavar="FILE", help="A file for the model to read. May be repeated."),
]
Quiet = Annotated[bool, typer.Option("-q", "--quiet", help="Write nothing but errors to stderr.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Colour = Annotated[
    bool, typer.Option("--color", help="Colour accepted guesses: draft green, lookup cyan, grammar magenta.")
]


class SectionedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = [option for option in self.get_params(ctx) if option.param_type_name == "option"]
        takes_value = {name: not option.is_flag for option in options for name in option.opts + option.secondary_opts}
        return super().parse_args(ctx, args if ctx.resilient_parsing else list(respell(args, takes_value)))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Groups the flags in --help. Typer does so only through rich, which is slow to import."""
        titles = {flag.key: title for title, flags in _SECTIONS.items() for flag in flags}
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *_SECTIONS)}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                if parameter.param_type_name == "argument":
                    sections["Arguments"].append((record[0].split()[0], record[1]))
                else:
                    sections[titles.get(parameter.name or "", "Options")].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def with_flags(*flags: Flag, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command these options. It receives their values together, as `flags`."""
    flags = tuple(flag for flag in flags if flag.key not in without)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            values = {flag.key: arguments.pop(flag.key) for flag in flags}
            if values.get("stop"):  # YAML and JSON have escapes of their own.
                values["stop"] = list(map(unescape, values["stop"]))
            if values.pop("verbose", None):
                _show_library_log()
            command(flags=values, **arguments)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "flags"]
        parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own]
        parameters += map(_parameter, flags)
        gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gather

    return decorate


def _show_library_log() -> None:
    from specdec_cli.llama.library import listeners

    listeners.append(lambda text: send(sys.stderr, printable(text)))  # It quotes the model's metadata.


def _parameter(flag: Flag) -> inspect.Parameter:
    names, kind = [*flag.aliases, flag_name(flag.key)], list[str] if flag.key in _REPEATABLE else str
    if flag.metavar is None and not flag.key.startswith("no_") and flag.key != "verbose":
        names[-1] += f"/--no-{names[-1][2:]}"  # To override a profile.
    complete = model_names if flag.metavar == "MODEL" else None
    option = typer.Option(*names, metavar=flag.metavar, help=flag.help, show_default=False, autocompletion=complete)
    annotation: Any = Annotated[(kind if flag.metavar else bool) | None, option]
    return inspect.Parameter(flag.key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
