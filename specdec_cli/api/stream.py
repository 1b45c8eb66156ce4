"""An answer as it is written."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from specdec_cli.api.turns import Turn, on_worker
from specdec_cli.api.wording import Reword, rewording
from specdec_cli.engine import Piece, Result
from specdec_cli.errors import InvalidAnswer
from specdec_cli.reporting import CheckingReporter, Reporter


class _Cancelled(Exception):
    pass


class Stream(Iterator[Piece]):
    """Yields a piece for each pass of the target. It holds the model from the first piece until it ends or closes."""

    def __init__(self, run: Callable[[Reporter], Iterator[Piece]], turn: Turn, reporter: Reporter, reword: Reword):
        self.result = Result()  # Of the pieces so far.
        self._turn, self._has_turn = turn, False
        self._reword = reword
        self._cancelled = cancelled = threading.Event()

        def check() -> None:  # It must not refer to the stream, which could then outlive its last use.
            if cancelled.is_set():
                raise _Cancelled

        self._pieces = run(CheckingReporter(reporter, check))

    def __next__(self) -> Piece:
        try:
            piece = self._next_piece()
        except _Cancelled:
            piece = None
        except BaseException:
            self.close()
            raise
        if piece is None or piece.finish_reason:
            self.close()
        if piece is None:
            if self.result.error and self.result.is_invalid:
                raise InvalidAnswer(self.result.error)
            raise StopIteration
        self.result.add(piece)
        return piece

    def cancel(self) -> None:
        """From any thread: end the stream after the pass that is running."""
        self._cancelled.set()

    def close(self) -> None:
        """Free the model for the next request. Dropping the stream does so too."""
        self.cancel()
        had_turn, self._has_turn = self._has_turn, False
        if had_turn:
            self._turn.give_back()

    __del__ = close

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _next_piece(self) -> Piece | None:
        self._has_turn = self._has_turn or self._turn.take(self._cancelled)
        if self._cancelled.is_set():
            return None
        self._turn.claim()
        pieces = self._pieces
        with rewording(self._reword):
            piece = on_worker(lambda: next(pieces), self._cancelled.set)
        stats = replace(piece.stats, notices=tuple(map(self._reword, piece.stats.notices)))
        return replace(piece, stats=stats, error=piece.error and self._reword(piece.error))
