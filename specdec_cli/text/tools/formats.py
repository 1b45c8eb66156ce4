"""How each family of models writes a tool call. The grammar and the reader both work from this table."""

from typing import Literal, NamedTuple

NAME, CALL_ID = "{name}", "{id}"
CALL_ID_PATTERN = "[A-Za-z0-9]{9}"  # Mistral's templates take no other.


class ToolFormat(NamedTuple):
    """Calls are: trigger, head, arguments, tail, then any more after a separator, then the ending.

    Each tuple holds the spellings that are allowed, the usual one first.
    """

    family: str
    signs: tuple[str, ...]  # A template uses this format if it holds all of these.
    triggers: tuple[str, ...]  # With none, only the start of an answer can be a call.
    heads: tuple[str, ...]
    arguments: Literal["json", "xml", "gemma"] = "json"
    tails: tuple[str, ...] = ("",)
    separators: tuple[str, ...] = ()  # With none, there is one call.
    ending: str = ""

    def write(self, name: str, arguments: str) -> str:
        return "".join([*self.triggers[:1], self.heads[0].replace(NAME, name), " ", arguments, self.tails[0]])


_HARMONY_TRIGGER = " to=functions."

FORMATS = (
    ToolFormat(
        "Qwen3-Coder and Qwen3.5",
        signs=("<tool_call>", "<function=", "<parameter="),
        triggers=("<tool_call>",),
        heads=("\n<function={name}>\n",),
        arguments="xml",
        tails=("</function>\n</tool_call>",),
        separators=("<tool_call>",),
    ),
    ToolFormat(
        "SmolLM3, Qwen2.5 and Qwen3",
        signs=("<tool_call>", "name", '"arguments'),
        triggers=("<tool_call>",),
        heads=('\n{"name": "{name}", "arguments":', '{"name": "{name}", "arguments":'),
        tails=("}\n</tool_call>", "}</tool_call>"),
        separators=("<tool_call>",),
    ),
    ToolFormat(
        "Llama 3",
        signs=("<|start_header_id|>", "ipython", '"parameters"'),
        triggers=(),
        heads=tuple(
            start + f'{{{kind}"name": "{NAME}", "parameters":'.replace(" ", space)
            for start in ("", "<|python_tag|>", " ", "\n", "\n\n")
            for kind in ("", '"type": "function", ')
            for space in (" ", "")
        ),
        tails=("}",),
    ),
    ToolFormat(
        "Mistral",
        signs=("[TOOL_CALLS]", "[ARGS]"),
        triggers=("[TOOL_CALLS]",),
        heads=("{name}[ARGS]", "{name}[CALL_ID]{id}[ARGS]"),
        separators=("[TOOL_CALLS]",),
    ),
    ToolFormat(
        "Mistral Nemo",
        signs=("[TOOL_CALLS]",),
        triggers=("[TOOL_CALLS]",),
        heads=tuple(f'{start}{{"name": "{NAME}", "arguments":' for start in ("[", " [", " ")),
        tails=("}", ', "id": "{id}"}'),
        separators=(",",),
        ending="]",
    ),
    ToolFormat(
        "Gemma 4",
        signs=("<|tool_call>", '<|"|>'),
        triggers=("<|tool_call>",),
        heads=("call:{name}{",),
        arguments="gemma",
        tails=("}<tool_call|>",),
        separators=("<|tool_call>",),
    ),
    # The markers before the trigger are read as part of the thinking's, unless some text has come first.
    ToolFormat(
        "gpt-oss",
        signs=("<|channel|>", "functions."),
        triggers=(_HARMONY_TRIGGER, f"<|end|><|start|>assistant<|channel|>commentary{_HARMONY_TRIGGER}"),
        heads=tuple(
            f"{NAME}{channel}{kind}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for kind in (" <|constrain|>json", "<|constrain|>json", " json", "")
        ),
    ),
)


def find_format(template: str) -> ToolFormat | None:
    source = template.replace('\\"', '"')
    return next((format for format in FORMATS if all(sign in source for sign in format.signs)), None)
