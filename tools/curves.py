"""Cost curves to replay against: milliseconds by rows, for a target and for its draft."""

from specdec_cli.decoding.costs import MAX_EVIDENCE, CostTable
from specdec_cli.llama.placement.probe import WIDTHS
from specdec_cli.measure.pair.simulation import Machine

_DRAFT = {rows: 4.75 + 0.3 * rows for rows in WIDTHS}
_LLAMA_CPP_DRAFT = {1: 8.3, 2: 9.8, 3: 12.5, 4: 14.5, 6: 19, 8: 22.5, 16: 39, 32: 70}
_GPU_DRAFT = {rows: 1.5 + 0.02 * rows for rows in WIDTHS}

CURVES = {
    # SmolLM2 1.7B and 135M on two cores, on specdec's kernels,
    "q4": ({1: 29, 2: 29, 3: 29.5, 4: 30, 5: 31, 6: 32, 8: 36, 12: 44, 16: 53, 32: 95}, _DRAFT),
    "q8": ({1: 45, 2: 47, 3: 47, 4: 47, 5: 47.5, 6: 48, 8: 50, 12: 56, 16: 65, 32: 105}, _DRAFT),
    "f16": ({1: 85, 2: 86, 3: 87, 4: 88, 5: 90, 6: 92, 8: 100, 12: 135, 16: 170, 32: 320}, _DRAFT),
    # and on llama.cpp's, whose curves are steeper and uneven.
    "q4-llama.cpp": ({1: 38, 2: 67, 3: 86}, _LLAMA_CPP_DRAFT),
    "q8-llama.cpp": (
        {1: 62, 2: 105, 3: 115, 4: 124, 5: 180, 6: 215, 8: 190, 12: 270, 16: 355, 32: 680},
        _LLAMA_CPP_DRAFT,
    ),
    "f16-llama.cpp": ({2: 148, 3: 160, 4: 170, 5: 185, 6: 199, 8: 250, 12: 327, 16: 410, 32: 790}, _LLAMA_CPP_DRAFT),
    "q8-fast-memory": (
        {1: 42, 2: 72, 3: 90, 4: 110, 5: 170, 6: 200, 8: 152, 12: 203, 16: 245, 32: 430},
        _LLAMA_CPP_DRAFT,
    ),
    "q8-slow-memory": ({1: 90, 2: 121, 3: 136, 4: 156, 6: 252, 8: 214, 16: 381}, _LLAMA_CPP_DRAFT),
    # Made up.
    "cuda": ({1: 13, 2: 14, 3: 15.5, 4: 17, 5: 19, 6: 21, 8: 25, 12: 20, 16: 20.5, 32: 23}, _GPU_DRAFT),
    "flat": ({rows: 20 + 0.1 * rows for rows in WIDTHS}, _GPU_DRAFT),
    "cliff": ({rows: 20 + 0.1 * rows + 45 * (rows > 8) for rows in WIDTHS}, _GPU_DRAFT),
    "steep": ({rows: 5 + 35 * rows for rows in WIDTHS}, _LLAMA_CPP_DRAFT),
}

CHANGES = {"cuda": ((2.0, 4.0), (1.0, 1.5))}  # Of width, for the target and for the draft.


def machines(curve: str) -> tuple[Machine, Machine]:
    """As they stand after some use: every width has been timed."""
    target, draft = (
        CostTable(
            {rows: ms / 1000 for rows, ms in table.items()},
            (0, 0),
            dict.fromkeys(table, MAX_EVIDENCE),
            change=[ms / 1000 for ms in change],
        )
        for table, change in zip(CURVES[curve], CHANGES.get(curve, ((), ())), strict=True)
    )
    return Machine(target), Machine(draft.for_a_draft(can_pad=True))
