"""Memory that appears many times in a row: what is written once is there in every repeat, with no copy."""

import ctypes
import mmap
import os
import sys
from ctypes import c_int, c_long, c_size_t, c_void_p

import numpy as np
from numpy.typing import NDArray

# Python's own mmap cannot choose its address, and conda's Python has no memfd_create.
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
ARE_POSSIBLE = hasattr(_LIBC, "memfd_create")
_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1


def mirrored(size: int, repeats: int) -> NDArray[np.uint8]:
    """`size` must be whole pages. Only native code can write to it. The memory goes when the array does."""
    assert _LIBC
    _LIBC.mmap.restype, _LIBC.mmap.argtypes = c_void_p, (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    whole = np.frombuffer(mmap.mmap(-1, size * repeats, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
    if (descriptor := _LIBC.memfd_create(b"specdec", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), "cannot share memory")
    with os.fdopen(descriptor, "wb") as file:
        file.truncate(size)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        for address in range(whole.ctypes.data, whole.ctypes.data + len(whole), size):
            if _LIBC.mmap(address, size, access, flags, descriptor, 0) != address:
                raise OSError(ctypes.get_errno(), "cannot map memory")
    return whole
