"""Which parts of a model lie on which device."""

import ctypes
from collections.abc import Iterable
from typing import Any, NamedTuple

from specdec_cli.llama import ggml
from specdec_cli.llama.library import llama_cpp
from specdec_cli.llama.placement import devices

CPU = -1  # In place of a GPU's index.
Override = tuple[str, int]  # A pattern of tensors' names, and their device. The first that matches counts.


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Offload(NamedTuple):
    """Devices are counted as in `devices.gpus(peers)`. The output layer counts as a layer, as it does for -ngl."""

    layers: tuple[int, ...] = ()  # How many each GPU holds. Together they hold the model's last ones.
    overrides: tuple[Override, ...] = ()
    peers: tuple[str, ...] = ()
    spills: bool = False  # Whether some weights are left to the CPU.
    is_fitted: bool = False  # Free memory chose the layers, and not the user.

    @property
    def uses_gpu(self) -> bool:
        return any(self.layers)

    @property
    def uses_cpu(self) -> bool:
        return self.spills or not self.uses_gpu

    @property
    def lasting_part(self) -> Offload:
        """Without what follows free memory, and so differs from run to run. Live passes correct the costs for that."""
        if self.is_fitted:
            return self._replace(layers=(), overrides=())
        return self._replace(layers=(sum(self.layers),))

    def describe(self, all_layers: int) -> str:
        if not self.uses_gpu:
            return "CPU"
        gpus = devices.gpus(self.peers)
        names = "+".join(gpus[index].name for index in self._used)
        if sum(self.layers) < all_layers:
            return f"{names} ({sum(self.layers)} of {all_layers} layers) and CPU"
        return f"{names} and CPU" if self.spills else names

    def write_to(self, params: Any) -> object:
        """Returns memory that llama.cpp's model parameters then point into."""
        gpus = devices.gpus(self.peers) if self.uses_gpu else []
        # Even a GPU with no layers would take the wide passes, so only those in use are named.
        handles = (ctypes.c_void_p * (len(self._used) + 1))(*(gpus[index].handle for index in self._used))
        shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*(self.layers[index] for index in self._used))
        overrides = (_BufferOverride * (len(self.overrides) + 1))()
        for override, (pattern, index) in zip(overrides, self.overrides, strict=False):
            override.pattern = pattern.encode()
            override.buffer_type = ggml.cpu_buffer_type() if index == CPU else ggml.buffer_type(gpus[index].handle)
        params.n_gpu_layers, params.tensor_split = sum(self.layers), shares
        params.devices, params.tensor_buft_overrides = ctypes.addressof(handles), ctypes.addressof(overrides)
        return handles, shares, overrides

    @property
    def _used(self) -> list[int]:
        named = {index for _, index in self.overrides}
        return [index for index, count in enumerate(self.layers) if count or index in named]


ON_CPU = Offload()


def experts_on_cpu(layers: Iterable[int]) -> tuple[Override, ...]:
    numbers = "|".join(map(str, layers))
    return ((rf"blk\.({numbers})\.ffn_(up|down|gate|gate_up)_(ch|)exps", CPU),) if numbers else ()
