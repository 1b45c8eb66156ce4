"""Compiled kernels are checked once, and kept where only their user can change them."""

import os
import stat
from dataclasses import replace

import pytest

from specdec_cli.kernels import catalogue, compiler
from specdec_cli.kernels.catalogue import Catalogue, WrongKernelError
from specdec_cli.kernels.examples import product_trial
from specdec_cli.kernels.formats import FORMATS
from specdec_cli.kernels.instruction_sets import INSTRUCTION_SETS
from specdec_cli.kernels.program import Workspace
from specdec_cli.system.storage import cache_folder
from tests.kernel_problems import TYPE_IDS, needs_an_instruction_set

pytestmark = needs_an_instruction_set

F16, Q4_0 = TYPE_IDS["F16"], TYPE_IDS["Q4_0"]


@pytest.fixture(autouse=True)
def folder(private_folders, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return cache_folder() / "kernels"


@pytest.fixture
def start(monkeypatch):
    """Uses a product and the scheduler, as a new process would. Returns how many of the two were compiled."""
    calls, compile_object = [], compiler.compile_object
    monkeypatch.setattr(compiler, "compile_object", lambda *given: calls.append(given) or compile_object(*given))

    def start():
        calls.clear()
        kernels, trial = new_catalogue(), product_trial(Workspace(1), F16)
        trial.run(kernels.scheduler(), kernels.product(F16))
        assert trial.is_right
        return len(calls)

    return start


def new_catalogue():
    return Catalogue(compiler.host_instruction_sets()[0])


def stored(folder, name):
    return list(folder.glob(f"*-{name}.bin*"))


def test_a_kernel_is_compiled_once_and_stored_privately(start, folder):
    assert [start(), start()] == [2, 0]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]


def test_a_folder_that_others_could_write_to_is_closed(start, folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    start()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_another_users_folder_is_neither_read_nor_written(start, folder, monkeypatch):
    start()
    stored(folder, "F16")[0].unlink()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert start() == 2 and not stored(folder, "F16")


def test_without_a_usable_folder_every_start_compiles(start, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert [start(), start()] == [2, 2]


def test_a_damaged_or_swapped_file_is_compiled_again_and_replaced(start, folder):
    start()
    (path,), (other,) = stored(folder, "F16"), stored(folder, "scheduler")
    whole = path.read_bytes()
    flipped = whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]
    for damaged in (b"", whole[:32], whole[:-1], whole + b"\0", flipped, other.read_bytes()):
        path.write_bytes(damaged)
        assert [start(), start()] == [1, 0]


def test_another_source_cpu_or_instruction_set_has_other_files(monkeypatch):
    keys = [Catalogue(isa).key for isa in INSTRUCTION_SETS]
    monkeypatch.setattr(catalogue, "source_digest", lambda: "edited")
    keys.append(new_catalogue().key)
    monkeypatch.setattr(compiler.llvm, "get_host_cpu_name", lambda: "another")
    keys.append(new_catalogue().key)
    assert len(set(keys)) == len(keys)


def test_a_wrong_product_is_refused_every_time_and_never_stored(folder, monkeypatch):
    monkeypatch.setitem(FORMATS, Q4_0, replace(FORMATS[Q4_0], zero=7))
    kernels = new_catalogue()
    for _ in range(2):
        with pytest.raises(WrongKernelError, match="kernel for Q4_0 gave a wrong result"):
            kernels.product(Q4_0)
    assert not stored(folder, "Q4_0")


def test_wrong_attention_is_refused_and_never_stored(folder, monkeypatch):
    monkeypatch.setitem(FORMATS, F16, replace(FORMATS[F16], widen=FORMATS[TYPE_IDS["BF16"]].widen))
    with pytest.raises(WrongKernelError, match="attention-F16-F16"):
        new_catalogue().attention((F16, F16))
    assert not stored(folder, "F16")
