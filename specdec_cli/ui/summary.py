"""The few lines that end a run."""

import sys
import textwrap
from typing import TYPE_CHECKING

from specdec_cli.decoding.stats import Stats
from specdec_cli.ui.console import is_terminal, print_note, printable, terminal_width

if TYPE_CHECKING:
    from specdec_cli.decoding.output import FinishReason

_NOTABLE_ROLLBACK_SHARE = 0.01
_LEAST_SHOWN_SECONDS = 0.005
_INDENT = "  "
_SOURCES = {"draft": "the draft model", "lookup": "earlier text", "grammar": "the grammar"}


def print_summary(stats: Stats, finish_reason: FinishReason | None) -> None:
    """None as `finish_reason` means interrupted. A full context is an error, which the caller reports."""
    _print([[*_gain(stats), *_speed(stats, finish_reason)], _drafting(stats), _setup(stats)], stats.notices)


def print_turn_summary(stats: Stats, finish_reason: FinishReason | None) -> None:
    exactness = [] if stats.bit_exact else ["not bit-exact"]
    seed = [] if stats.seed is None else [f"seed {stats.seed}"]
    _print([[*_gain(stats)[:1], *_speed(stats, finish_reason), *seed, *exactness]], stats.notices)


def _print(lines: list[list[str]], notices: tuple[str, ...]) -> None:
    width = terminal_width(sys.stderr) if is_terminal(sys.stderr) else None
    for phrases in [*lines, *([notice] for notice in notices)]:
        print_note("\n".join(_fold(phrases, width)) if width else ", ".join(phrases))


def brief_figures(stats: Stats) -> str:
    return ", ".join([*_gain(stats)[:1], *_speed(stats, "stop")])


def figure(value: float | None, spec: str) -> str:
    return "n/a" if value is None else format(value, spec)


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{'' if number == 1 else plural}"


def _gain(stats: Stats) -> list[str]:
    if not (stats.drafted and stats.estimated_speedup):
        return []
    saved = stats.plain_seconds * (1 - 1 / stats.estimated_speedup)
    return [
        f"about {stats.estimated_speedup:.1f}x as fast as plain decoding",
        f"{abs(saved):.1f} s {'saved' if saved >= 0 else 'lost'}",
    ]


def _speed(stats: Stats, finish_reason: FinishReason | None) -> list[str]:
    phrases = [counted(stats.generated_tokens, "token")]
    if finish_reason is None:
        phrases[0] += " (interrupted)"
    elif finish_reason == "length":
        phrases[0] += " (reached -n)"
    if stats.tokens_per_second is not None:
        phrases.append(f"{stats.tokens_per_second:.1f} tokens/s")
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    return [*phrases, f"prompt {counted(stats.prompt_tokens, 'token')}{cached} in {stats.prefill_seconds:.2f} s"]


def _drafting(stats: Stats) -> list[str]:
    accepted = (
        f"accepted {stats.accepted} of {counted(stats.drafted, 'guess', 'es')} ({figure(stats.acceptance_rate, '.0%')})"
    )
    phrases = [accepted if stats.drafted else "no guesses were made"]
    phrases += [f"{count} from {_SOURCES[source]}" for source, count in sorted(stats.accepted_from.items())]
    if stats.relaxed:
        phrases.append(f"{stats.relaxed} by the relaxed rule")
    phrases.append(f"{figure(stats.tokens_per_pass, '.2f')} tokens per target pass")
    if stats.strategy in ("tree", "staged"):
        phrases.append(counted(stats.draft_passes, "draft pass", "es"))
    if stats.stage_passes:
        phrases.append(counted(stats.stage_passes, "stage pass", "es"))
    if stats.paused_tokens:
        phrases.append(f"the draft model was skipped for {counted(stats.paused_tokens, 'token')} to save time")
    share = stats.rollback_seconds / stats.decode_seconds if stats.decode_seconds else 0
    if share > _NOTABLE_ROLLBACK_SHARE and stats.rollback_seconds > _LEAST_SHOWN_SECONDS:
        phrases.append(f"rollback {stats.rollback_seconds:.2f} s ({share:.0%} of decoding)")
    return phrases


def _setup(stats: Stats) -> list[str]:
    phrases = [f"strategy {stats.strategy}", f"target on {stats.target_device}"]
    if stats.draft_device:
        phrases.append(f"draft on {stats.draft_device}")
    if stats.seed is not None:
        phrases.append(f"seed {stats.seed}")
    if not stats.bit_exact:
        phrases.append("not bit-exact: same text only up to rounding")
    return phrases


def _fold(phrases: list[str], width: int) -> list[str]:
    """Break between phrases where possible, so that a figure stays with its name."""
    rows: list[str] = []
    for number, phrase in enumerate(phrases, 1):
        phrase = printable(phrase) + ("," if number < len(phrases) else "")
        if rows and len(rows[-1]) + 1 + len(phrase) <= width:
            rows[-1] += f" {phrase}"
        else:
            rows += textwrap.wrap(
                phrase,
                width,
                initial_indent=_INDENT if rows else "",
                subsequent_indent=_INDENT,
                break_long_words=False,
                break_on_hyphens=False,
            )
    return rows
