"""ggml's worker threads. Without a pool, a build that lacks OpenMP starts new ones for every pass."""

import ctypes
from functools import cache

from specdec_cli.llama import ggml

_PARAMS_BYTES = 1024  # More than ggml_threadpool_params, which ggml fills in itself.


@cache
def thread_pool(threads: int) -> int:
    """Every context shares it, since passes run one at a time and waiting threads spin."""
    params = ctypes.create_string_buffer(_PARAMS_BYTES)
    ggml.thread_pool_params(params, threads)
    address = ggml.backend_function(ggml.backend_by_name(b"CPU"), b"ggml_threadpool_new")
    return int(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)(params))
