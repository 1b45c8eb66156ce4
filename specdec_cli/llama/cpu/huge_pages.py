"""Has Linux read a model into huge pages, which llama.cpp's own mapping of the file then shares.

A pass walks every page of the weights, and small pages make that slower and less steady, most of all in a VM.
"""

import mmap
import sys
from contextlib import suppress
from pathlib import Path

import psutil

HUGE_PAGE = 2 << 20


def read_ahead(paths: list[Path]) -> None:
    """Pages that are cached already stay as they are. Nothing is lost where the file system has no huge pages."""
    if sys.platform != "linux" or sum(path.stat().st_size for path in paths) > psutil.virtual_memory().available / 2:
        return
    for path in paths:
        with suppress(OSError), path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            mapping.madvise(mmap.MADV_HUGEPAGE)
            for offset in range(0, len(mapping), HUGE_PAGE):
                mapping[offset]
