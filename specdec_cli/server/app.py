"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from specdec_cli import SpecdecError, UsageError
from specdec_cli.server.guard import Access, Guard
from specdec_cli.server.jobs import Job, Jobs, QueueFull
from specdec_cli.server.replies import Json, Reply, error_body, failure, no_answer
from specdec_cli.server.requests import CHAT, COMPLETIONS, read_call

MAX_BODY_BYTES = 4 * 2**20
KEEP_ALIVE_SECONDS = 5.0

_STOPPING = 503, error_body("The server is shutting down. Try again later.", kind="server_error")


def make_app(jobs: Jobs, access: Access) -> Starlette:
    card = {"id": jobs.model.name, "object": "model", "created": int(time.time()), "owned_by": "specdec"}
    card["context_length"] = jobs.model.context_length

    def always(body: Json) -> Any:
        async def endpoint(request: Request) -> Response:
            return JSONResponse(body)

        return endpoint

    routes = [
        *(Route(path, _Completion(path, jobs), methods=["POST"]) for path in (CHAT, COMPLETIONS)),
        Route("/v1/models", always({"object": "list", "data": [card]})),
        Route("/v1/models/{name:path}", always(card)),
        Route("/health", always({"status": "ok"})),
    ]
    cors = Middleware(
        CORSMiddleware, allow_origins=list(access.origins), allow_methods=["GET", "POST"], allow_headers=["*"]
    )
    return Starlette(
        routes=routes, middleware=[cors, Middleware(Guard, access)], exception_handlers={HTTPException: _no_route}
    )


async def _no_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}. This server has POST {CHAT}, POST {COMPLETIONS}, GET /v1/models and GET /health."
    return JSONResponse(error_body(message), error.status_code, error.headers)


class _Completion:
    """An ASGI application, so that a job is dropped however its response ends."""

    def __init__(self, path: str, jobs: Jobs) -> None:
        self._path = path
        self._jobs = jobs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            call = read_call(self._path, await _read_json(Request(scope, receive)))
            job = await self._jobs.start(call)
        except ClientDisconnect:
            return
        except (QueueFull, SpecdecError) as error:
            response = self._refusal(error)
            self._jobs.log.refused(self._path, response.status_code)
            await response(scope, receive, send)
            return
        reply = Reply(call, self._jobs.model.name)
        try:
            if call.stream:
                events = _events(job, reply)
                await StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")(
                    scope, receive, send
                )
            elif whole := await _unless_client_leaves(job, reply, receive):
                await whole(scope, receive, send)
        finally:
            self._jobs.drop(job)

    def _refusal(self, error: QueueFull | SpecdecError) -> Response:
        if isinstance(error, QueueFull):
            message = f"{self._jobs.max_waiting} requests are already waiting. Try again later."
            return _json(429, error_body(message, "queue_full", kind="rate_limit_error"), {"Retry-After": "1"})
        status, body = failure(error, has_begun=False)
        return _json(413 if isinstance(error, _TooLarge) else status, body)


class _TooLarge(UsageError):
    pass


async def _read_json(request: Request) -> Any:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise _TooLarge(f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The body is not JSON ({error!s:.200}).") from None


async def _unless_client_leaves(job: Job, reply: Reply, receive: Receive) -> Response | None:
    ending, leaving = asyncio.ensure_future(job.events.get()), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([ending, leaving], return_when=asyncio.FIRST_COMPLETED)
        return (
            _json(*_failure(job, ending.result()) or (200, reply.whole(job.stream.result))) if ending.done() else None
        )
    finally:
        ending.cancel()
        leaving.cancel()


async def _events(job: Job, reply: Reply) -> AsyncIterator[str]:
    while True:
        try:
            event = await asyncio.wait_for(job.events.get(), KEEP_ALIVE_SECONDS)
        except TimeoutError:
            yield ": keep-alive\n\n"
            continue
        if event is None or isinstance(event, Exception):
            break
        if text := "".join(map(_event, reply.chunks(event))):
            yield text
    failed = _failure(job, event)
    yield (
        _event(failed[1]) if failed else "".join(map(_event, reply.last_chunks(job.stream.result))) + "data: [DONE]\n\n"
    )


def _failure(job: Job, ending: object) -> tuple[int, Json] | None:
    if failed := no_answer(job.stream.result):
        return failed
    if isinstance(ending, SpecdecError):
        return failure(ending, has_begun=True)
    if isinstance(ending, Exception):
        return 500, error_body(
            f"specdec failed ({type(ending).__name__}). See the server's terminal.", kind="server_error"
        )
    return None if job.stream.result.finish_reason else _STOPPING


def _json(status: int, body: Json, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote half of a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"
