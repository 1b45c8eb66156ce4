"""Names everything that decides a model's timing and rounding, so that nothing stored is used for another."""

import hashlib
import os
from dataclasses import replace

from specdec_cli import __version__
from specdec_cli.llama import ggml
from specdec_cli.llama.cpu.kernel_choice import host_catalogue
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import llama_cpp
from specdec_cli.llama.placement import devices
from specdec_cli.llama.weights import Placement

_OF_OTHER_PROGRAMS = ("LLAMA_ARG_", "LLAMA_API_KEY", "LLAMA_CACHE", "LLAMA_LOG_", "LLAMA_OFFLINE")


def fingerprint(header: Header, placement: Placement) -> str:
    files = [path.stat() for path in (*header.shards, *ggml.library_files())]
    facts = (
        [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files],
        replace(placement, offload=placement.offload.lasting_part),
        sorted(item for item in os.environ.items() if _changes_passes(item[0])),
        placement.kernels == "specdec" and host_catalogue().key,
        devices.cpu_name(),
        [gpu.description for gpu in devices.gpus()],
        llama_cpp.llama_print_system_info(),
        __version__,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _changes_passes(variable: str) -> bool:
    """The library reads many such variables. Those left out here belong to llama.cpp's own programs."""
    return variable.startswith(("GGML_", "LLAMA_")) and not variable.startswith(_OF_OTHER_PROGRAMS)
