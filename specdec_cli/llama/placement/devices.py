"""The devices that this build of llama.cpp can use."""

import ctypes
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from specdec_cli.llama import ggml
from specdec_cli.llama.placement import rpc

_GPU, _INTEGRATED_GPU = 1, 2


class Gpu(NamedTuple):
    """Any device with memory of its own, a peer's included."""

    name: str
    description: str
    handle: int
    is_local: bool = True

    @property
    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        ggml.device_memory(self.handle, ctypes.byref(free), ctypes.byref(total))
        return free.value


def gpus(peers: Sequence[str] = ()) -> list[Gpu]:
    """In llama.cpp's order: the peers' devices, and then the discrete GPUs or else the integrated ones."""
    remote = [(peer, device) for peer in peers for device in rpc.devices_of(peer)]
    found = [Gpu(f"RPC{index}", peer, device, is_local=False) for index, (peer, device) in enumerate(remote)]
    devices = [ggml.device_at(index) for index in range(ggml.device_count())]
    for kind in (_GPU, _INTEGRATED_GPU):
        if local := [_describe(device) for device in devices if ggml.device_type(device) == kind]:
            return found + local
    return found


def cpu_name() -> str:
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return model[1]
    return platform.processor() or platform.machine()


def _describe(device: int) -> Gpu:
    return Gpu(ggml.device_name(device).decode(), ggml.device_description(device).decode(), device)
