"""The devices that this build of llama.cpp can use."""

import ctypes
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from specdec_cli.llama import ggml

_GPU, _INTEGRATED_GPU = 1, 2


class Gpu(NamedTuple):
    name: str
    description: str
    free_bytes: int


def gpus() -> list[Gpu]:
    """Those that llama.cpp offloads to: the discrete ones, or else the integrated ones."""
    devices = [ggml.device_at(index) for index in range(ggml.device_count())]
    for kind in (_GPU, _INTEGRATED_GPU):
        if found := [_describe(device) for device in devices if ggml.device_type(device) == kind]:
            return found
    return []


def cpu_name() -> str:
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return model[1]
    return platform.processor() or platform.machine()


def _describe(device: int) -> Gpu:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ggml.device_memory(device, ctypes.byref(free), ctypes.byref(total))
    return Gpu(ggml.device_name(device).decode(), ggml.device_description(device).decode(), free.value)
