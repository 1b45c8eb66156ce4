"""Reads the user's text from files and stdin: UTF-8, or UTF-16 with a byte-order mark, and never without a limit."""

import errno
import os
import select
import stat
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import simplejson
import webencodings

from specdec_cli.errors import UsageError
from specdec_cli.reporting import Reporter

MAX_INPUT_BYTES = 4 * 1024 * 1024
STDIN_PATIENCE_SECONDS = 2.0

_LIMIT = f"the limit of {MAX_INPUT_BYTES >> 20} MiB"
_MAX_SKIPPED_BYTES = 16 * MAX_INPUT_BYTES  # A line that runs on past this is taken to be endless.
_CHUNK_BYTES = 1 << 16


def read_text_file(path: Path, what: str) -> str:
    """`what` names the file in messages, as in "prompt file"."""
    name = f"{what} {path}"
    return _text(_as_utf8(_file_chunks(path, name), name), name)


def read_bytes(path: Path | None, what: str) -> bytes:
    """None is stdin."""
    name = "stdin" if path is None else f"{what} {path}"
    return _limited(_stdin_chunks() if path is None else _file_chunks(path, name), name)


def decode_text(data: bytes, name: str) -> str:
    return _text(_as_utf8([data], name), name)


def read_stdin(reporter: Reporter) -> str:
    """Everything piped in. A terminal or a closed stdin gives the empty string."""
    if sys.stdin is None or sys.stdin.closed or sys.stdin.isatty():
        return ""
    message = "Waiting for stdin to end. To skip stdin, give the prompt with -p or -f."
    timer = threading.Timer(STDIN_PATIENCE_SECONDS, reporter.notice, [message])
    timer.daemon = True
    timer.start()
    try:
        return _text(_as_utf8(_stdin_chunks(), "stdin"), "stdin")
    finally:
        timer.cancel()


def is_stdin_redirected() -> bool:
    """From a pipe or a file, and not from a terminal or the null device."""
    with suppress(OSError, ValueError, AttributeError):
        return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    return False


def read_json_lines(path: Path | None, what: str) -> Iterator[tuple[int, dict[str, Any] | UsageError]]:
    """Each line's number with its object, or with what is wrong with it, as the lines arrive. None is stdin.

    Only a file that cannot be read raises. Only the outermost keys are lower-cased.
    """
    name = "stdin" if path is None else f"{what} {path}"
    chunks = _stdin_chunks() if path is None else _file_chunks(path, name)
    for number, (line, size) in enumerate(_lines(_as_utf8(chunks, name)), 1):
        place = f"{name}, line {number},"
        record: dict[str, Any] | UsageError | None
        if size > MAX_INPUT_BYTES:
            rest = " It seems endless, so nothing after it was read." if size > _MAX_SKIPPED_BYTES else ""
            record = UsageError(f"{place} is over {_LIMIT}. Put one shorter JSON object on each line.{rest}")
        else:
            try:
                record = _record(_decode(line, name, number), place)
            except UsageError as error:
                record = error
        if record is not None:
            yield number, record


def clean_text(text: str) -> str:
    """A file's text that a script put in an argument or a JSON string, as `read_text_file` would have given it."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _file_chunks(path: Path, name: str) -> Iterator[bytes]:
    try:
        with path.open("rb", buffering=0) as file:
            yield from _chunks(file)
    except FileNotFoundError, NotADirectoryError:
        raise UsageError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise UsageError(f"{name} is a folder. Name a file in it.") from None
    except PermissionError:
        raise UsageError(f"{name} cannot be read: permission denied. Check its permissions.") from None
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}. Check the path.") from None


def _stdin_chunks() -> Iterator[bytes]:
    if sys.stdin is None or sys.stdin.closed:
        return
    try:
        # Only the unbuffered stream tells "nothing yet" from the end, and returns lines as soon as they arrive.
        yield from _chunks(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))
    except OSError as error:
        if error.errno != errno.EBADF:  # Which is how nohup closes stdin: open, but for writing.
            raise UsageError(f"stdin cannot be read: {error.strerror}. Give the input as a file.") from None


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    while (chunk := file.read(_CHUNK_BYTES)) != b"":
        if chunk is None:  # A parent process left the pipe non-blocking.
            select.select([file], [], [])
        else:
            yield chunk


def _as_utf8(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """A byte-order mark names the encoding. Bytes that are not UTF-8 pass, so that the error can give their line."""
    try:
        for text in webencodings.iter_decode(chunks, "utf-8", "surrogateescape")[0]:
            yield text.encode(errors="surrogateescape")
    except UnicodeDecodeError:
        raise UsageError(f"{name} is cut off or damaged: it is not valid UTF-16. Save it again, as UTF-8.") from None


def _lines(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
    """Each line with its true size. Only the start of an over-long one is kept, and an endless one is the last."""
    line, size = bytearray(), 0
    for chunk in chunks:
        for index, part in enumerate(chunk.split(b"\n")):
            if index:
                yield bytes(line), size
                line, size = bytearray(), 0
            size += len(part)
            if size <= MAX_INPUT_BYTES:
                line += part
            elif size > _MAX_SKIPPED_BYTES:
                yield bytes(line), size
                return
    if size:
        yield bytes(line), size


def _text(chunks: Iterable[bytes], name: str) -> str:
    return _decode(_limited(chunks, name).replace(b"\r\n", b"\n").replace(b"\r", b"\n"), name, 1)


def _limited(chunks: Iterable[bytes], name: str) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_INPUT_BYTES:
            raise UsageError(f"{name} is over {_LIMIT}. Give only the part that matters, for example with head -c.")
    return bytes(data)


def _decode(data: bytes, name: str, first_line: int) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        fault = f"byte 0x{error.object[error.start]:02x}"
    else:
        if "\0" not in text:
            return text
        line = first_line + text.count("\n", 0, text.index("\0"))
        fault = "a NUL byte, as in a binary file or UTF-16 with no byte-order mark"
    raise UsageError(
        f"{name} is not UTF-8 text: line {line} holds {fault}. Save it as UTF-8, or convert it with iconv."
    )


def _record(line: str, place: str) -> dict[str, Any] | None:
    if not line.strip():
        return None
    remedy = "Put one JSON object on each line."

    def refuse(constant: str) -> NoReturn:
        raise UsageError(f"{place} is not JSON: {constant} is not a JSON value. Use a number or null.")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise UsageError(f'{place} has the key "{repeated[0]:.60}" twice. Remove one.')
        return dict(pairs)

    try:
        # An id must survive being written back, with every digit.
        value = simplejson.loads(line, parse_constant=refuse, use_decimal=True, object_pairs_hook=without_repeats)
        simplejson.dumps(value, ensure_ascii=False).encode()
    except simplejson.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        remedy = "Save it with LF or CRLF line ends, not CR alone." if "\r" in line.strip() else remedy
        raise UsageError(f"{place} is not JSON: {fault}. {remedy}") from None
    except UnicodeEncodeError:
        raise UsageError(f"{place} holds half of a surrogate pair. Complete or remove that \\u escape.") from None
    except ValueError, ArithmeticError:
        raise UsageError(f"{place} holds a number with too many digits. Put it in quotes.") from None
    except RecursionError:
        raise UsageError(f"{place} is nested too deeply. Flatten it.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{place} is not a JSON object. {remedy}")
    return without_repeats([(key.lower(), item) for key, item in value.items()])
