"""`specdec edit`, with a model whose answer is dictated."""

import errno
import os
import subprocess
from pathlib import Path

import pytest

from specdec_cli.decoding.sampler import Sampler
from tests import tiny_models
from tests.commands import models_fixture, run_fixture  # noqa: F401
from tests.tiny_models import IM_END


@pytest.fixture
def edit(run, models, monkeypatch):
    def edit(answer, *arguments, meanwhile=lambda: None, instruction="Change it.", **options):
        tokens = (IM_END if byte == 0 else byte for byte in f"{answer}\0".encode())  # NUL ends an answer.
        monkeypatch.setattr(Sampler, "pick", lambda *given: [meanwhile(), next(tokens)][1])
        return run("edit", *models.pair, *arguments, instruction, **options)

    return edit


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["a\n{}\nc\n", "a\r\n{}\r\nc", "\na\r\n{}\nc\n\n"])
def test_in_place_keeps_the_files_form_its_mode_and_its_old_bytes(edit, encoding, form):
    old, new = (form.format(line).encode(encoding) for line in ("b", "\xe9"))
    Path("real.py").write_bytes(old)
    Path("real.py").chmod(0o751)
    Path("real.py.orig").write_text("earlier")
    Path("link.py").symlink_to("real.py")
    outcome = edit("a\n\xe9\nc\n```\nSome prose.", "link.py", "--in-place")
    assert (outcome.status, outcome.out) == (0, "") and "real.py.orig.1" in outcome.err and "@@" in outcome.err
    assert [Path(name).read_bytes() for name in ("real.py", "real.py.orig.1", "real.py.orig")] == [new, old, b"earlier"]
    assert Path("link.py").is_symlink() and Path("real.py").stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize("form", ["a\n{}\n", "a\r\n{}"])
def test_git_applies_the_diff(edit, form):
    Path("my file.py").write_bytes(form.format("b").encode())
    patch = edit("a\nc\n```", "./my file.py", "--diff").out
    subprocess.run(["git", "apply"], input=patch.encode(), check=True)
    assert Path("my file.py").read_bytes() == form.format("c").encode()


def test_stdin_is_filtered_and_fences_survive(edit):
    outcome = edit("```sh\nls -l\n```\n</file>", "-", "-q", stdin=b"```sh\nls\n```\n")
    assert (outcome.status, outcome.out, outcome.err) == (0, "```sh\nls -l\n```\n", "")


@pytest.mark.parametrize(
    ("answer", "flags", "phrase"),
    [
        ("first = 2\n", (), "did not finish"),
        ("first = 2\nsecond = 2\n```", ("-n", 5), "raise -n"),
        ("first = 2\n# ...\n```", (), "left part of the file out"),
        ("first = 1\nsecond = 2\n```", (), "copied the file"),
        ("first = 2\n```", (), "left out 1 line "),
        ("second = 3\n```", (), "left out 1 line "),
        ("first = (1\nsecond = 2\n```", (), "broke the syntax"),
        ("first = '\ufffd'\nsecond = 2\n```", (), "garbled"),
    ],
)
def test_a_bad_answer_is_a_failure_and_changes_nothing(edit, answer, flags, phrase):
    Path("a.py").write_text(old := "first = 1\nsecond = 2\n")
    outcome = edit(answer, "a.py", "--in-place", *flags)
    assert (outcome.status, outcome.out, Path("a.py").read_text()) == (1, "", old) and phrase in outcome.err
    assert [path.name for path in Path().iterdir()] == ["a.py"]


def test_a_file_that_changed_meanwhile_is_left_alone(edit):
    Path("a.py").write_text("a\n")
    outcome = edit("b\n```", "a.py", "--in-place", meanwhile=lambda: Path("a.py").write_text("mine\n"))
    assert (outcome.status, Path("a.py").read_text()) == (1, "mine\n") and "changed while" in outcome.err
    assert list(Path().iterdir()) == [Path("a.py")]


def test_a_disk_that_fills_leaves_the_file_and_no_half_backup(edit, monkeypatch):
    def fsync(descriptor):
        if Path("a.py.orig").exists():
            raise OSError(errno.ENOSPC, "No space left")

    Path("a.py").write_text("a\n")
    monkeypatch.setattr(os, "fsync", fsync)
    outcome = edit("b\n```", "a.py", "--in-place")
    assert (outcome.status, Path("a.py").read_text(), list(Path().iterdir())) == (1, "a\n", [Path("a.py")])


@pytest.mark.parametrize("name", ["link.txt", "../there/a.txt", 'a\t"b\n.txt', "sub/\xe9 a.txt"])
def test_git_applies_the_diff_wherever_the_file_is(edit, monkeypatch, name):
    subprocess.run(["git", "init", "-q"], check=True)
    for folder in ("here/sub", "there"):
        Path(folder).mkdir(parents=True)
    monkeypatch.chdir("here")
    Path("link.txt").symlink_to("sub/real.txt")
    Path(name).write_text("a\nb\n")
    outcome = edit("a\nc\n```", name, "--diff")
    folder = outcome.err.rpartition("git -C ")[2].removesuffix(" apply\n") if "git -C" in outcome.err else "."
    subprocess.run(["git", "-C", folder, "apply"], input=outcome.out.encode(), check=True)
    assert Path(name).read_text() == "a\nc\n"


def test_lines_may_go_when_the_instruction_says_so(edit):
    assert edit("a\n```", "-", stdin=b"a\nb\n", instruction="Delete b.").out == "a\n"


def test_a_code_block_that_the_change_adds_does_not_end_the_file(edit):
    outcome = edit("Use:\n```sh\nls\n```\nUse:\n```sh\nls\n```\n</file>", "-", stdin=b"Use:\n")
    assert outcome.out == "Use:\n```sh\nls\n```\n"


def test_a_file_that_cannot_be_written_again_in_the_context_is_refused_at_once(edit):
    outcome = edit("", "-", "-c", 900, stdin=b"a\n" * 250)
    assert outcome.status == 2 and "writing it again takes" in outcome.err


def test_a_character_that_the_model_cannot_spell_is_not_dropped(edit, monkeypatch):
    monkeypatch.setattr("specdec_cli.llama.vocabulary.Vocabulary.lost_characters", lambda *given: ["\x04"])
    outcome = edit("b\n```", "-", "-q", stdin=b"a\x04\n")
    assert (outcome.status, outcome.out) == (1, "") and "U+0004" in outcome.err


def test_a_ggufs_recommended_sampling_is_set_aside(run, monkeypatch, tmp_path):
    samplers = []
    metadata = {"general.sampling.temp": 0.7, "general.sampling.penalty_repeat": 1.3}
    model = tiny_models.write_model(tmp_path / "lively.gguf", metadata=metadata)
    monkeypatch.setattr(Sampler, "pick", lambda sampler, *given: samplers.append(sampler) or IM_END)
    for flags in ((), ("--temp", 0.5)):
        run("edit", "-m", model, "-t", 1, *flags, "-", "Change it.", stdin=b"a\n")
    assert [(sampler.temp, sampler.repeat_penalty) for sampler in samplers] == [(0, 1), (0.5, 1)]


OLD = "def load(): pass\nload()  # Recieve it."


@pytest.mark.parametrize(
    ("instruction", "answers", "new"),
    [
        ("Rename load to read.", f"{OLD}\n```", OLD.replace("load", "read")),
        ("Rename the function load to read", "def read(x): pass\nread()\n```", OLD.replace("load", "read")),
        ("Fix the typo Recieve.", f'{OLD}\n```\0Recieve"Receive"', OLD.replace("cie", "cei")),
        ("Fix the typo.", f'{OLD}\n```\0load"# Recieve it.\n# Receive it.\n', OLD.replace("cie", "cei")),
        ("Fix the typo.", f'{OLD}\n```\0load"load()\nloads()\n', None),
        ("Rename load to read, and add types.", f"{OLD}\n```", None),
    ],
)
def test_one_word_is_swapped_where_the_model_fails_to(edit, instruction, answers, new):
    outcome = edit(answers, "-", stdin=OLD.encode(), instruction=instruction)
    assert (outcome.status, outcome.out, "itself replaced" in outcome.err) == (
        (0, new, True) if new else (1, "", False)
    )


def test_a_name_that_may_be_another_objects_is_not_swapped(edit):
    outcome = edit("x = 1\n```", "-", stdin=b"load = json.load", instruction="Rename load to read.")
    assert outcome.status == 1 and "more than the name" in outcome.err
