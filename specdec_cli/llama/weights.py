"""A loaded GGUF: its weights and its vocabulary."""

import ctypes
import os
import time
from dataclasses import dataclass

from specdec_cli.errors import SpecdecError
from specdec_cli.llama.cpu import huge_pages
from specdec_cli.llama.cpu.kernel_choice import Kernels
from specdec_cli.llama.gguf import long_rope
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import llama_cpp, take_errors
from specdec_cli.llama.placement import devices
from specdec_cli.llama.vocabulary import Vocabulary

ALL_LAYERS = -1


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs. Each field can change its kernels, and so its costs and its rounding."""

    threads: int
    gpu_layers: int = 0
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
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = placement.gpu_layers
        params.load_mtp = load_mtp
        params.use_extra_bufts = placement.kernels != "specdec"  # Ours read every type that llama.cpp would repack.
        if placement.rope_factors:
            params.kv_overrides = long_rope.metadata_overrides(header, placement.rope_factors)
        no_devices = (ctypes.c_void_p * 1)()
        if placement.gpu_layers == 0:
            params.devices = ctypes.addressof(no_devices)  # Or else a GPU would still take the wide passes.
        if dry_run:
            params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        take_errors()
        started = time.perf_counter()
        if placement.gpu_layers == 0 and not dry_run:
            huge_pages.read_ahead(header.shards)
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(header.path), params)
        self.load_seconds = time.perf_counter() - started
        if not handle:
            reason = take_errors()
            if "alloc" in reason or "out of memory" in reason:
                raise SpecdecError(
                    f"No memory for {header.path} ({reason}). Lower -ngl or -ngld, or use a smaller quant."
                )
            raise SpecdecError(
                f"llama.cpp cannot load {header.path}: {reason}. "
                "The file may be newer than this llama.cpp, or made for another program: try another GGUF of the model."
            )
        self.handle = handle
        self.vocabulary = Vocabulary(handle, header)
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.is_recurrent = bool(llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle))
        self.window: int = llama_cpp.llama_model_n_swa(handle)  # 0 for full attention.
        self.hidden_size: int = llama_cpp.llama_model_n_embd_out(handle)
        if llama_cpp.llama_model_has_encoder(handle) or llama_cpp.llama_model_is_diffusion(handle):
            self.close()
            raise SpecdecError(f"{header.path} is an encoder or diffusion model. Use a decoder-only language model.")

    @property
    def device(self) -> str:
        """Where the layers are. The output layer counts as one, as it does for -ngl."""
        layers = llama_cpp.llama_model_n_layer(self.handle) + 1
        offloaded = layers if self.placement.gpu_layers < 0 else min(layers, self.placement.gpu_layers)
        names = "+".join(gpu.name for gpu in devices.gpus()) if offloaded else ""
        if not names:
            return "CPU"
        return names if offloaded == layers else f"{names} ({offloaded} of {layers} layers) and CPU"

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)
