"""How open rows enter a cache and how rejected ones leave it, for each kind of cache."""

from collections.abc import Sequence
from typing import Protocol

from specdec_cli.decoding.model import COMMITTED
from specdec_cli.llama.context import Context, State

BRANCH_SEQUENCES = 32
PARKING_SEQUENCE = BRANCH_SEQUENCES
MAX_PARKED_CELLS = 256


class Cache(Protocol):
    """Sequence 0 holds the `length` committed tokens."""

    length: int

    def open(self, parents: Sequence[int]) -> tuple[Sequence[int], list[list[int]] | None]:
        """Prepare for a pass that adds these rows. Returns each row's position and sequences."""

    def commit(self, path: Sequence[int]) -> None: ...

    @property
    def has_gaps(self) -> bool:
        """Whether cells that are not the text's lie among those that are."""


class AttentionCache:
    """A tree of rows in a KV cache, full or sliding-window.

    llama.cpp takes no attention mask: a row sees the cells of its sequence. So each leaf has a sequence,
    and a row belongs to the sequences of all the leaves below it.

    Attention sums in cell order, so logits stay bit for bit the same only while the text's cells are in order.
    New rows fill the first free cells. A rejected cell that lies before a kept one is therefore parked, not freed.

    A GPU rounds differently anyway, so nothing is parked there. Its passes are short enough for the building of a graph
    to matter, and llama.cpp builds one whenever the number of sequences changes. So a target's last leaf is given
    extra sequences, to keep that number the same.
    """

    def __init__(self, context: Context, length: int, on_gpu: bool, is_target: bool) -> None:
        self.length = length
        self._context = context
        self._on_gpu, self._is_target = on_gpu, is_target
        self._last_shape = 0, 0  # The rows and the sequences of the latest pass that began a tree.
        self._parked = 0
        self._shared = [0] * BRANCH_SEQUENCES  # How much of the committed text each sequence already holds.
        self._parents: list[int] = []
        self._positions: list[int] = []
        self._sequence_of_row: list[int] = []  # One of the sequences that hold each open row.
        self._tips = [COMMITTED]  # The last row of each sequence in use.

    @property
    def has_gaps(self) -> bool:
        return self._parked > 0

    def open(self, parents: Sequence[int]) -> tuple[Sequence[int], list[list[int]] | None]:
        first = len(self._parents)
        for parent in parents:
            self._parents.append(parent)
            self._positions.append(self._position(parent) + 1)
        sequences_of_row: list[list[int]] = [[] for _ in parents]
        leaves = sorted(set(range(first, len(self._parents))).difference(parents))
        if self._on_gpu and self._is_target and not first:
            rows, sequences = self._last_shape
            leaves += leaves[-1:] * (sequences - len(leaves) if rows == len(parents) else 0)
            self._last_shape = len(parents), len(leaves)
        for leaf in leaves:
            new_rows, anchor = [], leaf
            while anchor >= first:
                new_rows.append(anchor)
                anchor = self._parents[anchor]
            sequence = self._tips.index(anchor) if anchor in self._tips else self._fork(anchor)
            self._tips[sequence] = leaf
            for row in new_rows:
                sequences_of_row[row - first].append(sequence)
        self._sequence_of_row += [sequences[0] for sequences in sequences_of_row]
        return self._positions[first:], sequences_of_row if len(self._tips) > 1 else None

    def commit(self, path: Sequence[int]) -> None:
        parks = bool(path) and not self._on_gpu
        if parks and self._parked + path[-1] + 1 - len(path) > MAX_PARKED_CELLS:
            path = [row for index, row in enumerate(path) if row == index]  # The rest is fed again, in order.
        context, start, end = self._context, self.length, self.length + len(path)
        winner = self._sequence_of_row[path[-1]] if path else 0
        for row in set(range(path[-1] if parks else 0)).difference(path):
            context.share(self._sequence_of_row[row], PARKING_SEQUENCE, self._positions[row], self._positions[row] + 1)
            self._parked += 1
        for sequence in range(len(self._tips)):
            self._shared[sequence] = end if sequence == winner else start
            context.cut(sequence, self._shared[sequence])
        if winner:
            context.share(winner, 0, start, end)
        self.length = end
        self._parents, self._positions, self._sequence_of_row, self._tips = [], [], [], [COMMITTED]

    def drop_padding(self, rows: int) -> None:
        """Takes back the last open rows, which are a chain below the row before them."""
        kept = len(self._parents) - rows
        sequence = self._tips.index(len(self._parents) - 1)
        self._context.cut(sequence, self._positions[kept])
        self._tips[sequence] = kept - 1
        del self._parents[kept:], self._positions[kept:], self._sequence_of_row[kept:]

    def _position(self, row: int) -> int:
        return self.length - 1 if row == COMMITTED else self._positions[row]

    def _fork(self, anchor: int) -> int:
        """A new sequence that holds the text up to and including `anchor`."""
        sequence = len(self._tips)
        assert sequence < BRANCH_SEQUENCES
        source = 0 if anchor == COMMITTED else self._sequence_of_row[anchor]
        self._context.share(source, sequence, self._shared[sequence], self._position(anchor) + 1)
        self._tips.append(anchor)
        return sequence


class RecurrentCache:
    """A chain of rows in a recurrent or hybrid model, whose state cannot be cut at will.

    With snapshots, llama.cpp can take back all but the first row of the latest pass. Without, the state is saved
    before each pass, and a rejection goes back to the start of the pass that it falls in.
    """

    has_gaps = False

    def __init__(self, context: Context, length: int) -> None:
        self.length = length
        self._context = context
        self._open_rows = 0
        self._checkpoints: dict[int, State] = {}  # By the number of open rows that they hold.

    def open(self, parents: Sequence[int]) -> tuple[Sequence[int], list[list[int]] | None]:
        first, rows = self._open_rows, len(parents)
        assert list(parents) == list(range(first - 1, first - 1 + rows))
        only_the_pending_token = first == 0 and rows == 1
        if not self._context.snapshots and not only_the_pending_token:
            self._checkpoints[first] = self._context.save(recurrent_part_only=True)
        self._open_rows += rows
        return range(self.length + first, self.length + first + rows), None

    def commit(self, path: Sequence[int]) -> None:
        kept = len(path)
        if kept < self._open_rows:
            if not self._context.snapshots:
                kept = max(rows for rows in self._checkpoints if rows <= kept)
                self._context.restore(self._checkpoints[kept], recurrent_part_only=True)
            self._context.cut(0, self.length + kept)
        self.length += kept
        self._open_rows, self._checkpoints = 0, {}
