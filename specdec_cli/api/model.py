"""Loading a model, and asking it."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from specdec_cli.api.stream import Stream
from specdec_cli.api.turns import Turn, on_worker
from specdec_cli.api.wording import Reword, in_arguments, rewording
from specdec_cli.config.options import PARSERS, REQUEST_KEYS, Settings, parse_values, unknown_key
from specdec_cli.config.profiles import build_settings
from specdec_cli.engine import Engine, Gbnf, Grammar, Piece, Request, Result, Reuse, with_default_draft
from specdec_cli.errors import UsageError
from specdec_cli.reporting import Reporter
from specdec_cli.text.messages import read_messages, text_of
from specdec_cli.text.tools.definitions import read_tools

Prompt = str | Sequence[Mapping[str, Any]]
Reference = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """What a request can set. Those that `load` was given are the defaults."""

    system: str | None
    raw: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning: str | bool | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    temp: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    prediction: str | None
    answer_start: str | None
    schema: Any
    grammar: str | Gbnf | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool


def load(
    model: Reference | None = None, *, draft: Reference | None = None, profile: Reference | None = None, **options: Any
) -> Model:
    """Load a target and its draft, downloading them if need be. Each option is a key of a profile."""
    with rewording(in_arguments):
        if unknown := options.keys() - PARSERS.keys():
            raise UsageError(unknown_key(min(unknown), PARSERS))
        given = {"model": model, "model_draft": draft} | options
        values = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in given.items()}
        return Model(build_settings(values, None if profile is None else os.fspath(profile)))


class Model:
    """A loaded target with its draft. Any thread may call it, and calls wait their turn."""

    def __init__(
        self,
        settings: Settings,
        reporter: Reporter | None = None,
        reuse: Reuse = "prompts",
        reword: Reword = in_arguments,
    ) -> None:
        self._settings = settings
        self._reporter = reporter or Reporter()
        self._reword = reword
        self._turn = Turn()
        self._preparing = threading.Lock()
        self._is_closed = False
        self._engine = Engine([with_default_draft(settings, self._reporter)], self._reporter, reuse)
        self.name: str = self._engine.target.weights.header.path.name.removesuffix(".gguf")
        self.context_length: int = self._engine.context_limit
        self.has_template: bool = self._engine.has_template

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """The whole answer to one user message, or to a list of OpenAI-style messages."""
        with self.stream(prompt, **options) as stream:
            for _ in stream:
                pass
        return stream.result

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """The answer in pieces. A request that cannot run raises here, without waiting for its turn."""
        self._turn.refuse_holder()
        with rewording(self._reword):
            request = self._request(prompt, dict(options))
            with self._preparing:
                self._refuse_if_closed()
                job = self._engine.prepare(request)

        def run(reporter: Reporter) -> Iterator[Piece]:
            pieces = self._engine.run(job, reporter)
            while True:
                self._refuse_if_closed()
                yield next(pieces)

        return Stream(run, self._turn, self._reporter, self._reword)

    def warm_up(self, **options: Unpack[Options]) -> None:
        """Do now the one-time work of a first request, and raise what would fail for every prompt."""
        with rewording(self._reword), self._preparing:
            self._refuse_if_closed()
            self._engine.check(self._request("Hello", dict(options)))
            on_worker(self._engine.get_ready)

    def tokenize(self, text: str) -> list[int]:
        """For `logit_bias`. Text that spells a control token stays text."""
        with self._preparing:
            self._refuse_if_closed()
            return self._engine.target.weights.vocabulary.tokenize(text, continues=True)

    def close(self) -> None:
        """Free the models. Any stream that is still open then raises."""
        with self._preparing:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            on_worker(self._engine.close)

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise UsageError("The model is closed. Load it again.")

    def _request(self, prompt: Prompt, given: dict[str, Any]) -> Request:
        if unknown := given.keys() - Options.__annotations__.keys():
            key = min(unknown)
            is_fixed = key in (*PARSERS, "draft", "profile")
            raise UsageError(
                f'"{key}" is fixed when a model loads. Pass it to load().'
                if is_fixed
                else unknown_key(key, Options.__annotations__)
            )
        grammar = _read_grammar(given.get("schema"), given.get("grammar"))
        values = parse_values({key: given.get(key) for key in REQUEST_KEYS}, '"{}"'.format)
        # A default that cannot go with this request is set aside, as a profile's is by a flag.
        set_aside: dict[str, Any] = {"stop": ()} if grammar else {}
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else read_messages(prompt)
        if messages[0]["role"] == "system" and "system" in values:
            raise UsageError('The messages already begin with a system message. Drop it, or "system".')
        if values.get("raw") or messages[0]["role"] == "system":
            set_aside["system"] = None
        if variables := values.get("chat_template_kwargs"):
            values["chat_template_kwargs"] = {**(self._settings.chat_template_kwargs or {}), **variables}
            set_aside |= {"reasoning": None} if "enable_thinking" in variables else {}
        options = replace(self._settings, **set_aside | values)
        if options.raw and not isinstance(prompt, str):
            raise UsageError("--raw uses no chat template, so it takes no messages. Give the prompt as text.")
        return Request(
            options,
            messages,
            prediction=text_of(given.get("prediction") or "", '"prediction"'),
            answer_start=text_of(given.get("answer_start") or "", '"answer_start"'),
            grammar=grammar,
            tools=read_tools(given.get("tools"), given.get("tool_choice"), given.get("parallel_tool_calls", True)),
            logit_bias=given.get("logit_bias") or {},
            notices=() if grammar is given.get("schema") else getattr(grammar, "notices", ()),
            logprobs=given.get("logprobs"),
        )


def _read_grammar(schema: Any, grammar: str | Gbnf | None) -> Grammar | None:
    if schema is None:
        return (
            grammar
            if grammar is None or isinstance(grammar, Gbnf)
            else Gbnf(text_of(grammar, '"grammar"'), "the request")
        )
    if grammar is not None:
        raise UsageError("Pass --schema or --grammar-file, not both.")
    from specdec_cli.text.schema import Schema, read_schema  # Slow to import.

    if hasattr(schema, "model_json_schema"):  # A Pydantic model.
        schema = schema.model_json_schema()
    return schema if isinstance(schema, Schema) else read_schema(schema, "the request")
