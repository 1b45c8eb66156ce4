"""Finds a context's CPU backend, which llama.h does not offer, and only in a library whose structures we know."""

import ctypes
from functools import cache

from specdec_cli.kernels.layouts import TENSOR
from specdec_cli.llama import ggml
from specdec_cli.llama.cpu import graph
from specdec_cli.llama.library import llama_cpp

# llama_context::get_sched(), where the build exports it.
_GET_SCHEDULER = "_ZNK13llama_context9get_schedEv"
_KNOWN_VERSION, _KNOWN_COMMIT = b"1.0.0", b"f5e6915"
_OBJECT_HEADER_BYTES = 32  # ggml puts one before each tensor and graph.
_EMPTY_GRAPH_BYTES = 160  # With its header, and the smallest tables.


@cache
def why_library_is_unknown() -> str | None:
    """LLAMA_CPP_LIB_PATH, or a system's package, can put any build behind the binding."""
    version, commit = ggml.version(), ggml.commit().removesuffix(b"-dirty")
    # A build outside a git checkout has no commit, and a short hash may have more digits.
    if version != _KNOWN_VERSION or not (commit.startswith(_KNOWN_COMMIT) or commit == b"unknown"):
        return f"this is ggml {version.decode()} ({commit.decode()}), not the one in llama-cpp-python 0.3.38"
    sizes = ggml.tensor_overhead() - _OBJECT_HEADER_BYTES, ggml.graph_overhead(0, False)
    if sizes != (TENSOR.itemsize, _EMPTY_GRAPH_BYTES):
        return "this build of ggml has structures of other sizes"
    if not hasattr(llama_cpp.llama_cpp._lib, _GET_SCHEDULER):
        return "this build of llama.cpp hides its backends"
    return None


def rewriter(context: llama_cpp.llama_context_p) -> graph.Rewriter | None:
    """None unless the CPU backend is laid out as expected."""
    cpu = backends(context)[-1]  # Always the last.
    return graph.Rewriter(cpu) if graph.can_rewrite(cpu) else None


def backends(context: llama_cpp.llama_context_p) -> list[int]:
    assert not why_library_is_unknown()
    get_scheduler = getattr(llama_cpp.llama_cpp._lib, _GET_SCHEDULER)
    get_scheduler.restype, get_scheduler.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    scheduler = get_scheduler(context)
    return [ggml.scheduler_backend(scheduler, index) for index in range(ggml.scheduler_backend_count(scheduler))]
