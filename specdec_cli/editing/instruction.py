"""What can be told from an instruction's words, if they are English. The model is given it whole in any case."""

import re

_NAME = r"""[`'"]?(\w+)(?:\(\))?[`'"]?"""
_KIND = r"(?:the )?(?:(?:local |global )?(?:function|method|class|variable|constant|parameter|argument|field) )?"
_RENAME = re.compile(rf"rename {_KIND}{_NAME} (?:to|as) {_NAME}", re.IGNORECASE)
_THROUGHOUT = re.compile(r"(?: everywhere| throughout(?: the file)?)?\.?", re.IGNORECASE)
_SPELLING = re.compile(r"\btypo|spel[lt]", re.IGNORECASE)
_REMOVAL = re.compile(
    r"\b(remove|delete|drop|strip|cut|trim|erase|rid|keep only|shorte[nr]|simplify|summari[sz]e|condense|rewrite"
    r"|refactor|merge|inline|join|dedup\w*|minify)\b",
    re.IGNORECASE,
)


def renames(instruction: str) -> list[tuple[str, str]]:
    return _RENAME.findall(instruction)


def sole_rename(instruction: str) -> tuple[str, str] | None:
    """The old name and the new, if it asks for nothing else."""
    match = _RENAME.match(instruction := instruction.strip())
    return (match[1], match[2]) if match and _THROUGHOUT.fullmatch(instruction, match.end()) else None


def is_about_spelling(instruction: str) -> bool:
    return bool(_SPELLING.search(instruction))


def may_shorten(instruction: str) -> bool:
    return bool(_REMOVAL.search(instruction))


def replace_word(text: str, old: str, new: str) -> str:
    return re.sub(rf"\b{re.escape(old)}\b", lambda _: new, text)
