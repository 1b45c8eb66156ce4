"""The inner loops of every product.

A tile is two vectors' worth of weight rows. A panel is a stretch of a tile, unpacked into the L1 cache, where it meets
every input: so each further input costs only its multiplications. A record is the same stretch of one input.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from itertools import product

from specdec_cli.kernels.formats import Format
from specdec_cli.kernels.instruction_sets import InstructionSet
from specdec_cli.kernels.language import F32, Value, Variable, loop, vector, when
from specdec_cli.kernels.rows import Block

TILE_VECTORS = 2  # Each broadcast of an input serves this many.

Tick = Callable[[int], None]  # Is told of each stretch of work, so that it can prefetch meanwhile.


class Panel(ABC):
    values: int  # Of each row.
    bytes: int
    record_bytes: int
    most_inputs: int  # Whose sums fit in the registers.

    def __init__(self, isa: InstructionSet, format: Format) -> None:
        self.isa, self.format = isa, format
        self.floats, self.vector_bytes = vector(F32, isa.lanes), 4 * isa.lanes
        self.rows = TILE_VECTORS * isa.lanes

    @abstractmethod
    def unpack(self, row_addresses: Value, offset: Value, blocks: Value, panel: Value, tick: Tick) -> None:
        """Fills the panel with the blocks that start `offset` bytes into each of the tile's rows."""

    @abstractmethod
    def _multiply(self, panel: Value, blocks: Value, records: list[Value], sums: list[Value], tick: Tick) -> None: ...

    def multiply(
        self, panel: Value, blocks: Value, records: Value, inputs: Value, sums: Value, sums_stride: int, tick: Tick
    ) -> None:
        """Adds the panel's products with consecutive records to their sums: a float for each row of the tile."""

        def multiply_some(first: Value, count: int) -> None:
            own_records, own_sums = records + first * self.record_bytes, sums + first * sums_stride
            addresses = [own_records + index * self.record_bytes for index in range(count)]
            self._multiply(panel, blocks, addresses, [own_sums + index * sums_stride for index in range(count)], tick)

        rest = inputs % self.most_inputs
        with loop(0, inputs - rest, self.most_inputs) as first:
            multiply_some(first, self.most_inputs)
        for count in range(1, self.most_inputs):
            with when(rest.equals(count)):
                multiply_some(inputs - rest, count)


class ProductPanel(Panel):
    """One of weights."""

    encoding: Hashable  # Panels with the same one can share their records.

    @abstractmethod
    def encode(self, floats: Value, record: Value, block: Value) -> None:
        """Puts one block of an input in its record."""

    @abstractmethod
    def work(self, values: Value, inputs: Value) -> Value:
        """All that the ticks of a tile add up to."""


class TransposedPanel(Panel):
    """Each lane holds one row, and so one output."""

    @abstractmethod
    def _unpack_block(self, source: Block, block: Value, panel: Value, tick: Tick) -> None: ...

    def unpack(self, row_addresses: Value, offset: Value, blocks: Value, panel: Value, tick: Tick) -> None:
        with loop(0, TILE_VECTORS) as column, loop(0, blocks) as block:
            addresses = row_addresses + column * (8 * self.isa.lanes)
            source = Block(self.isa, addresses, offset + block * self.format.block_bytes)
            self._unpack_block(source, block, panel + column * self.vector_bytes, tick)

    def _load_vectors(self, address: Value, element: object = F32) -> list[Value]:
        kind = vector(element, self.isa.lanes)
        return [address.load(kind, column * self.vector_bytes) for column in range(TILE_VECTORS)]

    def _load_sums(self, sums: list[Value]) -> list[list[Variable]]:
        return [[Variable(total) for total in self._load_vectors(address)] for address in sums]

    def _store_sums(self, sums: list[Value], totals: list[list[Variable]]) -> None:
        for (address, row), column in product(zip(sums, totals, strict=True), range(TILE_VECTORS)):
            address.store(row[column].value, column * self.vector_bytes)
