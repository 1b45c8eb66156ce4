"""One llama.cpp context: passes, sequences and saved state, behind the checks that keep it from aborting."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_cli.decoding.model import Logits
from specdec_cli.errors import SpecdecError
from specdec_cli.llama import ggml
from specdec_cli.llama.cpu import graph, hook
from specdec_cli.llama.cpu.cache_by_head import CacheByHead
from specdec_cli.llama.cpu.governor import governor_for
from specdec_cli.llama.cpu.kernel_choice import host_catalogue
from specdec_cli.llama.cpu.lowering import Lowering
from specdec_cli.llama.cpu.thread_pool import thread_pool
from specdec_cli.llama.ggml import TYPE_IDS
from specdec_cli.llama.gguf import long_rope
from specdec_cli.llama.library import llama_cpp, take_errors
from specdec_cli.llama.placement import rpc
from specdec_cli.llama.weights import Weights

State = NDArray[np.uint8]
Hidden = NDArray[np.float32]  # The rows that a model hands to its MTP head.

MAX_OUTPUTS = 64  # Sizes the reserved logits. It must not be below the number of sequences.


class ContextShape(NamedTuple):
    cells: int
    batch_rows: int
    sequences: int
    snapshots: int = 0  # How many tokens a recurrent state can take back, on the architectures that allow it.
    mtp_head: bool = False
    cache_on_gpu: bool = True  # For the layers that are there.


class Context:
    def __init__(self, weights: Weights, shape: ContextShape) -> None:
        self._weights, self.shape = weights, shape
        self._vocabulary_size = weights.vocabulary.size
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(shape.cells, shape.batch_rows)  # A smaller context would cap the batch.
        params.n_batch = params.n_ubatch = shape.batch_rows
        params.n_seq_max, params.n_rs_seq, params.n_outputs_max = shape.sequences, shape.snapshots, MAX_OUTPUTS
        params.n_threads = params.n_threads_batch = weights.placement.threads
        params.type_k = TYPE_IDS[weights.placement.cache_type_k]
        params.type_v = TYPE_IDS[weights.placement.cache_type_v]
        params.kv_unified = params.swa_full = True
        if not shape.cache_on_gpu:  # Left to itself, llama.cpp would turn flash attention off.
            params.offload_kqv, params.flash_attn_type = False, llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        if weights.placement.rope_factors:  # YaRN needs the true length, which the weights were not told.
            params.yarn_orig_ctx = long_rope.original_context(weights.header)
        if shape.mtp_head:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        take_errors()
        with rpc.sharing_a_peer() if weights.has_head and weights.placement.offload.peers else nullcontext():
            handle = llama_cpp.llama_init_from_model(weights.handle, params)
        if not handle:
            raise SpecdecError(
                f"Cannot make a cache of {shape.cells:,} tokens for {weights.header.path} ({take_errors()}). "
                "Lower -c, or on a GPU -ngl or -ngld; if you set -ctk or -ctv, try without."
            )
        self.handle = handle
        memory = llama_cpp.llama_get_memory(handle)
        if not memory:
            self.close()
            raise SpecdecError(f"{weights.header.path} keeps no cache, so it cannot generate text. Use a chat model.")
        self._memory = memory
        self.cells: int = llama_cpp.llama_n_ctx(handle)
        self.snapshots: int = llama_cpp.llama_n_rs_seq(handle)
        kernels, threads = weights.placement.kernels, weights.placement.threads
        ggml.attach_thread_pool(handle, thread_pool(threads), thread_pool(threads))
        self.rewriter = None if kernels == "llama.cpp" else hook.rewriter(handle)
        self.lowering = Lowering(host_catalogue(), threads) if self.rewriter and kernels == "specdec" else None
        # Another backend, such as BLAS, takes some wide products before we see them.
        self._has_other_backends = not self.rewriter or len(hook.backends(handle)) > 1
        self._governor, self._has_run = governor_for(threads), False
        self.cache_order = CacheByHead(self.rewriter.forget if self.rewriter else lambda: None)
        self._make_batch(shape.batch_rows, shape.sequences)

    def _make_batch(self, rows: int, sequences: int) -> None:
        """The batch points into arrays of ours, so a row too many is a numpy error and not a heap overrun."""
        self._tokens, self._positions, self._id_counts = np.zeros((3, rows), np.int32)
        self._ids = np.zeros((rows, sequences), np.int32)
        self._id_rows = self._ids.ctypes.data + np.arange(rows, dtype=np.intp) * self._ids.strides[0]
        self._wants_logits = np.zeros(rows, np.int8)
        self._batch: Any = llama_cpp.llama_batch()
        arrays: dict[str, NDArray[Any]] = {"token": self._tokens, "pos": self._positions, "n_seq_id": self._id_counts}
        arrays |= {"seq_id": self._id_rows, "logits": self._wants_logits}
        for name, array in arrays.items():
            setattr(self._batch, name, array.ctypes.data_as(type(getattr(self._batch, name))))

    def leaves_to_ggml(self, *ops: int) -> bool:
        """Whether llama.cpp's kernels may have run one of these operations, in the passes so far."""
        return not self.lowering or self._has_other_backends or not self.lowering.left_to_ggml.isdisjoint(ops)

    @property
    def is_covered(self) -> bool:
        """Whether our programs ran the whole of every pass so far."""
        return bool(self.lowering and not self._has_other_backends and not self.lowering.left_to_ggml)

    def _governing(self) -> AbstractContextManager[None]:
        """ggml's products and attention may round differently on fewer threads, so they always get them all."""
        if not self._has_run or self.leaves_to_ggml(graph.MUL_MAT, graph.MUL_MAT_ID, graph.ATTENTION):
            self._has_run = True
            return nullcontext()
        llama_cpp.llama_set_n_threads(self.handle, self._governor.threads, self._governor.threads)
        return self._governor.watching()

    def _rewriting(self, cache_by_head: bool) -> AbstractContextManager[None]:
        rewrites: list[graph.Rewrite] = [self.lowering.rewrite] if self.lowering else []
        if cache_by_head:
            rewrites.insert(0, self.cache_order.rewrite)
        else:
            self.cache_order.to_cell_order()
        return self.rewriter.applying(rewrites) if self.rewriter and rewrites else nullcontext()

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        outputs: int,
        sequences: Sequence[Sequence[int]] | None = None,
        hidden: Hidden | None = None,
        cache_by_head: bool = False,
    ) -> Logits:
        """One pass, on sequence 0 unless each row's `sequences` are given. Waits for the device.

        Returns a view of the last `outputs` rows' logits, which the next pass overwrites.
        """
        rows = len(tokens)
        assert 0 <= outputs <= min(rows, MAX_OUTPUTS) and rows <= len(self._tokens)
        self._batch.n_tokens = rows
        self._tokens[:rows], self._positions[:rows] = tokens, positions
        self._wants_logits[: rows - outputs], self._wants_logits[rows - outputs : rows] = 0, 1
        self._id_counts[:rows], self._ids[:rows, 0] = 1, 0
        for row, ids in enumerate(sequences or ()):
            self._id_counts[row], self._ids[row, : len(ids)] = len(ids), ids
        self._batch.embd = None if hidden is None else hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        with self._governing(), self._rewriting(cache_by_head):
            code = llama_cpp.llama_decode(self.handle, self._batch)
        if code:
            raise SpecdecError(
                f"llama.cpp failed to run {self._weights.header.path} (code {code}: {take_errors()}). "
                "If memory ran out, lower -c, -ngl or -ngld."
            )
        if not outputs:
            llama_cpp.llama_synchronize(self.handle)
            return np.empty((0, self._vocabulary_size), np.float32)
        return float_view(llama_cpp.llama_get_logits(self.handle), outputs, self._vocabulary_size)

    def keep_hidden_rows(self, wanted: bool) -> None:
        llama_cpp.llama_set_embeddings_nextn(self.handle, wanted, False)

    def hidden_rows(self) -> Hidden:
        """A copy of the latest pass's, one for each of its rows."""
        rows = llama_cpp.llama_get_embeddings_nextn(self.handle)
        return float_view(rows, self._batch.n_tokens, self._weights.hidden_size).copy()

    def cut(self, sequence: int, start: int) -> None:
        """Remove a sequence's positions from `start` on."""
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1):
            raise SpecdecError(
                f"The cache of {self._weights.header.path} refused to roll back, so the text would be wrong. "
                "Use another model."
            )

    def share(self, source: int, destination: int, start: int, end: int) -> None:
        """Add the cells at positions [start, end) of one sequence to another. No data is copied."""
        llama_cpp.llama_memory_seq_cp(self._memory, source, destination, start, end)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self.cache_order.clear()

    def save(self, recurrent_part_only: bool = False) -> State:
        """The state of sequence 0."""
        self.cache_order.to_cell_order()
        flags = int(recurrent_part_only)
        state = np.empty(llama_cpp.llama_state_seq_get_size_ext(self.handle, 0, flags), np.uint8)
        if not llama_cpp.llama_state_seq_get_data_ext(self.handle, _byte_pointer(state), len(state), 0, flags):
            raise SpecdecError(f"Cannot save the cache of {self._weights.header.path} ({take_errors()}). Lower -c.")
        return state

    def restore(self, state: State, recurrent_part_only: bool = False) -> None:
        self.cache_order.to_cell_order()
        flags = int(recurrent_part_only)
        if not llama_cpp.llama_state_seq_set_data_ext(self.handle, _byte_pointer(state), len(state), 0, flags):
            raise SpecdecError(f"Cannot restore the cache of {self._weights.header.path} ({take_errors()}). Lower -c.")

    def save_file(self, path: Path) -> None:
        """Like `save`, with no copy in memory."""
        self.cache_order.to_cell_order()
        no_tokens = (llama_cpp.llama_token * 1)()
        size = llama_cpp.llama_state_seq_save_file(self.handle, os.fsencode(path), 0, no_tokens, 0)
        if not size or size != path.stat().st_size:  # The last write may fail only as the file is closed.
            raise OSError(0, take_errors())

    def restore_file(self, path: Path) -> bool:
        """llama.cpp trusts the file, so check it first. Bytes after the state are ignored."""
        self.cache_order.to_cell_order()
        no_tokens, count = (llama_cpp.llama_token * 1)(), ctypes.byref(ctypes.c_size_t())
        return bool(llama_cpp.llama_state_seq_load_file(self.handle, os.fsencode(path), 0, no_tokens, 0, count))

    @property
    def state_bytes(self) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self.handle, 0, 0))

    def close(self) -> None:
        llama_cpp.llama_free(self.handle)


def float_view(pointer: Any, rows: int, columns: int) -> NDArray[np.float32]:
    floats = (ctypes.c_float * (rows * columns)).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(floats), np.float32).reshape(rows, columns)


def _byte_pointer(state: State) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
