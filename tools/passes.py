"""Times a model's passes on the CPU, on specdec's kernels and on llama.cpp's."""

import statistics
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import typer

from specdec_cli.config.options import KERNELS
from specdec_cli.decoding.model import COMMITTED
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.model import LlamaModel, RunPlan
from specdec_cli.llama.weights import Placement, Weights


def main(file: Path, widths: list[int], context: int = 150, threads: int = 2, repeats: int = 9) -> None:
    models = {}
    for kernels in KERNELS:
        weights = Weights(Header(file), Placement(threads, kernels=kernels))
        models[kernels] = model = LlamaModel(weights, weights.trained_context, is_target=True)
        model.start(RunPlan(by_head=kernels == "specdec"))
        model.prefill([100 + position % 100 for position in range(context)], lambda amount: None)
    seconds = defaultdict(list)
    for _, width, name in product(range(repeats), widths, models):
        started = time.perf_counter()
        models[name].extend([100] * width, range(COMMITTED, width - 1), width, width)
        seconds[name, width].append(time.perf_counter() - started)
        models[name].commit([])
    for name in models:
        medians = (f"{width}: {1000 * statistics.median(seconds[name, width]):.1f}" for width in widths)
        print(f"{name:10}", *medians, "ms", sep="  ")


if __name__ == "__main__":
    typer.run(main)
