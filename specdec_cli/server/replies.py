"""Results, pieces and errors in OpenAI's forms."""

import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from specdec_cli import PromptTooLong, SpecdecError, UsageError
from specdec_cli.server.requests import CHAT, Call, FieldError

if TYPE_CHECKING:
    from specdec_cli import Logprob, Piece, Result, Stats

Json = dict[str, Any]


class Reply:
    """To one call, either whole or in chunks."""

    def __init__(self, call: Call, model_name: str) -> None:
        self._call = call
        self._is_chat = call.endpoint == CHAT
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._about = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}
        self._calls_begun = self._characters = 0
        self._has_begun = False

    def whole(self, result: Result) -> Json:
        message = result.message | {"content": result.text or (None if result.tool_calls else "")}
        choice = self._choice({"message": message}, result.text, result.logprobs, _finish_reason(result))
        return self._envelope("chat.completion", [choice]) | _figures(result.stats)

    def chunks(self, piece: Piece) -> Iterator[Json]:
        deltas: list[Json] = [] if self._has_begun else [{"role": "assistant", "content": ""}]
        deltas += [{"reasoning_content": piece.thinking}] if piece.thinking else []
        self._has_begun = True
        yield from (self._chunk(delta) for delta in deltas if self._is_chat)
        if piece.text or piece.logprobs:
            yield self._chunk({"content": piece.text}, piece.text, piece.logprobs)
        for call in piece.tool_calls:
            # Clients add up every string in the deltas, so the id and the name come once.
            part = {"function": {"arguments": call.arguments}} if call.index < self._calls_begun else call.as_json()
            self._calls_begun = call.index + 1
            yield self._chunk({"tool_calls": [{"index": call.index} | part]})

    def last_chunks(self, result: Result) -> Iterator[Json]:
        last = self._chunk({}, finish_reason=_finish_reason(result))
        if self._call.include_usage:
            yield last
            last = last | {"choices": []}
        yield last | _figures(result.stats)

    def _chunk(
        self, delta: Json, text: str = "", logprobs: Sequence[Logprob] = (), finish_reason: str | None = None
    ) -> Json:
        return self._envelope("chat.completion.chunk", [self._choice({"delta": delta}, text, logprobs, finish_reason)])

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return self._about | {"object": chat_object if self._is_chat else "text_completion", "choices": choices}

    def _choice(self, chat_part: Json, text: str, logprobs: Sequence[Logprob], finish_reason: str | None) -> Json:
        listed = self._logprobs(logprobs) if "logprobs" in self._call.options else None
        return {
            "index": 0,
            **(chat_part if self._is_chat else {"text": text}),
            "logprobs": listed,
            "finish_reason": finish_reason,
        }

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        if self._is_chat:
            return {"content": [_token(one) | {"top_logprobs": list(map(_token, one.top))} for one in logprobs]}
        *offsets, self._characters = accumulate((len(one.text) for one in logprobs), initial=self._characters)
        return {
            "tokens": [one.text for one in logprobs],
            "token_logprobs": [one.logprob for one in logprobs],
            "top_logprobs": [{other.text: other.logprob for other in reversed(one.top)} for one in logprobs],
            "text_offset": offsets,
        }


def no_answer(result: Result) -> tuple[int, Json] | None:
    """A limit shows in `finish_reason`. An answer that ended by itself, and is missing or invalid, is a failure."""
    if result.error and result.finish_reason == "stop":
        return 422, error_body(result.error, "invalid_answer" if result.is_invalid else "no_answer")
    return None


def failure(error: SpecdecError, has_begun: bool) -> tuple[int, Json]:
    """An HTTP status and a body. What fails before the model is asked is the request's fault."""
    if has_begun and not isinstance(error, UsageError):
        return 500, error_body(str(error), kind="server_error")
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
    return 400, error_body(str(error), code, error.field if isinstance(error, FieldError) else None)


def error_body(
    message: str, code: str | None = None, field: str | None = None, kind: str = "invalid_request_error"
) -> Json:
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _token(logprob: Logprob) -> Json:
    return {"token": logprob.text, "logprob": logprob.logprob, "bytes": list(logprob.bytes)}


def _finish_reason(result: Result) -> str | None:
    return "length" if result.finish_reason == "context" else result.finish_reason


def _figures(stats: Stats) -> Json:
    usage = {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.generated_tokens,
        "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": stats.thinking_tokens,
            "accepted_prediction_tokens": stats.accepted_prediction_tokens,
            "rejected_prediction_tokens": stats.rejected_prediction_tokens,
        },
    }
    return {"usage": usage, "stats": stats.as_json()}
