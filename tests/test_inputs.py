import io
import os
import select
import sys
import threading
from pathlib import Path

import pytest

from specdec_cli.errors import UsageError
from specdec_cli.reporting import Reporter
from specdec_cli.system import inputs
from specdec_cli.system.inputs import MAX_INPUT_BYTES, read_json_lines, read_stdin, read_text_file


@pytest.fixture
def file_of(tmp_path):
    def file_of(data):
        (tmp_path / "input").write_bytes(data)
        return tmp_path / "input"

    return file_of


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of a pipe that is stdin."""
    reader, writer = os.pipe()
    with os.fdopen(reader) as stdin, os.fdopen(writer, "wb", buffering=0) as feed:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield feed


def test_a_bom_goes_and_line_ends_become_lf(file_of):
    assert read_text_file(file_of("\ufeffé\r\nb\rc\n\x1b ".encode()), "prompt file") == "é\nb\nc\n\x1b "


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"\xef\xbb\xbfone\r\ncaf\xe9", "line 2 holds byte 0xe9"),
        ("hi".encode("utf-32"), "line 1 holds a NUL"),
        ("hi".encode("utf-16-le"), "line 1 holds a NUL"),
        (b"a\n\nb\0", "line 3 holds a NUL"),
    ],
)
def test_other_encodings_are_refused(file_of, data, fault):
    with pytest.raises(UsageError, match=f"prompt file .*input is not UTF-8 text: {fault}.*Save it as UTF-8"):
        read_text_file(file_of(data), "prompt file")


def test_the_limit_is_exact(file_of):
    assert len(read_text_file(file_of(b"a" * MAX_INPUT_BYTES), "prompt file")) == MAX_INPUT_BYTES
    with pytest.raises(UsageError, match="limit of 4 MiB"):
        read_text_file(file_of(b"a" * (MAX_INPUT_BYTES + 1)), "prompt file")


@pytest.mark.parametrize("read", [read_text_file, lambda *arguments: list(read_json_lines(*arguments))])
@pytest.mark.parametrize(("name", "fault"), [("gone", "does not exist"), ("", "is a folder"), ("x" * 300, "too long")])
def test_an_unreadable_path_is_named(tmp_path, read, name, fault):
    with pytest.raises(UsageError, match=fault) as caught:
        read(tmp_path / name, "prompt file")
    assert f"prompt file {tmp_path / name}" in str(caught.value)


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read anything")
def test_a_forbidden_file_is_named(file_of):
    path = file_of(b"a")
    path.chmod(0)
    with pytest.raises(UsageError, match="permission denied"):
        read_text_file(path, "prompt file")


def test_a_fifo_is_read_to_its_end(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    threading.Thread(target=fifo.write_bytes, args=[b"a" * 200_000], daemon=True).start()
    assert read_text_file(fifo, "prompt file") == "a" * 200_000


def test_endless_input_is_refused(monkeypatch):
    zero = Path("/dev/zero")
    with pytest.raises(UsageError, match="4 MiB"):
        read_text_file(zero, "prompt file")
    with zero.open() as stdin, pytest.raises(UsageError, match="stdin is over the limit of 4 MiB"):
        monkeypatch.setattr(sys, "stdin", stdin)
        read_stdin(Reporter())
    [(number, error)] = read_json_lines(zero, "prompts file")
    assert number == 1
    assert "nothing after it was read" in str(error)


def test_a_terminal_or_a_closed_stdin_is_empty(monkeypatch):
    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard), os.fdopen(terminal) as tty, os.fdopen(os.open(os.devnull, os.O_WRONLY)) as write_only:
        for stdin in (tty, write_only, None):
            monkeypatch.setattr(sys, "stdin", stdin)
            assert read_stdin(Reporter()) == ""


def test_a_slow_writer_is_announced_and_loses_nothing(pipe, monkeypatch):
    notices = []

    class Writer(Reporter):
        def notice(self, message):
            notices.append(message)
            pipe.write(b"\xa9\n")
            pipe.close()

    monkeypatch.setattr(inputs, "STDIN_PATIENCE_SECONDS", 0)
    pipe.write(b"one\ncaf\xc3")
    assert read_stdin(Writer()) == "one\ncafé\n"
    assert "-p or -f" in notices[0]


def test_a_non_blocking_stdin_is_waited_for(pipe, monkeypatch):
    def arrive(*_):
        pipe.write(b"\nlate")
        pipe.close()

    os.set_blocking(sys.stdin.fileno(), False)
    monkeypatch.setattr(select, "select", arrive)
    pipe.write(b"early\r")
    assert read_stdin(Reporter()) == "early\nlate"


def test_json_lines_arrive_one_at_a_time(pipe):
    lines = read_json_lines(None, "prompts")
    pipe.write(b'\xef\xbb\xbf{"Prompt": {"Key": "a\xe2\x80\xa8b"}}\r\n \r\n{"id"')
    assert next(lines) == (1, {"prompt": {"Key": "a\u2028b"}})
    pipe.write(b": 2}")
    pipe.close()
    assert list(lines) == [(3, {"id": 2})]


BAD_LINES = {
    "not UTF-8": b'{"a": "\xff"}',
    "NUL": b"{\0}\0",
    "not JSON": b'{"a": ',
    "NaN": b'{"a": NaN}',
    "not a JSON object": b"null",
    "nested too deeply": b"[" * 1_000_000,
    "too many digits": b'{"a": ' + b"1" * 5000 + b"}",
    "surrogate": rb'{"a": "\ud83d"}',
    "4 MiB": b"a" * (MAX_INPUT_BYTES + 1),
}


@pytest.mark.parametrize("fault", BAD_LINES)
def test_a_bad_line_spares_the_rest(monkeypatch, fault):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"{}\n" + BAD_LINES[fault] + b'\n{"a": 1}\n')))
    first, (number, error), last = read_json_lines(None, "prompts")
    assert (first, number, last) == ((1, {}), 2, (3, {"a": 1}))
    assert isinstance(error, UsageError)
    assert all(words in str(error) for words in ("stdin", "line 2", fault))
