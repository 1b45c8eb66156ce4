"""Cost curves to replay against: milliseconds by rows, for a target and for its draft."""

from specdec_cli.decoding.costs import MAX_EVIDENCE, CostTable
from specdec_cli.llama.probe import WIDTHS
from specdec_cli.pairs.simulation import Machine

_CPU_DRAFT = {1: 8.3, 2: 9.8, 3: 12.5, 4: 14.5, 6: 19, 8: 22.5, 16: 39, 32: 70}
_GPU_DRAFT = {rows: 1.5 + 0.02 * rows for rows in WIDTHS}

CURVES = {
    # SmolLM2 1.7B and 135M on two cores.
    "q8": ({1: 72, 2: 80, 3: 95, 4: 106, 5: 133, 6: 147, 8: 183, 12: 265, 16: 350, 32: 635}, _CPU_DRAFT),
    "q8-unstreamed": ({1: 62, 2: 105, 3: 115, 4: 124, 5: 180, 6: 215, 8: 190, 12: 270, 16: 355, 32: 680}, _CPU_DRAFT),
    "f16": ({1: 133, 2: 148, 3: 160, 4: 170, 5: 185, 6: 199, 8: 250, 12: 327, 16: 410, 32: 790}, _CPU_DRAFT),
    "f16-padded": ({2: 148, 3: 160, 4: 170, 5: 185, 6: 199, 8: 250, 12: 327, 16: 410, 32: 790}, _CPU_DRAFT),
    "q4": ({1: 38, 2: 67, 3: 86}, _CPU_DRAFT),
    "q8-fast-memory": ({1: 42, 2: 72, 3: 90, 4: 110, 5: 170, 6: 200, 8: 152, 12: 203, 16: 245, 32: 430}, _CPU_DRAFT),
    "q8-slow-memory": ({1: 90, 2: 121, 3: 136, 4: 156, 6: 252, 8: 214, 16: 381}, _CPU_DRAFT),
    # Made up.
    "flat": ({rows: 20 + 0.1 * rows for rows in WIDTHS}, _GPU_DRAFT),
    "cliff": ({rows: 20 + 0.1 * rows + 45 * (rows > 8) for rows in WIDTHS}, _GPU_DRAFT),
    "steep": ({rows: 5 + 35 * rows for rows in WIDTHS}, _CPU_DRAFT),
}


def machines(curve: str) -> tuple[Machine, Machine]:
    """As they stand after some use: every width has been timed."""
    target, draft = (
        CostTable({rows: ms / 1000 for rows, ms in table.items()}, (0, 0), dict.fromkeys(table, MAX_EVIDENCE))
        for table in CURVES[curve]
    )
    return Machine(target), Machine(draft.with_every_width())
