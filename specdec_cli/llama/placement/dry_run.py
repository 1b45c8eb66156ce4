"""What a model's caches and workspace take on a GPU, as llama.cpp reports when it builds them without any memory.

The figures come from its log, because its own call for them returns a C++ container.
"""

import json
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_cli.llama.gguf import heads
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import listening
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.placement.fingerprint import fingerprint
from specdec_cli.llama.placement.offload import ON_CPU
from specdec_cli.llama.placement.rehearsal import rehearse
from specdec_cli.llama.placement.stored_costs import costs_path
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.system.storage import read_checked, write_checked

SHORT, LONG = 1024, 17408  # Tokens. Every size lies on the line through these two.
_LAYER = re.compile(r"layer +(\d+): dev = ")
_CACHE = re.compile(r": size = *([\d.]+) MiB \( *\d+ cells")
_WORKSPACE = re.compile(r"(\S+) compute buffer size = *([\d.]+) MiB")


class Footprint(NamedTuple):
    """In bytes: each layer's cache, and last the workspace that every GPU in use needs."""

    short: list[float]
    long: list[float]

    def at(self, tokens: int) -> tuple[NDArray[np.float64], float]:
        sizes = np.array(self.short) + np.subtract(self.long, self.short) * (tokens - SHORT) / (LONG - SHORT)
        return sizes[:-1], float(sizes[-1])


def footprint_of(header: Header, placement: Placement, is_target: bool, with_head: bool) -> Footprint:
    """`placement` has every layer on one GPU. A dry run reads the whole vocabulary, so its result is kept."""
    path = costs_path(fingerprint(header, placement), f"{is_target:d}{with_head:d}").with_suffix(".footprint")
    if (stored := read_checked(path)) is not None:
        return Footprint(*json.loads(stored))
    rehearse(header.path, replace(placement, offload=ON_CPU), with_head)
    contexts = {heads.is_head_only(header), with_head}  # Whether each is a head's.
    with closing(Weights(header, placement, dry_run=True, load_mtp=with_head)) as weights:
        short, long = (
            np.sum([_sizes(weights, tokens, is_target and not head, head) for head in contexts], axis=0).tolist()
            for tokens in (SHORT, LONG)
        )
    write_checked(path, json.dumps([short, long]).encode())
    return Footprint(short, long)


def _sizes(weights: Weights, tokens: int, is_target: bool, mtp_head: bool) -> NDArray[np.float64]:
    log: list[str] = []
    with listening(log.append), closing(LlamaModel(weights, tokens, is_target=is_target, mtp_head=mtp_head)) as model:
        model.reserve(tokens)
    return _read(log, weights.header.layers)


def _read(log: Sequence[str], layers: int) -> NDArray[np.float64]:
    """A cache names its layers and then gives its size. A model has one cache for each kind of layer."""
    mebibytes, named = np.zeros(layers + 1), []
    for line in log:
        if layer := _LAYER.search(line):
            named.append(int(layer[1]))
        elif (cache := _CACHE.search(line)) and named:
            mebibytes[named] += float(cache[1]) / len(named)
            named = []
        elif (workspace := _WORKSPACE.search(line)) and not workspace[1].endswith(("CPU", "Host")):
            mebibytes[-1] = max(mebibytes[-1], float(workspace[2]))
    return mebibytes * 2**20
