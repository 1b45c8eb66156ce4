"""Answers one line of `batch`: a prompt, OpenAI's messages, or a request in OpenAI's batch form."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import simplejson

from specdec_cli.cli import options
from specdec_cli.config.options import PARSERS, nearest_key
from specdec_cli.errors import InvalidAnswer, SpecdecError, UsageError
from specdec_cli.server.replies import Reply, failure, no_answer
from specdec_cli.server.requests import CHAT, COMPLETIONS, Call, read_call, read_options
from specdec_cli.system.inputs import clean_text

if TYPE_CHECKING:
    from specdec_cli import Model, Options, Result

Json = dict[str, Any]

LINE_SETTINGS = ("system", "reasoning", "max_tokens", "stop", *(flag.key for flag in options.SAMPLING))
_OWN_KEYS = (*LINE_SETTINGS, "prompt", "predict")
_OPENAI_KEYS = ("response_format", "n", "logit_bias")  # Those that count beside a prompt too.
_OLLAMA_KEYS = {"options": "Put its settings in the line itself.", "format": 'Use "response_format".'}


def answer_line(model: Model, number: int, line: Json | UsageError, grammar: Options) -> Json:
    if isinstance(line, UsageError):
        return {"line": number, "error": str(line)}
    record = {"line": number} | {key: line[key] for key in ("id", "custom_id") if key in line}
    fields = simplejson.loads(simplejson.dumps(line))  # Only ids need every digit.
    if "body" in line and not {"prompt", "messages"} & line.keys():
        return {"id": f"batch_req_{number}", "custom_id": line.get("custom_id")} | _in_openai_form(
            model, fields, grammar
        )
    try:
        result = _answer(model, _read_line(fields), grammar)
    except SpecdecError as error:
        return record | {"error": str(error)}
    return record | result.as_json() | ({"error": result.error} if result.error else {})


def _answer(model: Model, call: Call, grammar: Options) -> Result:
    if grammar and call.options.keys() & {"schema", "grammar"}:
        raise UsageError("A flag already gives every line its schema or grammar. Drop the flag, or the line's own.")
    arguments: Any = {**grammar, **call.options}
    with model.stream(call.prompt, **arguments) as stream, suppress(InvalidAnswer):
        for _ in stream:
            pass
    return stream.result


def _in_openai_form(model: Model, line: Json, grammar: Options) -> Json:
    try:
        if (endpoint := line.get("url") or CHAT) not in (CHAT, COMPLETIONS):
            raise UsageError(f'"url" must be {CHAT} or {COMPLETIONS}.')
        call = read_call(endpoint, line["body"])
        result = _answer(model, call, grammar)
    except SpecdecError as error:
        return _response(*failure(error, has_begun=False))
    if failed := no_answer(result):
        return _response(*failed)
    cut_short = {"error": {"code": "incomplete_answer", "message": result.error}} if result.error else {}
    return _response(200, Reply(call, model.name).whole(result)) | cut_short


def _response(status: int, body: Json) -> Json:
    return {
        "response": {"status_code": status, "request_id": body.get("id", ""), "body": body},
        "error": body.get("error"),
    }


def _read_line(line: Json) -> Call:
    values = {key.replace("-", "_"): value for key, value in line.items()}
    own = {key: values[key] for key in LINE_SETTINGS if key in values} | {"prediction": _text(line, "predict")}
    others = {key: value for key, value in values.items() if key not in _OWN_KEYS and value is not None}
    if "messages" in others:
        if values.get("prompt") is not None:
            raise UsageError('A line holds "prompt" or "messages". Remove one.')
        if others.get("logprobs"):
            raise UsageError('"logprobs" needs OpenAI\'s batch form: {"custom_id": ..., "body": {...}}.')
        call = read_call(CHAT, {key: value for key, value in others.items() if key != "custom_id"})
        return call._replace(options=own | call.options)
    for key in others.keys() - {*_OPENAI_KEYS}:
        _refuse_if_like_a_setting(key)
    shared = read_options({key: others[key] for key in _OPENAI_KEYS if key in others})
    return Call(CHAT, _text(line, "prompt"), own | shared, stream=False, include_usage=False)


def _text(line: Json, key: str) -> str:
    text = line.get(key) or ""
    if not isinstance(text, str) or (key == "prompt" and not text.strip()):
        raise UsageError(f'"{key}" must be text that is not empty, as in {{"{key}": "Hello"}}.')
    return clean_text(text)


def _refuse_if_like_a_setting(key: str) -> None:
    """A line with a prompt may carry the user's own fields, but not one that would be ignored by mistake."""
    if key in (*PARSERS, "schema", "json_schema", "grammar", "grammar_file"):
        raise UsageError(f'"{key}" cannot change from line to line. Give it as a flag.')
    if key in _OLLAMA_KEYS:
        raise UsageError(f'"{key}" is not a setting. {_OLLAMA_KEYS[key]}')
    if close := nearest_key(key, (*LINE_SETTINGS, "prediction"), cutoff=0.85):
        raise UsageError(f'"{key}" is not a setting. Did you mean "{close.removesuffix("ion")}"?')
