"""The calls of ggml that the binding leaves out: GGUF headers, devices, backends and the CPU's operations."""

import ctypes
import os
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from specdec_cli.llama.library import llama_cpp

TYPE_IDS = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "i32": 26, "bf16": 30}
TYPE_IDS |= {"iq4_nl": 20, "f8_e4m3": 43}


@cache
def _library(name: str) -> Any:
    return llama_cpp._ctypes_extensions.load_shared_library(name, llama_cpp.llama_cpp._base_path)


def _find(name: str) -> Any:
    """Through libllama first: a wheel holds several copies of each library, and only one is the copy that it uses."""
    libraries = chain([llama_cpp.llama_cpp._lib], map(_library, ("ggml-base", "ggml")))
    return next((getattr(library, name) for library in libraries if hasattr(library, name)), None)


@cache
def cpu_op(name: str) -> int | None:
    """The address of the function that computes an operation, where the build exports it."""
    return ctypes.cast(_find(f"ggml_compute_forward_{name.lower()}"), c_void_p).value


@cache
def library_files() -> list[Path]:
    """The libraries beside the binding, and those that the system's loader took in their place."""
    files = {path for path in Path(llama_cpp.llama_cpp._base_path).iterdir() if path.is_file()}
    if sys.platform != "win32":
        found = (c_char_p * 4)()  # Dl_info, which begins with the file's name.
        for function in filter(None, map(_find, ("llama_decode", "ggml_init", "ggml_cpu_init"))):
            if ctypes.CDLL(None).dladdr(function, found):
                files.add(Path(os.fsdecode(found[0] or b"")))
    return sorted(files)


class GgufInitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    function = _find(name)
    function.restype, function.argtypes = result, arguments
    return function


gguf_init_from_file = _bind("gguf_init_from_file", c_void_p, c_char_p, GgufInitParams)
gguf_free = _bind("gguf_free", None, c_void_p)
gguf_get_data_offset = _bind("gguf_get_data_offset", c_size_t, c_void_p)
gguf_get_n_kv = _bind("gguf_get_n_kv", c_int64, c_void_p)
gguf_find_key = _bind("gguf_find_key", c_int64, c_void_p, c_char_p)
gguf_get_key = _bind("gguf_get_key", c_char_p, c_void_p, c_int64)
gguf_get_kv_type = _bind("gguf_get_kv_type", c_int, c_void_p, c_int64)
gguf_get_val_str = _bind("gguf_get_val_str", c_char_p, c_void_p, c_int64)
gguf_get_val_data = _bind("gguf_get_val_data", c_void_p, c_void_p, c_int64)
gguf_get_arr_type = _bind("gguf_get_arr_type", c_int, c_void_p, c_int64)
gguf_get_arr_n = _bind("gguf_get_arr_n", c_size_t, c_void_p, c_int64)
gguf_get_arr_str = _bind("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)
gguf_get_n_tensors = _bind("gguf_get_n_tensors", c_int64, c_void_p)
gguf_get_tensor_name = _bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
gguf_get_tensor_type = _bind("gguf_get_tensor_type", c_int, c_void_p, c_int64)
gguf_get_tensor_offset = _bind("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
gguf_get_tensor_size = _bind("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
is_quantized = _bind("ggml_is_quantized", c_bool, c_int)
type_name = _bind("ggml_type_name", c_char_p, c_int)
op_name = _bind("ggml_op_name", c_char_p, c_int)

version = _bind("ggml_version", c_char_p)
commit = _bind("ggml_commit", c_char_p)
tensor_overhead = _bind("ggml_tensor_overhead", c_size_t)
graph_overhead = _bind("ggml_graph_overhead_custom", c_size_t, c_size_t, c_bool)

device_count = _bind("ggml_backend_dev_count", c_size_t)
device_at = _bind("ggml_backend_dev_get", c_void_p, c_size_t)
device_type = _bind("ggml_backend_dev_type", c_int, c_void_p)
device_name = _bind("ggml_backend_dev_name", c_char_p, c_void_p)
device_description = _bind("ggml_backend_dev_description", c_char_p, c_void_p)
device_properties = _bind("ggml_backend_dev_get_props", None, c_void_p, c_void_p)
device_backend = _bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)

scheduler_backend_count = _bind("ggml_backend_sched_get_n_backends", c_int, c_void_p)
scheduler_backend = _bind("ggml_backend_sched_get_backend", c_void_p, c_void_p, c_int)
backend_device = _bind("ggml_backend_get_device", c_void_p, c_void_p)

buffer_type = _bind("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
cpu_buffer_type = _bind("ggml_backend_cpu_buffer_type", c_void_p)
backend_by_name = _bind("ggml_backend_reg_by_name", c_void_p, c_char_p)
backend_function = _bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
backend_device_count = _bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
backend_device_at = _bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)

set_abort_callback = _bind("ggml_set_abort_callback", c_void_p, c_void_p)
thread_pool_params = _bind("ggml_threadpool_params_init", None, c_void_p, c_int)
attach_thread_pool = _bind("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)
