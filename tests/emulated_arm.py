"""Runs a kernel's ARM code under qemu, as a program of its own that needs no C library.

A whole problem lies in one arena. The program maps it at the address that it has here, so every pointer holds.
"""

import ctypes
import mmap
import shutil
import subprocess

import numpy as np

from specdec_cli.kernels.catalogue import scheduler_definition
from specdec_cli.kernels.compiler import compile_object
from specdec_cli.kernels.instruction_sets import INSTRUCTION_SETS, ArmDotprod
from specdec_cli.kernels.language import CACHE_LINE

ARM = next(isa for isa in INSTRUCTION_SETS if isinstance(isa, ArmDotprod))
TRIPLE, QEMU = "aarch64-linux-gnu", "qemu-aarch64"
ASSEMBLER, LINKER, LISTER = (f"{TRIPLE}-{tool}" for tool in ("as", "ld", "nm"))
MISSING_TOOLS = [tool for tool in (ASSEMBLER, LINKER, LISTER, QEMU) if not shutil.which(tool)]

ADDRESS, SIZE = 0x20_0000_0000, 64 << 20  # Far from anything that Linux or qemu maps.
_START = f"""
.globl _start
_start:
    // mmap(ADDRESS, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, standard input, 0)
    mov x0, {ADDRESS}; mov x1, {SIZE}; mov x2, 3; mov x3, 0x11; mov x4, 0; mov x5, 0; mov x8, 222; svc 0
    // run(no node, thread 0, of 1, the program)
    ldr x3, [x0]; mov x0, 0; mov x1, 0; mov x2, 1; bl run
    // exit(0)
    mov x0, 0; mov x8, 93; svc 0
"""


class Arena:
    """A file that both processes map. Its first word is the address of the program to run."""

    def __init__(self, path):
        self.path, self._used, self._libc = path, CACHE_LINE, ctypes.CDLL(None)
        self._libc.mmap.restype = ctypes.c_void_p
        with path.open("w+b") as file:
            file.truncate(SIZE)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            self._address = self._libc.mmap(ctypes.c_void_p(ADDRESS), SIZE, access, mmap.MAP_SHARED, file.fileno(), 0)
        assert self._address == ADDRESS
        self.memory = np.frombuffer((ctypes.c_uint8 * SIZE).from_address(ADDRESS), np.uint8)

    def allocate(self, size):
        start, self._used = self._used, self._used + size + -size % CACHE_LINE
        assert self._used <= SIZE
        return self.memory[start : start + size]

    def close(self):
        self._libc.munmap(ctypes.c_void_p(self._address), SIZE)
        self.path.unlink()


def build_driver(folder):
    """The objects that every kernel is linked with."""
    start, scheduler, isa = folder / "start.o", folder / "scheduler.o", ArmDotprod()
    subprocess.run([ASSEMBLER, "-o", start], input=_START, text=True, check=True)
    scheduler.write_bytes(compile_object(scheduler_definition(isa), isa, TRIPLE))
    return start, scheduler


class Executable:
    def __init__(self, folder, driver, define):
        self._path, kernel = folder / "kernel", folder / "kernel.o"
        kernel.write_bytes(compile_object(define, ARM, TRIPLE))
        subprocess.run([LINKER, "-static", "-o", self._path, kernel, *driver], check=True)
        listing = subprocess.run([LISTER, self._path], check=True, capture_output=True, text=True).stdout
        self._symbols = {name: int(address, 16) for address, _, name in map(str.split, listing.splitlines())}

    def solve(self, problem, arena):
        """Returns a copy of the output."""
        arena.memory[:8].view(np.int64)[0] = problem.program(self._symbols.__getitem__).address
        with arena.path.open("r+b") as file:
            # The oldest core with dotprod, so that a newer instruction would fail.
            subprocess.run([QEMU, "-cpu", "cortex-a76", self._path], stdin=file, check=True, timeout=120)
        return problem.output.copy()
