"""`specdec serve`, through OpenAI's client and by hand."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from specdec_cli import Model, load
from specdec_cli.server import app
from specdec_cli.server.wording import in_fields
from tests.commands import ENDLESS, child, json_lines, models_fixture, next_line, run_fixture  # noqa: F401
from tests.running import settings_for
from tests.serving import HELLO, Served, serving
from tests.tiny_models import write_model
from tests.tiny_zoo import letters
from tests.tool_templates import ARGUMENTS, FAMILIES, TOOLS, dictate_fixture  # noqa: F401

DEEP = '{"a":' * 100 + "1" + "}" * 100
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


@pytest.fixture
def model(models):
    with load(models.target, draft=models.draft, threads=1, max_tokens=24, ctx_size=100_000, cache_ram=16) as model:
        yield model


@pytest.fixture
def served(model):
    with serving(model) as served:
        yield served


def test_whole_and_streamed_answers_equal_generates(served, run, models):
    expected = run("generate", *models.pair, "-n", 30, "--temp", 0.8, "--seed", 3, "--system", "Hi", "Hello").out
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}, *HELLO]
    whole = served.chat(messages, temperature=0.8, seed=3, max_tokens=30)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = served.chat(messages, temperature=0.8, seed=3, max_completion_tokens=30, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.completion_tokens, last.usage.total_tokens) == ([], 30, whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == last.stats["cached_tokens"] and "accepted" in last.stats


def test_the_fields_take_effect(served):
    text = served.chat().choices[0].message.content
    stopped = served.chat(stop=[text[9:13]]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(text[9:13])], "stop")
    assert served.chat(logit_bias={str(ord("z")): 100}, max_tokens=2).choices[0].message.content == "zz"
    logprobs = served.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert "".join(one.token for one in logprobs) == text and {len(one.top_logprobs) for one in logprobs} == {2}
    document = served.chat(response_format=CITY_FORMAT, max_tokens=200).choices[0].message.content
    assert json.loads(document)["city"] in ("Oslo", "Lima")
    details = served.chat(prediction={"type": "content", "content": text + "\t"}).usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (24, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_models_and_health(served):
    expected, create = served.model.generate("Once", raw=True).text, served.client.completions.create
    choice = create(model="any", prompt="Once", logprobs=1).choices[0]
    assert choice.text == "".join(choice.logprobs.tokens) == expected
    assert "".join(chunk.choices[0].text for chunk in create(model="any", prompt=["Once"], stream=True)) == expected
    assert [card.id for card in served.client.models.list()] == ["target"]
    assert served.ask(path="/health") == (200, {"status": "ok"})
    assert "POST /v1/chat/completions" in served.ask({}, "/v1/responses")[1]["error"]["message"]


def test_thinking_has_its_own_field_and_may_be_cut_off(models):
    with load(models.thinker, threads=1) as model, serving(model) as served:
        choice = served.chat(max_tokens=3).choices[0]
        assert (choice.message.content, choice.finish_reason) == ("", "length") and choice.message.reasoning_content
        assert (
            "reasoning_content" not in served.chat(max_tokens=3, reasoning_effort="none").choices[0].message.model_extra
        )


def test_thinking_with_no_answer_is_a_failure_and_a_request_overrides_the_servers_defaults(tiny, models, dictate):
    with Model(settings_for(models.thinker, reasoning="off"), reword=in_fields) as model, serving(model) as served:
        dictate(model, "Hm</think>")
        status, reply = served.ask({"chat_template_kwargs": {"enable_thinking": True}})
        assert status == 422 and 'Try "reasoning_effort": "none", or "temperature": 0.7.' in reply["error"]["message"]
        assert "template of thinker.gguf" in served.ask({"tools": TOOLS})[1]["error"]["message"]


def test_tool_calls_whole_and_streamed(tmp_path, tiny, dictate):
    family = FAMILIES["qwen"]
    with load(write_model(tmp_path / "t.gguf", template=family.template), threads=1) as model, serving(model) as served:
        dictate(model, family.output)
        whole = served.chat(tools=TOOLS, max_tokens=400).choices[0]
        with served.client.chat.completions.stream(model="any", messages=HELLO, tools=TOOLS, max_tokens=400) as stream:
            streamed = stream.get_final_completion().choices[0]
        for choice in (whole, streamed):
            calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
            assert (calls, choice.finish_reason) == ([("get_weather", ARGUMENTS), ("get", {})], "tool_calls")
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Sun"} for call in whole.message.tool_calls]
        assert served.chat([*HELLO, whole.message, *results], tools=TOOLS, max_tokens=1).usage.prompt_tokens > 500


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ({"n": 2}, '"n" can only be 1'),
        ({"mirostat": 2}, '"mirostat" is not supported'),
        ({"model_draft": "other.gguf"}, "not supported"),
        ({"chat_template_file": "a.jinja"}, "not supported"),
        ({"max_tokens": 5, "max_completion_tokens": 6}, "contradicts"),
        ({"temperature": "hot"}, "must be a number"),
        ({"messages": []}, "must be a list"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "UTF-8"),
        ({"prediction": {"type": "content", "content": "\ud83d"}}, "prediction"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": DEEP}}]}]},
            "nested",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"stream": True, "tools": TOOLS}, "no format for tool calls"),
        ({"stream": True, "messages": [{"role": "user", "content": "a" * 100_000}]}, "100,019 tokens.* 100,000"),
        (b'{"messages": ', "not JSON"),
        (b"[" * 100_000, "not JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_request_that_cannot_work_is_a_400(served, body, phrase):
    status, reply = served.ask(body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert re.search(phrase, reply["error"]["message"]), reply


def test_by_default_only_local_programs_are_served(served):
    assert served.ask({}, Host="localhost:1")[0] == served.ask({}, Host="[::1]:1")[0] == 200
    assert served.ask({}, Host="localhost.example.test")[0] == served.ask(path="/v1/models", Host="a.test")[0] == 403
    assert served.ask({}, Origin="http://example.test")[0] == served.ask({}, Origin="null")[0] == 403
    assert served.ask({}, **{"Content-Type": "text/plain"})[0] == 415
    assert served.ask(b" " * (app.MAX_BODY_BYTES + 1))[0] == 413


def test_a_key_and_further_hosts_and_origins(model):
    with serving(model, api_key="secret", hosts=["box.test"], origins=["http://page.test"]) as served:
        with pytest.raises(openai.AuthenticationError):
            served.chat()
        assert (served.ask(path="/v1/models")[0], served.ask(path="/health")[0]) == (401, 200)
        with closing(served.send({}, Authorization="Bearer secret", Host="box.test", Origin="http://page.test")) as one:
            response = one.getresponse()
            assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, "http://page.test")


@pytest.mark.parametrize("flags", [("--host", "0.0.0.0"), ("--api-key", ""), ("--allow-origin", "*")])
def test_unsafe_flags_are_refused_before_anything_listens(run, flags):
    assert run("serve", "-m", "missing.gguf", "--port", 0, *flags).status == 2


def test_a_full_queue_is_a_429_and_a_client_that_leaves_frees_its_place(model, monkeypatch):
    monkeypatch.setattr(app, "KEEP_ALIVE_SECONDS", 0.01)
    expected = model.generate("Hello").text
    with serving(model, max_waiting=1) as served:
        running = served.chat(stream=True, max_tokens=-1)
        next(running)
        with closing(served.send({"stream": True})) as waiting:
            response = waiting.getresponse()
            assert response.readline() == b": keep-alive\n"
            assert served.ask({})[0] == 429
            running.close()
            events = re.findall(r"data: (\{.*)", response.read().decode())
        assert "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events) == expected
        served.send({"max_tokens": -1}).close()
        assert served.chat().choices[0].message.content == expected


def test_clients_that_come_and_go_change_no_answer(served):
    def ask(index):
        messages = [{"role": "user", "content": letters(200, index % 5)}]
        if index % 3 == 0:
            return served.chat(messages, stream=True, max_tokens=-1).close()
        return served.chat(messages, temperature=0.9, seed=1).choices[0].message.content

    expected = [served.model.generate(letters(200, seed), temp=0.9, seed=1).text for seed in range(5)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(30))) == [expected[index % 5] if index % 3 else None for index in range(30)]


def test_the_command_logs_figures_and_no_text_and_sigterm_ends_it_cleanly(models):
    with child("serve", *models.pair, *ENDLESS, "--port", 0) as process:
        served = Served(None, next_line(process.stderr).decode().split()[-1])
        text = served.chat(max_tokens=20).choices[0].message.content
        stream = served.chat(stream=True)
        next(stream)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        out, log = (data.decode() for data in process.communicate(timeout=60))
    assert (process.returncode, out) == (0, "")
    assert re.fullmatch(r"\S+ /v1/chat/completions length: .*20 tokens.*\n\S+ \S+ cancelled.*\n", log)
    assert "Hello" not in log and text[:8] not in log


def test_batch_takes_messages_and_openais_form(run, models):
    body = {"model": "any", "messages": HELLO, "max_tokens": 8}
    lines = [
        {"prompt": "Hello", "max_tokens": 8, "body": "mine", "n": 1},
        {"id": 1, **body},
        {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"prompt": "Hello", "response_format": CITY_FORMAT},
        {"prompt": "Hello", "logit_bias": {"122": 100}, "max_tokens": 2},
        {"custom_id": "d", "body": body | {"n": 2}},
        *(
            {"prompt": "Hello", key: value}
            for key, value in [("n", 2), ("options", {}), ("format", "json"), ("messages", HELLO)]
        ),
    ]
    outcome = run("batch", *models.pair, stdin=json_lines(*lines))
    plain, messages, wrapped, document, biased, refused, *errors = outcome.records
    assert plain["text"] == messages["text"] == wrapped["response"]["body"]["choices"][0]["message"]["content"]
    assert (wrapped["custom_id"], wrapped["error"], wrapped["response"]["status_code"]) == ("c", None, 200)
    assert "city" in json.loads(document["text"]) and biased["text"] == "zz"
    assert refused["response"]["status_code"] == 400 and all("error" in record for record in errors)
    assert outcome.status == 1 and "5 of 10" in outcome.err
