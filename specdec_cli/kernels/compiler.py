"""From a kernel's definition to machine code, and from machine code to addresses that can be called."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from specdec_cli.kernels.instruction_sets import INSTRUCTION_SETS, InstructionSet

Symbols = Callable[[str], int]  # The address of a function, by name.


@cache
def host_instruction_sets() -> list[InstructionSet]:
    """Those that this CPU has, fastest first."""
    features: dict[str, bool] = {}
    with suppress(RuntimeError):  # LLVM cannot tell on every system.
        features = llvm.get_host_cpu_features()
    return [isa for isa in INSTRUCTION_SETS if all(map(features.get, isa.features))]


def toolchain() -> tuple[object, ...]:
    """What decides the machine code besides our source, and the CPU that has to run it."""
    return llvm.llvm_version_info, llvm.get_process_triple(), llvm.get_host_cpu_name()


def compile_object(define: Callable[[Any], None], isa: InstructionSet, triple: str | None = None) -> bytes:
    """For this machine, unless a triple names another."""
    module = ir.Module()
    define(module)
    machine, parsed = _machine(isa, triple), llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    # The source unrolls and vectorises by itself, so a few cheap passes do as well as LLVM's whole pipeline.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_new_gvn_pass()
    passes.add_aggressive_dce_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(parsed))


def load_object(code: bytes, isa: InstructionSet) -> Symbols:
    """The code stays in memory for as long as the result does."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(isa, None))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return cache(lambda name: int(engine.get_function_address(name)))


def _machine(isa: InstructionSet, triple: str | None) -> Any:
    """Only the set's own features are used, so every CPU that has them runs the same code."""
    if triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    features = ",".join(f"+{feature}" for feature in isa.features)
    return target.create_target_machine(isa.baseline, features, opt=2, codemodel="small", reloc="pic", jit=not triple)
