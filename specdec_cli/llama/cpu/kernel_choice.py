"""Whose kernels a model runs on. It depends on the setting, the library and the CPU, and never on timing."""

from collections.abc import Callable
from typing import Literal

from specdec_cli.kernels.catalogue import Catalogue, catalogue_for
from specdec_cli.kernels.compiler import host_instruction_sets
from specdec_cli.llama.cpu import hook
from specdec_cli.llama.placement.offload import ON_CPU, Offload

# "by head" is llama.cpp's kernels on a cache that is kept by head. "llama.cpp" leaves every pass untouched.
Kernels = Literal["specdec", "by head", "llama.cpp"]


def host_catalogue() -> Catalogue:
    return catalogue_for(host_instruction_sets()[0])


def why_not_ours(offload: Offload = ON_CPU) -> str | None:
    if not offload.uses_cpu:
        return "they are for the CPU, and this model is wholly on a GPU"
    if reason := hook.why_library_is_unknown():
        return reason
    return None if host_instruction_sets() else "this CPU has neither AVX2 nor ARM's dotprod"


def choose_kernels(asked: str | None, offload: Offload, notice: Callable[[str], None]) -> Kernels:
    if asked == "llama.cpp":
        return "llama.cpp"
    reason = why_not_ours(offload)
    if not reason and (asked or host_instruction_sets()[0].is_default):
        return "specdec"
    if asked:
        notice(f"llama.cpp's kernels run in place of specdec's: {reason}.")
    return "llama.cpp" if offload.uses_gpu or hook.why_library_is_unknown() else "by head"
