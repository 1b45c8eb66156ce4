"""The devices that this build of llama.cpp can use."""

import ctypes
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from specdec_cli.llama import ggml
from specdec_cli.llama.placement import rpc

_GPU, _INTEGRATED_GPU = 1, 2


class _Properties(ctypes.Structure):
    """ggml_backend_dev_props."""

    _fields_ = (
        ("names", ctypes.c_char_p * 2),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        ("capabilities", ctypes.c_char * 64),  # With room to spare.
    )


class Gpu(NamedTuple):
    """Any device with memory of its own, a peer's included."""

    name: str
    description: str
    handle: int
    is_local: bool = True

    @property
    def free_bytes(self) -> int:
        properties = _properties(self.handle)
        if not (self.is_local or properties.memory_total):  # llama.cpp remembers a peer that has gone.
            raise rpc.unusable(self.description, "it no longer answers")
        return int(properties.memory_free)


def gpus(peers: Sequence[str] = ()) -> list[Gpu]:
    """In llama.cpp's order: the peers' devices, and then the discrete GPUs or else the integrated ones."""
    remote = [(peer, device) for peer in peers for device in rpc.devices_of(peer)]
    found = [Gpu(f"RPC{index}", peer, device, is_local=False) for index, (peer, device) in enumerate(remote)]
    return found + _local_gpus()


@cache
def _local_gpus() -> list[Gpu]:
    """A build with two back ends may see one card through both."""
    devices = [ggml.device_at(index) for index in range(ggml.device_count())]
    discrete: dict[object, int] = {}
    for device in devices:
        if ggml.device_type(device) == _GPU:
            discrete.setdefault(_properties(device).device_id or device, device)
    integrated = [device for device in devices if ggml.device_type(device) == _INTEGRATED_GPU]
    integrated = [device for device in integrated if ggml.device_backend(device) == ggml.device_backend(integrated[0])]
    return list(map(_describe, discrete.values() or integrated))


def cpu_name() -> str:
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return model[1]
    return platform.processor() or platform.machine()


def _properties(device: int) -> _Properties:
    properties = _Properties()
    ggml.device_properties(device, ctypes.byref(properties))
    return properties


def _describe(device: int) -> Gpu:
    return Gpu(ggml.device_name(device).decode(), ggml.device_description(device).decode(), device)
