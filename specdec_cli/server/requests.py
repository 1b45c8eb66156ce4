"""From the body of an OpenAI request to the arguments of `Model.stream`.

A field that would change the answer either takes effect or is refused, so an unknown one is refused too.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specdec_cli import UsageError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_SAME_NAME = (
    *("seed", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
    *("max_tokens", "logit_bias", "grammar", "chat_template_kwargs", "tools", "tool_choice", "parallel_tool_calls"),
)
_RENAMED = {
    "temperature": "temp",
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "json_schema": "schema",
}
# These say who asks, or how a provider should bill, store or route the request.
_NO_EFFECT = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "cache_prompt", "keep_alive", "timings_per_token", "return_progress", "usage"),
    *("chat_id", "session_id", "id", "stream_options"),
)
_ONLY_VALUE = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "modalities": ["text"], "verbosity": "medium"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")


class FieldError(UsageError):
    def __init__(self, field: str, complaint: str) -> None:
        super().__init__(f'"{field:.60}" {complaint}')
        self.field = field[:60]


class Call(NamedTuple):
    endpoint: str
    prompt: Any  # Text, or messages.
    options: dict[str, Any]
    stream: bool
    include_usage: bool


def read_call(endpoint: str, body: Any) -> Call:
    if not isinstance(body, dict):
        raise UsageError("The body must be a JSON object.")
    fields = {field: value for field, value in body.items() if value is not None}
    stream, stream_options = _of_type(bool, "stream", fields.pop("stream", False)), fields.get("stream_options", {})
    include_usage = _of_type(dict, "stream_options", stream_options).get("include_usage") is True
    if endpoint == CHAT:
        prompt = _of_type(list, "messages", fields.pop("messages", None))
        return Call(endpoint, prompt, read_options(fields) | {"raw": False}, stream, include_usage)
    prompt = fields.pop("prompt", None)
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    if "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": _of_type(int, "logprobs", fields["logprobs"])}
    return Call(endpoint, _of_type(str, "prompt", prompt), read_options(fields) | {"raw": True}, stream, include_usage)


def read_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The API checks the values that keep their form."""
    options: dict[str, Any] = {}
    for field, value in fields.items():
        if field in _ONLY_VALUE and value != _ONLY_VALUE[field]:
            raise FieldError(field, f"can only be {_ONLY_VALUE[field]!r} here. Leave it out.")
        if field in _SAME_NAME or field in _RENAMED:
            key = _RENAMED.get(field, field)
            if options.setdefault(key, value) != value:
                raise FieldError(field, "contradicts another name for the same setting. Give only one.")
        elif field not in (*_READERS, *_NO_EFFECT, *_ONLY_VALUE, "top_logprobs"):
            raise FieldError(field, "is not supported, and could change the answer. Leave it out.")
    for field, read in _READERS.items():
        if field in fields:
            options |= read(fields[field], fields)
    if type(seed := options.get("seed")) is int and seed < -1:  # Clients draw signed ones. -1 is random.
        options["seed"] = seed % 2**64
    if fields.get("top_logprobs") and not fields.get("logprobs"):
        raise FieldError("top_logprobs", 'needs "logprobs": true.')
    return options


def _of_type(kind: type, field: str, value: Any) -> Any:
    if type(value) is not kind:
        kinds = {bool: "true or false", int: "a whole number", str: "one string", list: "a list", dict: "an object"}
        raise FieldError(field, f"must be {kinds[kind]}.")
    return value


def _stop(value: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"stop": [string for string in (value if isinstance(value, list) else [value]) if string != ""]}


def _logprobs(value: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"logprobs": fields.get("top_logprobs", 0)} if _of_type(bool, "logprobs", value) else {}


def _response_format(value: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    kind = _of_type(dict, "response_format", value).get("type")
    if kind == "text":
        return {}
    if "json_schema" in fields:
        raise FieldError("response_format", 'cannot go with "json_schema". Give only one.')
    if kind == "json_object":
        return {"schema": value.get("schema") or {"type": "object"}}
    wrapper = value.get("json_schema")
    if kind == "json_schema" and isinstance(wrapper, dict) and isinstance(wrapper.get("schema"), dict):
        return {"schema": wrapper["schema"]}
    raise FieldError("response_format", 'must have the type text, json_object, or json_schema with {"schema": ...}.')


def _prediction(value: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(value, dict) or value.get("type") != "content" or value.get("content") is None:
        raise FieldError("prediction", 'must be {"type": "content", "content": ...}.')
    return {"prediction": value["content"]}


def _reasoning_effort(value: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    if value not in _EFFORTS:
        raise FieldError("reasoning_effort", f"must be one of {', '.join(_EFFORTS)}.")
    variables = _of_type(dict, "chat_template_kwargs", fields.get("chat_template_kwargs", {}))
    if value == "none":
        return {"reasoning": False}
    return {"reasoning": True, "chat_template_kwargs": variables | {"reasoning_effort": value}}


_READERS: dict[str, Callable[[Any, Mapping[str, Any]], dict[str, Any]]] = {
    "stop": _stop,
    "logprobs": _logprobs,
    "response_format": _response_format,
    "prediction": _prediction,
    "reasoning_effort": _reasoning_effort,
}
