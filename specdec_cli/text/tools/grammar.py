"""A grammar for an answer that may hold tool calls: free text, and from a trigger on only valid calls."""

from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.text.tools.arguments import SYNTAXES
from specdec_cli.text.tools.definitions import Tools
from specdec_cli.text.tools.formats import NAME, ToolFormat
from specdec_cli.text.tools.literals import ANY_TEXT, Literals, text_without


def tool_grammar(tools: Tools, format: ToolFormat, vocabulary: Vocabulary) -> tuple[str, frozenset[int]]:
    """In Lark, with the control tokens that it names."""
    literals, calls = Literals(vocabulary), []
    rules: list[str] = []
    for index, (name, schema) in enumerate(tools.schemas.items()):
        calls.append(f"{literals.one_of(*(head.replace(NAME, name) for head in format.heads))} arguments{index}")
        rules += SYNTAXES[format.arguments](schema).rules(f"arguments{index}", literals)
    more = f"(GAP? {literals.one_of(*format.separators)} call)*" if tools.parallel and format.separators else ""
    rules += [
        f"calls: call {more} {literals.one_of(format.ending)} GAP?",
        f"call: ({' | '.join(calls)}) {literals.one_of(*format.tails)}",
        r"GAP: /\n{1,2}/",
    ]
    if tools.required:
        rules.append(f"start: {literals.one_of(*format.triggers[:1])} calls")
    elif format.triggers:
        openings = []
        for index, trigger in enumerate(format.triggers):
            first, *rest = literals.symbols(trigger)
            if first.startswith('"'):
                rules.append(f"opening{index}[lazy]: {ANY_TEXT} {first}")
            openings.append(" ".join([f"opening{index}" if first.startswith('"') else f"TEXT? {first}", *rest]))
        rules += [f"start: TEXT? | ({' | '.join(openings)}) calls", f"TEXT: {text_without(*format.triggers)}"]
    else:
        heads = (head.replace(NAME, name) for name in tools.schemas for head in format.heads)
        rules += ["start: TEXT? | calls", f"TEXT: {text_without(*heads, only_at_start=True)}"]
    return "\n".join(rules), frozenset(literals.named_tokens)
