"""The panel of every quantised format."""

from itertools import product

from specdec_cli.kernels.formats import QuantFormat
from specdec_cli.kernels.functions import ROUNDER
from specdec_cli.kernels.instruction_sets import MAX_INPUT, InstructionSet, Sum
from specdec_cli.kernels.language import (
    F32,
    I8,
    I16,
    I32,
    Value,
    Variable,
    constant,
    fma,
    loop,
    maximum,
    reduce,
    vector,
)
from specdec_cli.kernels.panels import TILE_VECTORS, ProductPanel, Tick, TransposedPanel
from specdec_cli.kernels.rows import Block

LEAST_PEAK = 0x0D000000  # The bits of 2**-101: a smaller peak's reciprocal might overflow.
UNPACKING_WORK = 6  # Unpacking takes about as long as this many inputs do.


class QuantPanel(TransposedPanel, ProductPanel):
    """For each run, its codes, its scale and any offset.

    Inputs are rounded to bytes, with a scale for each block of the format, as ggml rounds them. A record holds those
    bytes, then a correction for each run, then the scales. The correction is the sum of the run's bytes: as a float
    for the format's offset, or else times minus the zero, where the dot product starts.
    """

    format: QuantFormat
    values = 256

    def __init__(self, isa: InstructionSet, format: QuantFormat) -> None:
        super().__init__(isa, format)
        self._flips_signs = format.largest is None and not isa.multiplies_signed
        self._zero, self._largest = (128, 255) if self._flips_signs else (format.zero, format.largest)
        self._runs, self._steps = format.block_values // format.run_values, format.run_values // 4
        self._row_bytes = TILE_VECTORS * self.vector_bytes
        self._run_bytes = (self._steps + 1 + format.has_offset) * self._row_bytes
        self._scales_at = self.values + 4 * (self.values // format.run_values)
        self.bytes = self.values // format.run_values * self._run_bytes
        self.record_bytes = self._scales_at + 4 * (self.values // format.block_values)
        self.encoding = format.block_values, format.run_values, self._zero, format.has_offset
        self.most_inputs = 6 if isa.registers == 32 else 4

    def encode(self, floats: Value, record: Value, block: Value) -> None:
        format = self.format
        runs = [floats.load(vector(F32, format.run_values), 4 * format.run_values * run) for run in range(self._runs)]
        # Compared as integers, so that a NaN wins and reaches the outputs through the scale.
        sizes = runs[0].view(I32).like(LEAST_PEAK)
        for run in runs:
            sizes = maximum(sizes, run.view(I32) & 0x7FFFFFFF)
        peak = reduce(sizes, maximum).view(F32)
        record.store(peak / float(MAX_INPUT), block * 4 + self._scales_at)
        inverse = constant(F32, MAX_INPUT) / peak
        for index, run in enumerate(runs):
            place, rounded = block * self._runs + index, fma(run, inverse, ROUNDER).view(I32)
            record.store(rounded.to(I8), place * format.run_values)
            total = reduce(rounded, Value.__add__).to(I16).to(I32)
            record.store(total.to(F32) if format.has_offset else total * -self._zero, place * 4 + self.values)

    def work(self, values: Value, inputs: Value) -> Value:
        return values * TILE_VECTORS * (inputs + UNPACKING_WORK)

    def _unpack_block(self, source: Block, block: Value, panel: Value, tick: Tick) -> None:
        start = panel + block * (self._runs * self._run_bytes)
        for index, run in enumerate(self.format.unpack(source)):
            tick(self.format.run_values * UNPACKING_WORK)
            codes = [code ^ -0x7F7F7F80 for code in run.codes] if self._flips_signs else run.codes
            for place, part in enumerate([*codes, run.scale, *([] if run.offset is None else [run.offset])]):
                start.store(part, index * self._run_bytes + place * self._row_bytes)

    def _multiply(self, panel: Value, blocks: Value, records: list[Value], sums: list[Value], tick: Tick) -> None:
        def add_block(block: Value, parts: list[list[Value]], totals: list[list[Variable]]) -> None:
            for record, own_parts, own_totals in zip(records, parts, totals, strict=True):
                scale = (record + block * 4).load(F32, self._scales_at)
                for part, total in zip(own_parts, own_totals, strict=True):
                    total.value = fma(part, scale, total.value)

        if self._runs == 1:
            totals = self._load_sums(sums)
            with loop(0, blocks) as block:
                add_block(block, self._run_products(panel, block, records, None, tick), totals)
        else:  # The block fills the panel.
            parts = [[Variable(constant(self.floats, 0.0)) for _ in range(TILE_VECTORS)] for _ in records]
            with loop(0, self._runs) as run:
                for own_parts, values in zip(parts, self._run_products(panel, run, records, parts, tick), strict=True):
                    for part, value in zip(own_parts, values, strict=True):
                        part.value = value
            totals = self._load_sums(sums)
            add_block(blocks.like(0), [[part.value for part in own_parts] for own_parts in parts], totals)
        self._store_sums(sums, totals)

    def _run_products(
        self, panel: Value, run: Value, records: list[Value], addends: list[list[Variable]] | None, tick: Tick
    ) -> list[list[Value]]:
        """One run's products with each record, before the input's scale, plus any addends."""
        isa, start = self.isa, panel + run * self._run_bytes
        tick(self.format.run_values * TILE_VECTORS * len(records))
        corrections = [record + run * 4 + self.values for record in records]
        nothing = constant(vector(I32, isa.lanes), 0)
        dots = [[Sum(nothing.like(at.load(I32)) if self._zero else nothing)] * TILE_VECTORS for at in corrections]
        for step in range(self._steps):
            codes = self._load_vectors(start + step * self._row_bytes, I32)
            for index, record in enumerate(records):
                inputs = (record + run * self.format.run_values).load(I32, 4 * step).broadcast(isa.lanes)
                dots[index] = [isa.step(*pair, inputs, self._largest) for pair in zip(dots[index], codes, strict=True)]
        scales = self._load_vectors(start + self._steps * self._row_bytes)
        results: list[list[Value]] = [[] for _ in records]
        for index, column in product(range(len(records)), range(TILE_VECTORS)):
            dot, scale = isa.total(dots[index][column]).to(F32), scales[column]
            result = dot * scale if addends is None else fma(dot, scale, addends[index][column].value)
            if self.format.has_offset:
                offset = self._load_vectors(start + (self._steps + 1) * self._row_bytes)[column]
                result = fma(offset, corrections[index].load(F32), result)
            results[index].append(result)
        return results
