"""Which markers a model puts around its thinking, and whether its prompt has already written them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.text.thinking import Markers, Phase, Thinking

_TAIL_TOKENS = 256  # More than any template writes after the last message.


class Family(NamedTuple):
    opening: str
    closing: str
    headers: tuple[str, ...] = ()
    closes_any_message: bool = False  # Then the closing marker alone says nothing about thinking.


_TAGS = ("think", "seed:think", "mm:think", "think:opensource", "ifm|think", "ifm|think_fast", "ifm|think_faster")
_HARMONY_HEADERS = ("<|start|>assistant", "<|channel|>final", "<|channel|>commentary", "<|message|>")

FAMILIES = (
    *(Family(f"<{tag}>", f"</{tag}>") for tag in _TAGS),
    Family("[THINK]", "[/THINK]"),  # Mistral
    Family("<|channel>thought", "<channel|>"),  # Gemma 4
    Family("<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>", "<|START_TEXT|>")),  # Cohere
    Family("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Family("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    # gpt-oss
    Family("<|channel|>analysis<|message|>", "<|end|>", (*_HARMONY_HEADERS, "<|constrain|>json"), True),
    Family("<|think|>", "<|end|>", ("<|begin|>assistant", "<|content|>"), True),  # Solar
    Family("<|content_thinking|>", "<|end_message|>", ("<|message_model|>", "<|content_text|>"), True),  # Inkling
    Family("to=self<|message|>", "<|eom|>", ("<|start|>assistant", "to=user", "<|message|>"), True),  # Muse
)


def is_marker(spelling: str) -> bool:
    return any(spelling in (family.opening, family.closing) for family in FAMILIES)


def start_of_thinking(vocabulary: Vocabulary, template: str, ending: str, prompt: Sequence[int]) -> Thinking | None:
    """`ending` is what the template usually writes after the last message."""
    families = [family for family in FAMILIES if _in_template(family, template)]
    families = families or [family for family in FAMILIES if _in_vocabulary(family, vocabulary)]
    if not families:
        return None
    pieces = (vocabulary.piece(token) or vocabulary.spelling(token).encode() for token in prompt[-_TAIL_TOKENS:])
    tail = b"".join(pieces).decode(errors="replace")
    starts = [(family, _phase(family, _squeezed(ending), _squeezed(tail))) for family in families]
    family, phase = next((start for start in starts if start[1] != "before"), starts[0])
    return Thinking(_compile(family, vocabulary), phase)


def _in_template(family: Family, template: str) -> bool:
    return family.opening in template or (family.closing in template and not family.closes_any_message)


def _in_vocabulary(family: Family, vocabulary: Vocabulary) -> bool:
    markers = family.opening, family.closing
    return all(vocabulary.can_spell(marker) and vocabulary.special_tokens_in(marker) for marker in markers)


def _phase(family: Family, ending: str, tail: str) -> Phase:
    """Reads only what follows the last message, so that a message cannot open or close the thinking."""
    opening, closing = _squeezed(family.opening), _squeezed(family.closing)
    if not tail.endswith(ending):  # Something such as /no_think made the template end another way.
        ending = next((marker for marker in (opening + closing, opening, closing) if tail.endswith(marker)), "")
    _, opened, rest = ending.rpartition(opening)
    if closing in rest and (opened or not family.closes_any_message):
        return "after"
    return "inside" if opened else "before"


def _squeezed(text: str) -> str:
    """Tokenizers add and swallow white space next to special tokens."""
    return "".join(text.split())


def _compile(family: Family, vocabulary: Vocabulary) -> Markers:
    special: dict[str, int] = {}
    for marker in filter(vocabulary.can_spell, (family.opening, family.closing, *family.headers)):
        special |= vocabulary.special_tokens_in(marker)
    symbols = {spelling: chr(0x100 + index) for index, spelling in enumerate(special)}
    pattern = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"

    def spell(marker: str, space: str = "") -> str:
        return re.sub(pattern, lambda match: symbols[match[0]] + space, marker).rstrip(" ")

    def variants(*markers: str) -> tuple[str, ...]:
        """SentencePiece models learn a space after a special token."""
        return tuple(dict.fromkeys(spell(marker, space) for marker in markers for space in ("", " ")))

    by_token = {special[spelling]: symbol for spelling, symbol in symbols.items()}
    return Markers(vocabulary, variants(family.opening), spell(family.closing), variants(*family.headers), by_token)
