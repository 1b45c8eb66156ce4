"""What a person reads of `specdec pair`: the predictions, each file's verdict, and the command to use."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from specdec_cli.measure.pair.screening import Candidate
from specdec_cli.ui.document import Block, Command, Line, Table
from specdec_cli.ui.summary import figure

_HEADS = ("draft", "verdict", "speed-up", "size", "agreement", "step ms")


def pair_blocks(candidates: Sequence[Candidate], target: str, winner: str | None) -> Iterator[Block]:
    uses = Counter(candidate.name for candidate in candidates)
    named = [(one.name if uses[one.name] == 1 else one.draft, one) for one in candidates]
    if rows := [(one.predicted_speedup, _row(name, one)) for name, one in named if one.predicted_speedup]:
        lookup = candidates[0].lookup_speedup or 1
        rows.append((lookup, ("lookup alone", "to beat", f"{lookup:.2f}x", "", "", "")))
        rows.sort(key=lambda row: -row[0])
        yield Table("Predicted speed-up over plain decoding", _HEADS, [row for _, row in rows], text_columns=2)
        yield Line("")
    for name, one in named:
        yield Line(f"{name}: {one.verdict}: {one.reason}.")
    if not candidates:
        yield Line("No other models were found. Name a small one, or a folder, after the target.")
    yield Line("")
    yield Line("Use:" if winner else "No draft was shown to beat lookup alone. Use:")
    yield Command(shlex.join(["specdec", "generate", "-m", target, *(["-md", winner] if winner else [])]))


def _row(name: str, one: Candidate) -> tuple[str, ...]:
    shares = figure(one.size_ratio, ".0%"), figure(one.agreement, ".0%")
    return name, one.verdict, f"{one.predicted_speedup:.2f}x", *shares, f"{(one.step_seconds or 0) * 1000:.1f}"
