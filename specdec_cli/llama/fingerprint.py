"""Names everything that decides a model's timing and rounding, so that nothing stored is used for another."""

import hashlib
from pathlib import Path

from specdec_cli import __version__
from specdec_cli.llama import devices
from specdec_cli.llama.header import Header
from specdec_cli.llama.kernel_choice import host_catalogue
from specdec_cli.llama.library import llama_cpp
from specdec_cli.llama.weights import Placement


def fingerprint(header: Header, placement: Placement) -> str:
    files = [path.stat() for path in (*header.shards, Path(llama_cpp.llama_cpp._lib._name))]
    facts = (
        [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files],
        placement,
        placement.kernels == "specdec" and host_catalogue().key,
        devices.cpu_name(),
        [gpu.description for gpu in devices.gpus()],
        llama_cpp.llama_print_system_info(),
        __version__,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
