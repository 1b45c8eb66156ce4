"""Runs a model for the first time in a process of its own, so that a crash costs a message or a fallback."""

import re
import subprocess
import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from specdec_cli.decoding.model import Logits
from specdec_cli.errors import SpecdecError
from specdec_cli.kernels.catalogue import WrongKernelError
from specdec_cli.llama.context import Context, ContextShape
from specdec_cli.llama.gguf import heads
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import listeners
from specdec_cli.llama.placement import rpc
from specdec_cli.llama.placement.offload import Offload
from specdec_cli.llama.placement.probe import agree_up_to_rounding, sample_tokens
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.system.processes import python_command

ROWS = 8
_SENT_FROM_OUTSIDE = (1, 2, 9, 15)  # SIGHUP, SIGINT, SIGKILL and SIGTERM.


def rehearse(path: Path, placement: Placement, mtp_head: bool) -> str | None:
    """Returns why passes must be left to llama.cpp, if they must. Raises where llama.cpp itself aborts on the file."""
    failure = _in_child(path, placement, mtp_head)
    if failure and (
        placement.kernels == "llama.cpp" or rehearse(path, replace(placement, kernels="llama.cpp"), mtp_head)
    ):
        raise SpecdecError(f"{path} makes llama.cpp crash ({failure}). It is malformed: try another GGUF of the model.")
    return failure


def _in_child(path: Path, placement: Placement, mtp_head: bool) -> str | None:
    command = python_command(__name__, "_main", str(path), asdict(placement), mtp_head)
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if not child.returncode:
        return None
    if -child.returncode in _SENT_FROM_OUTSIDE:  # That says nothing of the kernels, so it must not be remembered.
        raise SpecdecError(f"A trial run of {path} was killed, perhaps for lack of memory. Free some, and try again.")
    if rpc.LOST_PEER in child.stderr:  # Nor do these.
        raise rpc.unusable(" or ".join(placement.offload.peers), "it went away")
    if placement.offload.uses_gpu and "out of memory" in child.stderr.lower():
        raise SpecdecError(f"A trial run of {path} found the GPU out of memory. Free some, or lower -ngl.")
    last_line = (child.stderr.strip().splitlines() or [f"status {child.returncode}"])[-1]
    return re.sub(r"^\S+:(\d+:)? ", "", last_line.strip())


def _main(path: str, fields: dict[str, Any], mtp_head: bool) -> None:
    placement = replace(Placement(**fields), offload=Offload(*fields["offload"]))
    listeners.append(lambda line: sys.stderr.write(line) if "out of memory" in line.lower() else None)
    try:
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
    except WrongKernelError as error:
        sys.exit(str(error).partition(". ")[0])
    except SpecdecError:  # The real load reports an ordinary failure.
        pass


def _first_passes(weights: Weights, mtp_head: bool, rewritten: bool) -> Logits:
    """One of several rows, and one of a single row."""
    tokens, logits = sample_tokens(weights.vocabulary, ROWS), []
    hidden = np.random.default_rng(0).standard_normal((ROWS, weights.hidden_size), np.float32)
    by_head = rewritten and not weights.placement.offload.uses_gpu
    with closing(Context(weights, ContextShape(cells=256, batch_rows=64, sequences=1, mtp_head=mtp_head))) as context:
        if not rewritten:
            context.lowering = None
        for rows in (range(ROWS - 1), range(ROWS - 1, ROWS)):
            inputs = hidden[rows] if mtp_head else None
            logits.append(context.decode([tokens[row] for row in rows], rows, len(rows), None, inputs, by_head).copy())
    return np.concatenate(logits)
