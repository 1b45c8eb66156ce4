"""The structures that Python, ggml and the kernels share, each written once as a numpy record."""

import numpy as np

from specdec_cli.kernels.language import CACHE_LINE, F32, I32, I64, Value, constant

# ggml_tensor, from ggml.h. `ne` is the shape and `nb` the strides in bytes, both innermost first.
TENSOR = np.dtype(
    [
        ("type", np.intc),
        ("buffer", np.intp),
        ("ne", np.int64, 4),
        ("nb", np.intp, 4),
        ("op", np.intc),
        ("op_params", np.int32, 16),
        ("flags", np.int32),
        ("src", np.intp, 10),
        ("view_of", np.intp),  # The tensor that owns the memory, or else 0.
        ("view_offset", np.intp),
        ("data", np.intp),
        ("name", "S64"),
        ("extra", np.intp),  # Set for weights that were repacked.
        ("padding", "S8"),
    ],
    align=True,
)


def _words(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names])


# One kernel applied to one node. One thread calls begin(step, workspace, threads), which sets `items`. Then any
# threads call work(step, workspace, item, scratch), once for each item.
STEP = _words("begin", "work", "node", "argument", "items", "threads", "next_weights", "next_weight_bytes")

# The memory that a context's steps share. `sorted_rows` and `groups` are explained in `product`.
WORKSPACE = _words("inputs", "sorted_rows", "groups", "group_count", "scratch", "scratch_bytes", "queues", "yield_cpu")
GROUP = _words("matrix", "first", "count")

# Consecutive steps, which ggml runs as one node. `unfinished` changes often, so it has a cache line to itself.
PROGRAM = np.dtype(
    [
        *_words("first_step", "end_step", "workspace", "has_ended", "threads_gone", "step").descr,
        ("gap", f"V{CACHE_LINE}"),
        ("unfinished", np.int64),
        ("last_gap", f"V{CACHE_LINE}"),
    ]
)


class Struct:
    """One of these records, as compiled code sees it."""

    def __init__(self, layout: np.dtype[np.void], address: Value) -> None:
        self.address = address
        assert layout.fields
        self._fields = layout.fields

    def at(self, name: str) -> Value:
        return self.address + self._fields[name][1]

    def __getitem__(self, name: str) -> Value:
        return self.at(name).load(I64)

    def __setitem__(self, name: str, value: Value | int) -> None:
        self.at(name).store(value if isinstance(value, Value) else constant(I64, value))


class Tensor(Struct):
    def __init__(self, address: Value) -> None:
        super().__init__(TENSOR, address)
        self.data = self["data"]
        self.ne, self.nb = ([self.at(name).load(I64, 8 * axis) for axis in range(4)] for name in ("ne", "nb"))

    def source_address(self, index: int) -> Value:
        """0 if the node has no such source."""
        return self.at("src").load(I64, 8 * index)

    def source(self, index: int) -> Tensor:
        return Tensor(self.source_address(index))

    def parameter(self, index: int) -> Value:
        return self.at("op_params").load(I32, 4 * index).view(F32)
