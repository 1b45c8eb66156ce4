"""llama.cpp's quantiser. It runs in a child process, because Ctrl-C cannot interrupt the native call."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from specdec_cli.errors import SpecdecError
from specdec_cli.reporting import Advance
from specdec_cli.system.processes import python_command

_POLL_SECONDS = 0.25
_BUFFER_BYTES = 64 * 2**20  # The default would hold the largest tensor whole, as float32.


def quantize(source: Path, destination: Path, quant: str, threads: int, advance: Advance) -> None:
    """Quantise a float GGUF to a type such as Q4_K_M. `advance` counts the bytes written."""
    destination.touch()
    command = python_command(__name__, "_quantize_in_this_process", str(source), str(destination), quant, threads)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as child:
        try:
            output = _wait_and_report(child, destination, advance)
        finally:
            child.kill()
    if child.returncode:
        reason = (output.decode(errors="replace").splitlines() or [f"exit status {child.returncode}"])[-1]
        raise SpecdecError(
            f"llama.cpp could not write the {quant} model ({reason}). Check the free disk space and memory."
        )


def _wait_and_report(child: subprocess.Popen[bytes], destination: Path, advance: Advance) -> bytes:
    reported = 0
    while True:
        try:
            return child.communicate(timeout=_POLL_SECONDS)[0]
        except subprocess.TimeoutExpired:
            written = destination.stat().st_size
            advance(written - reported)
            reported = written


def _quantize_in_this_process(source: str, destination: str, quant: str, threads: int) -> None:
    from specdec_cli.llama.library import llama_cpp, take_errors

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    parameters.nthread = threads
    parameters.max_buf_size = _BUFFER_BYTES
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(destination), ctypes.byref(parameters)):
        sys.exit(take_errors())
