"""`specdec edit`, with a model whose answer is dictated."""

import subprocess
from pathlib import Path

import pytest

from specdec_cli.decoding.sampler import Sampler
from tests.commands import models_fixture, run_fixture  # noqa: F401
from tests.tiny_models import IM_END


@pytest.fixture
def edit(run, models, monkeypatch):
    def edit(answer, *arguments, meanwhile=lambda: None, **options):
        tokens = iter([*answer.encode(), IM_END])
        monkeypatch.setattr(Sampler, "pick", lambda *given: [meanwhile(), next(tokens)][1])
        return run("edit", *models.pair, *arguments, "Change it.", **options)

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
        ("first = 1\nsecond = 2\n```", (), "without a change"),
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
