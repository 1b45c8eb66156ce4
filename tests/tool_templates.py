"""Small templates in each family's style, with an answer in that style that calls two tools."""

from typing import NamedTuple

import pytest

from specdec_cli.decoding.sampler import Sampler


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


TOOLS = [
    tool(
        "get_weather",
        city={"type": "string"},
        days={"type": "integer"},
        options={"type": "object", "properties": {"tags": {"type": "array", "items": {"enum": ["a", True, None]}}}},
    ),
    tool("get"),
]
ARGUMENTS = {"city": '12 "é}",a:\\', "days": 2, "options": {"tags": ["a", True, None]}}
_JSON = '{"city": "12 \\"é}\\",a:\\\\", "days": 2, "options": {"tags": ["a", true, null]}}'


class Family(NamedTuple):
    signs: str
    markers: tuple[str, ...]  # Which a vocabulary may hold as control tokens.
    output: str
    content: str = "Let me see."
    calls: int = 2

    @property
    def template(self):
        return (
            f"{{# {self.signs} #}}{{{{ tools | tojson }}}}"
            "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
            "{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
        )


FAMILIES = {
    "qwen": Family(
        '<tool_call>{"name", "arguments"}',
        ("<tool_call>", "</tool_call>"),
        f'Let me see.\n<tool_call>\n{{"name": "get_weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>',
    ),
    "qwen-xml": Family(
        "<tool_call><function=<parameter=",
        ("<tool_call>", "</tool_call>"),
        'Let me see.\n\n<tool_call>\n<function=get_weather>\n<parameter=city>\n12 "é}",a:\\\n</parameter>\n'
        '<parameter=days>\n2\n</parameter>\n<parameter=options>\n{"tags": ["a", true, null]}\n</parameter>\n'
        "</function>\n</tool_call>\n<tool_call>\n<function=get>\n</function>\n</tool_call>",
    ),
    "llama": Family(
        '<|start_header_id|>ipython "parameters"',
        ("<|python_tag|>",),
        f'<|python_tag|>{{"name": "get_weather", "parameters": {_JSON}}}',
        content="",
        calls=1,
    ),
    "mistral": Family(
        "[TOOL_CALLS][ARGS]",
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
        f"Let me see.[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{_JSON}[TOOL_CALLS]get[ARGS]{{}}",
    ),
    "nemo": Family(
        "[TOOL_CALLS]",
        ("[TOOL_CALLS]",),
        f'Let me see.[TOOL_CALLS][{{"name": "get_weather", "arguments": {_JSON}, "id": "a1b2c3d4e"}}, '
        '{"name": "get", "arguments": {}}]',
    ),
    "gemma": Family(
        '<|tool_call><|"|>',
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
        'Let me see.<|tool_call>call:get_weather{city:<|"|>12 "é}",a:\\<|"|>,days:2,'
        'options:{tags:[<|"|>a<|"|>,true,null]}}<tool_call|><|tool_call>call:get{}<tool_call|>',
    ),
    "gpt-oss": Family(
        "<|channel|>analysis<|message|> to=functions.",
        ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>"),
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.get_weather "
        f"<|constrain|>json<|message|>{_JSON}",
        content="",
        calls=1,
    ),
}


@pytest.fixture(name="dictate")
def dictate_fixture(monkeypatch):
    """Makes a model want to write a text, and end. The grammar still has the last word."""
    pick = Sampler.pick

    def dictate(model, text):
        vocabulary, start = model._engine.target.weights.vocabulary, []
        tokens = [*vocabulary.tokenize(text, parse_control=True), vocabulary.eos]

        def wanting(sampler, logits, history):
            start.append(history.position)
            wanted = logits.copy()
            wanted[tokens[min(history.position - min(start), len(tokens) - 1)]] = 1000
            return pick(sampler, wanted, history)

        monkeypatch.setattr(Sampler, "pick", wanting)

    return dictate
