"""Ways to change how ggml runs a pass on the CPU, none of which llama.h offers."""

import ctypes
from collections.abc import Callable

from specdec_cli.llama import ggml, graph
from specdec_cli.llama.library import llama_cpp

# llama.h has no way to a context's backends. llama_context::get_sched() has, where the build exports it.
_GET_SCHEDULER = "_ZNK13llama_context9get_schedEv"
_SetReferenceMode = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_bool)


def row_kernel_switch(context: llama_cpp.llama_context_p) -> Callable[[bool], None] | None:
    """A pass of two or more rows goes to matrix kernels. ggml's reference mode keeps the one-row kernels instead."""
    if not (cpu := _cpu_backend(context)):
        return None
    address = ggml.registry_function(ggml.device_registry(ggml.backend_device(cpu)), b"ggml_backend_cpu_set_use_ref")
    if not address:
        return None
    set_reference_mode = _SetReferenceMode(address)
    return lambda wanted: set_reference_mode(cpu, wanted)


def rewriter(context: llama_cpp.llama_context_p) -> graph.Rewriter | None:
    cpu = _cpu_backend(context)
    return graph.Rewriter(cpu) if cpu and graph.can_rewrite(cpu) else None


def _cpu_backend(context: llama_cpp.llama_context_p) -> int | None:
    get_scheduler = getattr(llama_cpp.llama_cpp._lib, _GET_SCHEDULER, None)
    if get_scheduler is None:
        return None
    get_scheduler.restype, get_scheduler.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    scheduler = get_scheduler(context)
    return int(ggml.scheduler_backend(scheduler, ggml.scheduler_backend_count(scheduler) - 1))  # Always the last.
