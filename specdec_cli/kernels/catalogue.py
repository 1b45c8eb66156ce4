"""The kernels of one instruction set: compiled and checked once, then stored."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec_cli.errors import SpecdecError
from specdec_cli.kernels import attention, compiler, product, scheduler
from specdec_cli.kernels.compiler import Symbols
from specdec_cli.kernels.formats import FORMATS, FloatFormat
from specdec_cli.kernels.instruction_sets import InstructionSet
from specdec_cli.kernels.program import Workspace
from specdec_cli.system.storage import cache_folder, read_checked, write_checked

if TYPE_CHECKING:
    from specdec_cli.kernels.examples import Example

Definition = Callable[[Any], None]  # Adds a kernel's functions to an LLVM module.


class WrongKernelError(SpecdecError):
    """A newly compiled kernel failed its check."""


@cache
def source_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()


def scheduler_definition(isa: InstructionSet) -> Definition:
    return lambda module: scheduler.define(module, isa)


def product_definition(isa: InstructionSet, type_id: int) -> Definition:
    return lambda module: product.define(module, product.panel_for(isa, FORMATS[type_id]))


def attention_definition(isa: InstructionSet, type_ids: tuple[int, int]) -> Definition:
    keys, values = (FORMATS[type_id] for type_id in type_ids)
    assert isinstance(keys, FloatFormat) and isinstance(values, FloatFormat)
    return lambda module: attention.define(module, isa, keys, values)


class Catalogue:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.key = hashlib.sha256(repr((source_digest(), compiler.toolchain(), isa.name)).encode()).hexdigest()[:16]
        self._loaded: dict[str, Symbols] = {}

    def scheduler(self) -> Symbols:
        """It is checked along with every other kernel, which runs on it."""
        return self._get("scheduler", scheduler_definition(self.isa), lambda examples: ())

    def product(self, type_id: int) -> Symbols:
        return self._get(
            FORMATS[type_id].name,
            product_definition(self.isa, type_id),
            lambda examples: [examples.product_trial(Workspace(1), type_id)],
        )

    def attention(self, type_ids: tuple[int, int]) -> Symbols:
        return self._get(
            "-".join(["attention", *(FORMATS[type_id].name for type_id in type_ids)]),
            attention_definition(self.isa, type_ids),
            lambda examples: [examples.attention_trial(Workspace(1), type_ids, rows) for rows in range(1, 10)],
        )

    def _get(self, name: str, define: Definition, trials: Callable[[Any], Iterable[Example]]) -> Symbols:
        if name not in self._loaded:
            path = cache_folder() / "kernels" / f"{self.key}-{name}.bin"
            stored = read_checked(path)
            code = stored or compiler.compile_object(define, self.isa)
            kernel = compiler.load_object(code, self.isa)
            if not stored:
                from specdec_cli.kernels import examples  # Slow to import.

                for trial in trials(examples):
                    trial.run(self.scheduler(), kernel)
                    if not trial.is_right:
                        raise WrongKernelError(
                            f"The {self.isa.name} kernel for {name} gave a wrong result. Pass --kernels llama.cpp."
                        )
                write_checked(path, code)
            self._loaded[name] = kernel
        return self._loaded[name]


@cache
def catalogue_for(isa: InstructionSet) -> Catalogue:
    """One for each process, because running graphs hold the addresses of its code."""
    return Catalogue(isa)
