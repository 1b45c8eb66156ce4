"""Finds the widths at which a model gives the same logits bit for bit, and what a pass of each costs."""

import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from specdec_cli.decoding.costs import MAX_EVIDENCE, CostTable
from specdec_cli.decoding.model import COMMITTED, MAX_WIDTH, Logits
from specdec_cli.llama.cpu import graph
from specdec_cli.llama.model import LlamaModel, RunPlan
from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.reporting import Advance

WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
EXPERT_KERNEL_ROWS = 8  # ggml changes kernel when this many rows reach one expert, which a probe's text may never do.
ONE_ROW_SAMPLES = 5
UNSETTLED_PASSES, SETTLED_PASSES = 2, 3  # After a change of width on a GPU.
SLOW_PASS_SECONDS = 0.1  # Beside such a pass, a change of width costs nothing worth measuring.
NEGLIGIBLE_CHANGE = 0.05  # Of a pass of one row.
ROUNDING_SHARE = 0.25  # Of the logits' spread. Rounding moves them less.
PROBE_WORK = 55  # About what a probe reports to its progress bar in all.

# Ordinary words wake the experts of a mixture as real text does, and one repeated token would not.
_TEXT = (
    "the harbour froze in march so we counted 47 boats then wrote def total(items): return sum(items) and asked why "
    "prices rose by 3.5 percent while her doctor played violin near an old volcano in peru"
)


@dataclass
class Calibration:
    """How one model runs on one machine."""

    costs: CostTable  # Its widths are the ones to use.
    bit_exact: bool
    by_head: bool = False
    covered: bool = False  # Our programs run the whole pass, so a row's logits depend on nothing but its own text.


def sample_tokens(vocabulary: Vocabulary, count: int) -> list[int]:
    return list(islice(cycle(vocabulary.tokenize(_TEXT)), count))


def relative_difference(logits: Logits, others: Logits) -> float:
    """As a share of the logits' spread, in the median row: in a few rows, rounding may wake another expert."""
    return float(np.median((logits - others).std(axis=-1) / others.std(axis=-1).clip(1e-30)))


def agree_up_to_rounding(logits: Logits, others: Logits) -> bool:
    return relative_difference(logits, others) < ROUNDING_SHARE


def probe(model: LlamaModel, exact: bool, advance: Advance) -> Calibration:
    """Which widths agree never depends on timing, and so neither does the text."""
    run = _Probe(model, advance)
    if model.on_gpu:
        return run.result_on_gpu()
    if exact:
        for narrowest in _narrowest_widths(model):
            if len(group := run.group_from(narrowest)) > 1:
                return run.result(group, bit_exact=True)
    return run.result(run.every_width(), bit_exact=False)


def _narrowest_widths(model: LlamaModel) -> list[int]:
    """Those to try. With 2, a lone row is padded."""
    header = model.weights.header
    multiplies_floats = header.has_float_weights or header.count("expert_count")  # The router of experts is F32.
    if not multiplies_floats or not model.context.leaves_to_ggml(graph.MUL_MAT):
        return [1]
    # On x86 a lone float row has a kernel of its own. A few rows can agree all the same, by chance.
    return [1, 2] if platform.machine() not in ("x86_64", "AMD64") else [2]


class _Probe:
    def __init__(self, model: LlamaModel, advance: Advance) -> None:
        model.start(RunPlan())
        self._model = model
        self._advance = advance
        self._widths = [width for width in WIDTHS if width <= model.max_width]
        self._seconds: dict[int, list[float]] = defaultdict(list)  # By width.
        self._tokens = sample_tokens(model.weights.vocabulary, 2 * MAX_WIDTH)
        few_rows = self._widths[min(3, len(self._widths) - 1)]
        expected = self._from_start(few_rows)  # Pages the weights in, too.
        # A recurrent model saves its state for every rollback, and each save would put the cache back in cell order.
        # A GPU may read a cache in main memory, and would not know of another order.
        if model.context.rewriter and not model.is_recurrent and not model.on_gpu:
            model.start(RunPlan(by_head=True))
            agrees = np.array_equal(self._from_start(few_rows), expected)
            model.start(RunPlan(by_head=agrees and model.context.cache_order.is_in_effect))
        self._seconds.clear()

    def group_from(self, narrowest: int) -> list[int]:
        """The widths that agree with the narrowest pass in every row.

        The expected rows come from widths that have already agreed: the last one, and then one more pass after it.
        """
        model, group = self._model, [narrowest]
        has_ggml_experts = model.weights.header.count("expert_count") > 0
        has_ggml_experts &= model.context.leaves_to_ggml(graph.MUL_MAT_ID)
        expected = self._from_start(narrowest)
        for width in self._widths[self._widths.index(narrowest) + 1 :]:
            if has_ggml_experts and width >= EXPERT_KERNEL_ROWS:
                break
            filler = min(allowed for allowed in group if group[-1] + allowed >= width)
            expected = np.concatenate([expected[: group[-1]], self._pass(filler)])
            if not np.array_equal(self._from_start(width), expected[:width]):
                break
            group.append(width)
        return group

    def every_width(self) -> list[int]:
        for width in self._widths:
            self._from_start(width)
        return self._widths

    def result(self, widths: Sequence[int], bit_exact: bool) -> Calibration:
        model = self._model
        for _ in range(ONE_ROW_SAMPLES):
            self._from_start(widths[0])
        model.restore([], None)
        costs = CostTable({width: statistics.median_low(self._seconds[width]) for width in widths})
        return Calibration(costs, bit_exact, model.plan.by_head, model.context.is_covered)

    def result_on_gpu(self) -> Calibration:
        """Never bit-exact: kernels change with the width, the cache's length and a row's place among its siblings.

        A width's first use may compile kernels, and the first passes after each change build and record a graph.
        """
        self.every_width()
        is_slow = min(min(seconds) for seconds in self._seconds.values()) > SLOW_PASS_SECONDS
        costs, excesses = {}, []
        for width in self._widths:
            self._seconds.clear()
            for _ in range(1 if is_slow else UNSETTLED_PASSES + SETTLED_PASSES):
                self._from_start(width, reports=False)
            costs[width] = statistics.median(self._seconds[width][-SETTLED_PASSES:])
            excesses.append(np.subtract(self._seconds[width][:UNSETTLED_PASSES], costs[width]))
        self._model.restore([], None)
        change = np.median(excesses, axis=0).clip(0).tolist()
        is_negligible = sum(change) < NEGLIGIBLE_CHANGE * min(costs.values())
        evidence = dict.fromkeys(costs, MAX_EVIDENCE)
        return Calibration(CostTable(costs, evidence=evidence, change=() if is_negligible else change), bit_exact=False)

    def _from_start(self, width: int, reports: bool = True) -> Logits:
        self._model.restore([], None)
        return self._pass(width, reports)

    def _pass(self, width: int, reports: bool = True) -> Logits:
        model, start = self._model, self._model.length
        started = time.perf_counter()
        logits = model.extend(self._tokens[start : start + width], range(COMMITTED, width - 1), width, width)
        self._seconds[width].append(time.perf_counter() - started)
        model.commit(range(width))
        self._advance(reports * (1 + width / 3))
        return logits.copy()
