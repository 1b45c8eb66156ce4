"""Finds the widths at which a model gives the same logits bit for bit, and what a pass of each costs."""

import math
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.model import COMMITTED, MAX_WIDTH, Logits
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.mtp import MtpHead
from specdec_cli.llama.streams import STREAMED_TYPES
from specdec_cli.reporting import Advance

WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
WIDEST_FOR_ROW_KERNELS = 4  # Beyond it they lose to the matrix kernels, and serve only where those round differently.
GPU_PREFIX = 254  # Attention on a GPU changes with the cache's length, in steps of 256 cells: passes must cross one.
ONE_ROW_SAMPLES = 5
MOST_STREAM_TRIALS = 5
CLEAR_WIN, CLEAR_LOSS = 0.9, 1.1  # Streamed time, over unstreamed.
PROBE_WORK = 80  # About what a probe reports to its progress bar in all.

# Ordinary words wake the experts of a mixture as real text does, and one repeated token would not.
_TEXT = (
    "the harbour froze in march so we counted 47 boats then wrote def total(items): return sum(items) and asked why "
    "prices rose by 3.5 percent while her doctor played violin near an old volcano in peru"
)


@dataclass
class Kernels:
    """How one model runs on one machine."""

    costs: CostTable  # Its widths are the ones to use.
    row_kernel_widths: tuple[int, ...]
    bit_exact: bool
    streamed: bool = False
    paired: bool = False
    by_head: bool = False


def probe(model: LlamaModel, exact: bool, advance: Advance) -> Kernels:
    """The text never depends on timing. Timing only chooses between kernels that give the same bits."""
    run = _Probe(model, advance)
    if exact:
        for narrowest, paired in _starts(model):
            run.pair(paired)
            if len(group := run.group_from(narrowest)) > 1:
                return run.result(group, bit_exact=True)
    return run.result(run.every_width(), bit_exact=False)


def _starts(model: LlamaModel) -> list[tuple[int, bool]]:
    """The narrowest widths to try, and whether a lone row is paired. That gives it the bits of a padded one."""
    if not model.weights.header.has_float_weights:
        return [(1, False)]
    # On x86 a lone float row has a kernel of its own. In BF16 a few rows can agree all the same, by chance.
    may_agree_as_it_is = model.on_gpu or platform.machine() not in ("x86_64", "AMD64")
    can_pair = not model.on_gpu and model.context.rewriter is not None
    starts = {(1, False): may_agree_as_it_is, (1, True): can_pair, (2, False): True}
    return [start for start, is_tried in starts.items() if is_tried]


def probe_head(head: MtpHead) -> Kernels:
    head.follow(0, [0], np.zeros((1, head.weights.hidden_width), np.float32))
    seconds = []
    for row in range(ONE_ROW_SAMPLES):
        started = time.perf_counter()
        head.extend([0], [row - 1], 1, 1)
        seconds.append(time.perf_counter() - started)
    return Kernels(CostTable({1: statistics.median(seconds)}), (), bit_exact=False)


class _Probe:
    def __init__(self, model: LlamaModel, advance: Advance) -> None:
        self._model = model
        self._advance = advance
        self._widths = [width for width in WIDTHS if width <= model.max_width]
        # On float weights the matrix kernels are far faster from three rows on, and round differently.
        self._has_row_kernels = not model.on_gpu and not model.weights.header.has_float_weights
        self._has_row_kernels &= model.context.use_row_kernels is not None
        self._seconds: dict[tuple[int, bool], list[float]] = defaultdict(list)  # By width and kernels.
        tokens = list(islice(cycle(model.weights.vocabulary.tokenize(_TEXT)), GPU_PREFIX + 2 * MAX_WIDTH))
        self._prefix, self._tokens = (tokens[:GPU_PREFIX], tokens[GPU_PREFIX:]) if model.on_gpu else ([], tokens)
        self._prefix_state = None
        if self._prefix:
            model.prefill(self._prefix, lambda amount: None)
            self._prefix_state = model.context.save()
        model.streamed = model.paired = model.by_head = False
        few_rows = self._widths[min(3, len(self._widths) - 1)]
        expected = self._from_start(few_rows, False)  # Pages the weights in, too.
        # A recurrent model saves its state for every rollback, and each save would put the cache back in cell order.
        if model.context.rewriter and not model.on_gpu and not model.is_recurrent:
            model.by_head = True
            agrees = np.array_equal(self._from_start(few_rows, False), expected)
            model.by_head = agrees and model.context.cache_order.is_in_effect
        model.streamed = self._streams_pay(few_rows)
        self._seconds.clear()

    def _streams_pay(self, width: int) -> bool:
        model = self._model
        matrices = (tensor for name, tensor in model.weights.header.all_tensors.items() if name.startswith("blk."))
        can_stream = not model.on_gpu and model.context.rewriter and model.context.streams
        if not can_stream or not any(matrix.type in STREAMED_TYPES for matrix in matrices):
            return False
        logits, seconds = {}, {True: math.inf, False: math.inf}
        # Live passes cannot correct this choice. A busy machine hides the gain, so a tie goes to the streams.
        for trial in range(1, MOST_STREAM_TRIALS + 1):
            for streamed in (True, False):
                model.streamed = streamed
                logits[streamed] = self._from_start(width, False)
                seconds[streamed] = min(seconds[streamed], self._seconds[width, False][-1])
            if not np.array_equal(logits[True], logits[False]):
                return False
            if trial > 1 and seconds[True] < CLEAR_WIN * seconds[False]:
                break
        return seconds[True] < CLEAR_LOSS * seconds[False]

    def pair(self, wanted: bool) -> None:
        self._model.paired = wanted
        self._seconds.pop((1, False), None)

    def group_from(self, narrowest: int) -> dict[int, list[bool]]:
        """The kernels, by width, that agree with the narrowest pass in every row.

        The expected rows come from widths that have already agreed: the last one, and then one more pass after it.
        """
        group = {narrowest: [False]}
        expected = self._from_start(narrowest, False)
        agreeing = [False, True] if self._has_row_kernels else [False]
        for width in self._widths[self._widths.index(narrowest) + 1 :]:
            held = max(group)
            filler = min(allowed for allowed in group if held + allowed >= width)
            expected = np.concatenate([expected[:held], self._pass(filler, group[filler][0])])
            if width > WIDEST_FOR_ROW_KERNELS:
                agreeing = agreeing[:1]
            tried = agreeing
            agreeing = [rows for rows in tried if np.array_equal(self._from_start(width, rows), expected[:width])]
            if not agreeing:
                break
            group[width] = agreeing
            if agreeing[-1] != tried[-1]:
                self._from_start(width, agreeing[0])  # The cache must not be left with what disagreed.
        return group

    def every_width(self) -> dict[int, list[bool]]:
        options = {}
        for width in self._widths:
            logits = self._from_start(width, False)
            tries_rows = self._has_row_kernels and 1 < width <= WIDEST_FOR_ROW_KERNELS
            options[width] = (
                [False, True] if tries_rows and np.array_equal(self._from_start(width, True), logits) else [False]
            )
        return options

    def result(self, options: dict[int, list[bool]], bit_exact: bool) -> Kernels:
        for _ in range(ONE_ROW_SAMPLES):
            self._from_start(min(options), False)
        for width, kernels in options.items():
            for rows in kernels if len(kernels) > 1 else ():  # Live passes cannot correct this choice.
                self._from_start(width, rows)
        self._model.restore([], None)
        # One reading of one width is too noisy to choose by, so a single width divides the two sets of kernels.
        choices = [
            {width: kernels[-1] if width <= divide else kernels[0] for width, kernels in options.items()}
            for divide in options
        ]
        best = min(choices, key=lambda choice: sum(math.log(self._typical(option)) for option in choice.items()))
        costs = CostTable({width: self._typical((width, rows)) for width, rows in best.items()})
        return Kernels(
            costs,
            tuple(width for width, rows in best.items() if rows),
            bit_exact,
            self._model.streamed,
            self._model.paired,
            self._model.by_head,
        )

    def _typical(self, option: tuple[int, bool]) -> float:
        return statistics.median_low(self._seconds[option])

    def _from_start(self, width: int, row_kernels: bool) -> Logits:
        self._model.restore(self._prefix, self._prefix_state)
        return self._pass(width, row_kernels)

    def _pass(self, width: int, row_kernels: bool) -> Logits:
        model, start = self._model, self._model.length - len(self._prefix)
        tokens: Sequence[int] = self._tokens[start : start + width]
        model.row_kernel_widths = [width] if row_kernels else []
        started = time.perf_counter()
        logits = model.extend(tokens, range(COMMITTED, width - 1), width, width)
        self._seconds[width, row_kernels].append(time.perf_counter() - started)
        model.commit(range(width))
        self._advance(1 + width / 3)
        return logits.copy()
