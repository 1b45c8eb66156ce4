"""Memory that appears many times in a row: what is written once is there in every repeat, with no copy."""

import ctypes
import mmap
import os
import sys
from ctypes import c_int, c_long, c_size_t, c_void_p

import numpy as np
from numpy.typing import NDArray

ARE_POSSIBLE = sys.platform == "linux"
_MAP_FIXED = 0x10  # Python's mmap cannot choose its address.


def mirrored(size: int, repeats: int) -> NDArray[np.uint8]:
    """`size` must be whole pages. Only native code can write to it. The memory goes when the array does."""
    assert sys.platform == "linux"
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.restype, map_at.argtypes = c_void_p, (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    whole = np.frombuffer(mmap.mmap(-1, size * repeats, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
    with os.fdopen(os.memfd_create("specdec"), "wb") as file:
        file.truncate(size)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        for address in range(whole.ctypes.data, whole.ctypes.data + len(whole), size):
            if map_at(address, size, access, flags, file.fileno(), 0) != address:
                raise OSError(ctypes.get_errno(), "cannot map memory")
    return whole
