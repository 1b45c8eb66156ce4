"""A GGUF file's header, read by ggml without touching the weights."""

import ctypes
import os
import re
import stat
import weakref
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from specdec_cli.errors import SpecdecError
from specdec_cli.llama import ggml
from specdec_cli.llama.library import take_errors

_STRING, _ARRAY = 8, 9
_SCALARS: dict[int, Any] = {
    0: ctypes.c_uint8,
    1: ctypes.c_int8,
    2: ctypes.c_uint16,
    3: ctypes.c_int16,
    4: ctypes.c_uint32,
    5: ctypes.c_int32,
    6: ctypes.c_float,
    7: ctypes.c_bool,
    10: ctypes.c_uint64,
    11: ctypes.c_int64,
    12: ctypes.c_double,
}
_REMEDY = "Delete it, and download it again."
_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


class Tensor(NamedTuple):
    type: int
    offset: int
    size: int


class Header:
    """Raises SpecdecError, naming the file, unless it is a whole GGUF."""

    def __init__(self, path: Path) -> None:
        self.path = path
        file_size = _check_is_gguf(path)
        self._gguf = ggml.gguf_init_from_file(os.fsencode(path), ggml.GgufInitParams(no_alloc=True))
        if not self._gguf:
            raise SpecdecError(f"{path} is cut off or damaged ({take_errors()}). {_REMEDY}")
        weakref.finalize(self, ggml.gguf_free, self._gguf)
        self.metadata = self._read_metadata()
        self.tensors = self._read_tensors()
        if self.tensors:
            needed = ggml.gguf_get_data_offset(self._gguf) + max(t.offset + t.size for t in self.tensors.values())
            if file_size < needed:
                raise SpecdecError(f"{path} is cut off: it has {file_size:,} of {needed:,} bytes. {_REMEDY}")

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def count(self, key: str) -> int:
        """One of the architecture's whole numbers, such as "context_length"; 0 when it has none."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else 0

    @property
    def layers(self) -> int:
        """With the output layer, as -ngl counts them."""
        return self.count("block_count") + 1

    @cached_property
    def tokens(self) -> list[bytes]:
        key = self._tokens_key()
        return [ggml.gguf_get_arr_str(self._gguf, key, token) for token in range(self.vocabulary_size)]

    @property
    def vocabulary_size(self) -> int:
        key = self._tokens_key()
        return 0 if key < 0 else int(ggml.gguf_get_arr_n(self._gguf, key))

    def token(self, token: int) -> bytes:
        """One token's text, without reading the others. The id must be within the vocabulary."""
        return bytes(ggml.gguf_get_arr_str(self._gguf, self._tokens_key(), token))

    @property
    def shards(self) -> list[Path]:
        """Every file of the model, this one first."""
        if self.metadata.get("split.count", 1) in (0, 1):
            return [self.path]
        name = _SHARD_NAME.fullmatch(self.path.name)
        if not name or int(name[2]) != 1:
            raise SpecdecError(f"{self.path} is one shard of a model. Pass the first: NAME-00001-of-NNNNN.gguf.")
        return [self.path.with_name(f"{name[1]}-{shard:05}-of-{name[3]}.gguf") for shard in range(1, int(name[3]) + 1)]

    @cached_property
    def all_tensors(self) -> dict[str, Tensor]:
        """The tensors of every shard, each of which is checked as this one was."""
        tensors = dict(self.tensors)
        for shard in self.shards[1:]:
            tensors |= Header(shard).tensors
        return tensors

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.all_tensors.values())

    @property
    def has_float_weights(self) -> bool:
        sizes: Counter[bool] = Counter()
        for tensor in self.all_tensors.values():
            sizes[ggml.is_quantized(tensor.type)] += tensor.size
        return sizes[False] > sizes[True]

    def _tokens_key(self) -> int:
        key = int(ggml.gguf_find_key(self._gguf, b"tokenizer.ggml.tokens"))
        is_array = key >= 0 and ggml.gguf_get_kv_type(self._gguf, key) == _ARRAY
        return key if is_array and ggml.gguf_get_arr_type(self._gguf, key) == _STRING else -1

    def _read_metadata(self) -> dict[str, Any]:
        """Every value but the arrays."""
        metadata = {}
        for key in range(ggml.gguf_get_n_kv(self._gguf)):
            name = ggml.gguf_get_key(self._gguf, key).decode(errors="replace")
            kind = ggml.gguf_get_kv_type(self._gguf, key)
            if kind == _STRING:
                metadata[name] = ggml.gguf_get_val_str(self._gguf, key).decode(errors="replace")
            elif kind in _SCALARS:
                metadata[name] = _SCALARS[kind].from_address(ggml.gguf_get_val_data(self._gguf, key)).value
        return metadata

    def _read_tensors(self) -> dict[str, Tensor]:
        return {
            ggml.gguf_get_tensor_name(self._gguf, index).decode(errors="replace"): Tensor(
                ggml.gguf_get_tensor_type(self._gguf, index),
                ggml.gguf_get_tensor_offset(self._gguf, index),
                ggml.gguf_get_tensor_size(self._gguf, index),
            )
            for index in range(ggml.gguf_get_n_tensors(self._gguf))
        }


def _check_is_gguf(path: Path) -> int:
    """Returns the file's size."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise SpecdecError(f"{path} is not a regular file. Pass a GGUF file.")
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise SpecdecError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if not magic:
        raise SpecdecError(f"{path} is empty. {_REMEDY}")
    if magic != b"GGUF":
        raise SpecdecError(f"{path} is not a GGUF file. Pass a .gguf model, or a Hugging Face repo[:quant].")
    return status.st_size
