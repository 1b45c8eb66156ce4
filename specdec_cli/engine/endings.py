"""Whether a finished run gave a whole and valid answer, and if not, what would help."""

from specdec_cli.engine.request import Gbnf, Request
from specdec_cli.engine.result import Result


def why_incomplete(
    request: Request, result: Result, only_thought: bool, fits_grammar: bool, trained: int
) -> str | None:
    """Reaching -n is no failure, unless it leaves no answer or half a document."""
    if result.finish_reason == "context":
        tokens = result.stats.prompt_tokens + result.stats.generated_tokens
        remedy = (
            "Raise -c, or say less." if tokens < trained else "That is all that the model was trained for: say less."
        )
        return f"The context is full at {tokens:,} tokens, so the answer is cut short. {remedy}"
    if only_thought and not result.tool_calls:
        if result.finish_reason == "length":
            return "-n was reached before the thinking gave way to an answer. Raise -n, or try --reasoning off."
        return "The model ended its turn after thinking, with no answer. Try --reasoning off, or --temp 0.7."
    if result.finish_reason == "length" and not fits_grammar:
        if request.grammar:
            return f"-n cut the output short, so it does not satisfy {request.grammar.origin}. Raise -n."
        if request.tools and (request.tools.required or result.tool_calls):
            return "-n cut a tool call short. Raise -n."
    return None


def why_invalid(request: Request, result: Result) -> str | None:
    """Checks the rules that no grammar can enforce."""
    documents = [(request.tools.schemas[call.name], call.arguments) for call in result.tool_calls if request.tools]
    if request.grammar and not isinstance(request.grammar, Gbnf):
        documents.append((request.grammar, result.text))
    for schema, text in documents:
        if violation := schema.violation(text):
            return (
                f"The answer does not satisfy {schema.origin}: {violation}. "
                "State that rule in the prompt, or try again with --temp 0.7."
            )
    return None
