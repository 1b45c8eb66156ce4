"""Respells ECMAScript's regular expressions: for `regex`, which checks text, and for llguidance, which writes it."""

import re
from functools import lru_cache
from typing import NamedTuple

import regex

from specdec_cli.text.schema.deadline import seconds_left

MAX_SIZE = 100_000  # With its least repeats written out, as `regex` does when it compiles.

_ANY = "(?s:.*)"
_SHORTHANDS = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": r"\t-\r\x20\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
}
# Python's validators count more characters in, so a negated shorthand does not write those either.
_DISPUTED = {"d": r"\x80-\U0010ffff", "w": r"\x80-\U0010ffff", "s": r"\x1c-\x1f\x85"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


class BadPattern(Exception):
    """Says why a pattern cannot be read."""


class Pattern(NamedTuple):
    compiled: regex.Pattern[str]
    must: tuple[str, ...]  # For llguidance. Each is anchored at both ends, and the first is the pattern's body.
    must_not: tuple[str, ...]
    is_exact: bool  # Otherwise those two let through some text that does not match.


def matches(pattern: str, text: str) -> bool:
    """Raises TimeoutError when the time limit runs out."""
    return read_pattern(pattern).compiled.search(text, timeout=seconds_left()) is not None


def escape(character: str) -> str:
    """In a form that every dialect reads the same way, inside a class or not."""
    return character if character.isascii() and character.isalnum() else f"\\U{ord(character):08x}"


@lru_cache(maxsize=1024)
def read_pattern(pattern: str) -> Pattern:
    parser = _Parser(pattern)
    flags = "(?i)" if parser.take(r"\(\?i\)") else ""
    branches = parser.branches()
    if not parser.take(r"\Z"):
        raise parser.error()
    if _size(branches) > MAX_SIZE:
        raise BadPattern("it repeats too many times")
    try:
        compiled = regex.compile(flags + _for_regex(branches), regex.VERSION1)
    except (regex.error, OverflowError) as error:
        raise BadPattern(getattr(error, "msg", str(error))) from None

    first, lookaheads = branches[0], []
    while len(branches) == 1 and len(first) > 1 and first[0].text == "^" and first[1].text in ("(?=", "(?!"):
        lookaheads.append(first.pop(1))
    body = _Guidance(branches, _ANY, flags)
    must, must_not, is_exact = [body.text], [], body.is_exact
    for lookahead in lookaheads:
        condition = _Guidance(lookahead.branches, "", flags)
        is_exact &= condition.is_exact
        if lookahead.text == "(?=":
            must.append(condition.text)
        elif condition.is_exact:
            must_not.append(condition.text)
    return Pattern(compiled, tuple(must), tuple(must_not), is_exact)


class _Item(NamedTuple):
    text: str  # Of a group, its opening.
    written: str | None = None  # For llguidance, where that differs.
    branches: _Branches = ()
    repeat: str = ""


_Branches = tuple[list[_Item], ...]


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._position = pattern, 0

    def take(self, expression: str) -> re.Match[str] | None:
        if match := re.compile(expression, re.DOTALL).match(self._pattern, self._position):
            self._position = match.end()
        return match

    def error(self) -> BadPattern:
        rest = self._pattern[self._position :]
        return BadPattern(f"it is invalid at {rest[:12]!r}" if rest else "it ends too early")

    def branches(self) -> _Branches:
        branches = [items := list[_Item]()]
        while not self.take(r"(?=\)|\Z)"):
            if self.take(r"\|"):
                branches.append(items := [])
                continue
            item = self._atom()
            repeat = self.take(r"([*+?]|\{[0-9]{1,20}(,[0-9]{0,20})?\})\??")
            items.append(item._replace(repeat=repeat[1]) if repeat else item)
        return tuple(branches)

    def _atom(self) -> _Item:
        if opening := self.take(r"\((\?(i?:|<?[=!]|P?<\w+>)|(?!\?))"):
            branches = self.branches()
            if not self.take(r"\)"):
                raise self.error()
            return _Item(opening[0], branches=branches)
        if self.take(r"\^|\\A"):
            return _Item("^")
        if self.take(r"\$|\\[zZ]"):
            return _Item(r"\Z")
        if boundary := self.take(r"\\[bB]"):
            return _Item(f"(?a:{boundary[0]})", "")
        if reference := self.take(r"\\([1-9][0-9]?)|\\k<(\w+)>"):
            return _Item(f"\\g<{reference[1] or reference[2]}>", _ANY)
        if self.take(r"\."):
            return _Item(r"[^\n\r\u2028\u2029]")
        if self.take(r"\[\^\]"):
            return _Item("(?s:.)")
        if opening := self.take(r"\[\^?"):
            return self._class(opening[0])
        if self.take(r"(?=[(*+?])"):
            raise self.error()
        text, written = self._member(negated=False)
        return _Item(f"[{text}]", f"[{written}]")

    def _class(self, opening: str) -> _Item:
        members = [(opening, opening)]
        while not self.take(r"\]"):
            members.append(self._member(negated=opening == "[^"))
            if not members[-1][0].startswith(("[", r"\p", r"\P")) and self.take(r"-(?!\]|\\[dwsDWSpP])"):
                members += [("-", "-"), self._member(negated=False)]
        if len(members) == 1:
            raise BadPattern("[] matches nothing")
        text, written = ("".join(parts) + "]" for parts in zip(*members, strict=True))
        return _Item(text, written)

    def _member(self, negated: bool) -> tuple[str, str]:
        """Part of a class: as it is checked, and as it is written."""
        if shorthand := self.take(r"\\([dwsDWS])"):
            name, sign = shorthand[1].lower(), "^" * shorthand[1].isupper()
            disputed = _DISPUTED[name] if negated != bool(sign) else ""
            certain = r"\t-\r\x20" if name == "s" and not disputed else _SHORTHANDS[name]
            return f"[{sign}{_SHORTHANDS[name]}]", f"[{sign}{certain}{disputed}]"
        category = self.take(r"\\[pP](\{[\w=]+\}|[A-Z])")
        text = category[0] if category else escape(self._character())
        return text, text

    def _character(self) -> str:
        if pair := self.take(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
        if code := self.take(
            r"\\x([0-9a-fA-F]{2})|\\u([0-9a-fA-F]{4})|\\[ux]\{((?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4})\}"
        ):
            return chr(int(code[1] or code[2] or code[3], 16))
        if control := self.take(r"\\c([A-Za-z])"):
            return chr(ord(control[1]) % 32)
        if plain := self.take(r"\\(.)|([^\\])"):
            return plain[2] or _CONTROLS.get(plain[1], plain[1])
        raise self.error()


def _size(branches: _Branches) -> int:
    def least(repeat: str) -> int:
        return max(1, int(count[0])) if (count := re.search("[0-9]+", repeat)) else 1 + (repeat == "+")

    return sum(least(item.repeat) * max(1, _size(item.branches)) for items in branches for item in items)


def _for_regex(branches: _Branches) -> str:
    def spell(item: _Item) -> str:
        return item.text + (f"{_for_regex(item.branches)})" if item.branches else "") + item.repeat

    return "|".join("".join(map(spell, items)) for items in branches)


class _Guidance:
    """An expression for a whole string. What llguidance lacks is left out, so it can only match more."""

    def __init__(self, branches: _Branches, before: str, flags: str) -> None:
        self.is_exact = True
        self.text = f"^(?{'i' * bool(flags)}:{self._spell(branches, before, _ANY)})$"

    def _spell(self, branches: _Branches, before: str | None, after: str | None) -> str:
        """`before` and `after` match the rest of the string. They are None in the middle of the pattern."""
        return "|".join(self._sequence(list(items), before, after) for items in branches)

    def _sequence(self, items: list[_Item], before: str | None, after: str | None) -> str:
        while before is not None and items[:1] == [_Item("^")]:
            before, items = "", items[1:]
        while after is not None and items[-1:] == [_Item(r"\Z")]:
            after, items = "", items[:-1]
        last = len(items) - 1
        parts = [
            self._item(item, before if index == 0 else None, after if index == last else None)
            for index, item in enumerate(items)
        ]
        return "".join(parts) if parts else before or after or ""

    def _item(self, item: _Item, before: str | None, after: str | None) -> str:
        text = item.text if item.written is None else item.written
        if text in ("", "^", r"\Z", *_LOOKAROUNDS):
            self.is_exact, text = False, ""
        elif item.branches:
            opening = text if text == "(?i:" else "(?:"
            if not item.repeat:  # The anchors may be inside, as in (^a|b$).
                return f"{opening}{self._spell(item.branches, before, after)})"
            text = f"{opening}{self._spell(item.branches, None, None)}){item.repeat}"
        else:
            self.is_exact &= text != _ANY
            text += item.repeat
        return f"{before or ''}{text}{after or ''}"
