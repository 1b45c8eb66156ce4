"""A loaded GGUF: its weights and its vocabulary."""

import os
import re
import sys
import time
from dataclasses import dataclass

from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.cpu import huge_pages
from specdec_cli.llama.cpu.kernel_choice import Kernels
from specdec_cli.llama.gguf import long_rope
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import is_out_of_memory, llama_cpp, take_errors
from specdec_cli.llama.placement import rpc
from specdec_cli.llama.placement.offload import ON_CPU, Offload
from specdec_cli.llama.vocabulary import Vocabulary


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs. Each field can change its kernels, and so its costs and its rounding."""

    threads: int
    offload: Offload = ON_CPU
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    kernels: Kernels = "llama.cpp"
    rope_factors: long_rope.RopeFactors | None = None

    @property
    def whose_kernels(self) -> str:
        """As --kernels names them."""
        return "specdec" if self.kernels == "specdec" else "llama.cpp"


class Weights:
    def __init__(self, header: Header, placement: Placement, *, dry_run: bool = False, load_mtp: bool = False) -> None:
        """A dry run builds every structure, and reads no weights."""
        self.header = header
        self.placement = placement
        self.has_head = load_mtp
        self.gpu_tokens = sys.maxsize  # The longest text whose cache has room on the GPU.
        params = llama_cpp.llama_model_default_params()
        self._kept_alive = placement.offload.write_to(params)
        params.load_mtp = load_mtp
        params.use_extra_bufts = placement.kernels != "specdec"  # Ours read every type that llama.cpp would repack.
        if placement.rope_factors:
            params.kv_overrides = long_rope.metadata_overrides(header, placement.rope_factors)
        if dry_run:
            params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        take_errors()
        started = time.perf_counter()
        if not placement.offload.uses_gpu and not dry_run:
            huge_pages.read_ahead(header.shards)
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(header.path), params)
        self.load_seconds = time.perf_counter() - started
        if not handle:
            reason = take_errors()
            if is_out_of_memory(reason):
                raise SpecdecError(
                    f"No memory for {header.path} ({reason}). Lower -ngl or -ngld, or use a smaller quant."
                )
            if "Failed to connect" in reason:
                raise rpc.unusable(" or ".join(placement.offload.peers), reason)
            if placement.offload.overrides and re.search("regex|regular expression", reason):
                raise UsageError(f"llama.cpp cannot read a pattern of -ot ({reason}). Write it as JavaScript would.")
            raise SpecdecError(
                f"llama.cpp cannot load {header.path}: {reason}. "
                "The file may be newer than this llama.cpp, or made for another program: try another GGUF of the model."
            )
        self.handle = handle
        self.device = placement.offload.describe(header.layers)
        self.vocabulary = Vocabulary(handle, header)
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.is_recurrent = bool(llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle))
        self.window: int = llama_cpp.llama_model_n_swa(handle)  # 0 for full attention.
        self.hidden_size: int = llama_cpp.llama_model_n_embd_out(handle)
        if llama_cpp.llama_model_has_encoder(handle) or llama_cpp.llama_model_is_diffusion(handle):
            self.close()
            raise SpecdecError(f"{header.path} is an encoder or diffusion model. Use a decoder-only language model.")

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)
