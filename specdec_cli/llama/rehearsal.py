"""Runs a model for the first time in a process of its own, so that a crash costs a message or a fallback."""

import json
import re
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from specdec_cli.decoding.model import Logits
from specdec_cli.errors import SpecdecError
from specdec_cli.llama import heads
from specdec_cli.llama.context import Context, ContextShape
from specdec_cli.llama.header import Header
from specdec_cli.llama.probe import agree_up_to_rounding, sample_tokens
from specdec_cli.llama.weights import Placement, Weights

ROWS = 8


def rehearse(path: Path, placement: Placement, mtp_head: bool) -> str | None:
    """Returns why passes must be left to llama.cpp, if they must. Raises where llama.cpp itself aborts on the file."""
    failure = _in_child(path, placement, mtp_head)
    if failure and (
        placement.kernels == "llama.cpp" or rehearse(path, replace(placement, kernels="llama.cpp"), mtp_head)
    ):
        raise SpecdecError(f"{path} makes llama.cpp crash ({failure}). It is malformed: try another GGUF of the model.")
    return failure


def _in_child(path: Path, placement: Placement, mtp_head: bool) -> str | None:
    # -c, not -m: a module run by name would be looked for in the user's current folder first.
    program = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _main; _main()"
    command = [sys.executable, "-c", program, json.dumps([str(path), asdict(placement), mtp_head]), *sys.path]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if not child.returncode:
        return None
    last_line = (child.stderr.strip().splitlines() or [f"status {child.returncode}"])[-1]
    return re.sub(r"^\S+:(\d+:)? ", "", last_line.strip())


def _main() -> None:
    path, fields, mtp_head = json.loads(sys.argv[1])
    placement = Placement(**fields)
    with suppress(SpecdecError):  # The real load reports an ordinary failure.
        header = Header(Path(path))
        if placement.kernels == "llama.cpp":
            weights = Weights(header, Placement(threads=1), dry_run=True, load_mtp=mtp_head)
            Context(weights, ContextShape(cells=256, batch_rows=64, sequences=1, mtp_head=mtp_head))
            return
        weights = Weights(header, placement, load_mtp=mtp_head)
        for is_head in {heads.is_head_only(header), mtp_head}:
            ours, theirs = (_first_passes(weights, is_head, rewritten) for rewritten in (True, False))
            if np.isfinite(theirs).all() and not agree_up_to_rounding(ours, theirs):
                sys.exit("their logits differed from llama.cpp's")


def _first_passes(weights: Weights, mtp_head: bool, rewritten: bool) -> Logits:
    """One of several rows, and one of a single row."""
    tokens, logits = sample_tokens(weights.vocabulary, ROWS), []
    hidden = np.random.default_rng(0).standard_normal((ROWS, weights.hidden_width), np.float32)
    with closing(Context(weights, ContextShape(cells=256, batch_rows=64, sequences=1, mtp_head=mtp_head))) as context:
        if not rewritten:
            context.lowering = None
        for rows in (range(ROWS - 1), range(ROWS - 1, ROWS)):
            inputs = hidden[rows] if mtp_head else None
            logits.append(
                context.decode([tokens[row] for row in rows], rows, len(rows), None, inputs, rewritten).copy()
            )
    return np.concatenate(logits)
