"""The queue of requests. One thread runs them in order, and hands their pieces to the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from specdec_cli import Model, Piece, Result, SpecdecError, Stream
from specdec_cli.server.requests import Call


class Log(Protocol):
    """Is given figures, and never text."""

    def running(self, piece: Piece, waiting: int) -> None: ...

    def ended(self, endpoint: str, result: Result, error: BaseException | None) -> None: ...

    def refused(self, endpoint: str, status: int) -> None: ...


class QueueFull(Exception):
    pass


class Job:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        # Pieces, and then None or what went wrong. It is not bounded, so a slow reader does not hold the model.
        self.events: asyncio.Queue[Piece | Exception | None] = asyncio.Queue()


class Jobs:
    def __init__(self, model: Model, max_waiting: int, log: Log) -> None:
        self.model = model
        self.log = log
        self.max_waiting = max_waiting
        self.is_stopping = False
        self._preparer = ThreadPoolExecutor(1, "prepare")  # One thread, so that requests keep their order.
        self._runner = ThreadPoolExecutor(1, "run")
        self._preparing = 0
        self._unfinished: dict[Job, asyncio.Future[None]] = {}

    async def start(self, call: Call) -> Job:
        """Raises at once, and not in its turn, if the call cannot run."""
        if self._preparing + len(self._unfinished) > self.max_waiting:
            raise QueueFull
        loop = asyncio.get_running_loop()
        self._preparing += 1
        try:
            job = Job(
                await loop.run_in_executor(self._preparer, lambda: self.model.stream(call.prompt, **call.options))
            )
        finally:
            self._preparing -= 1
        if self.is_stopping:
            job.stream.cancel()
        self._unfinished[job] = loop.run_in_executor(self._runner, self._run, call, job, loop)
        return job

    def drop(self, job: Job) -> None:
        """Every job ends here. One that is waiting gives up its place, and one that is running stops within a pass."""
        job.stream.cancel()
        if future := self._unfinished.pop(job, None):
            future.cancel()

    def stop(self) -> None:
        self.is_stopping = True
        for job in list(self._unfinished):
            job.stream.cancel()

    def close(self) -> None:
        self.stop()
        self._preparer.shutdown(cancel_futures=True)
        self._runner.shutdown(cancel_futures=True)

    def _run(self, call: Call, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        error: Exception | None = None
        try:
            for piece in job.stream:
                self.log.running(piece, max(0, len(self._unfinished) - 1))
                if call.stream:
                    loop.call_soon_threadsafe(job.events.put_nowait, piece)
        except MemoryError:
            error = SpecdecError("The server ran out of memory. Send a shorter prompt.")
        except Exception as failure:
            error = failure
        job.stream.close()
        self.log.ended(call.endpoint, job.stream.result, error)
        loop.call_soon_threadsafe(job.events.put_nowait, error)
