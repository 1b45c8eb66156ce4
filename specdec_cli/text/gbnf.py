"""llama.cpp's GBNF as llguidance's Lark.

Each character becomes a lexeme of its own. llguidance's converter makes longer ones, which match greedily and so
accept other strings, and it reads no tokens.
"""

import re
from collections import defaultdict
from itertools import groupby
from typing import NoReturn

from specdec_cli.errors import UsageError
from specdec_cli.llama.gbnf_rules import Choices, Rules, Term, Tokens, without_tail_recursion
from specdec_cli.llama.vocabulary import Vocabulary

MAX_REPEATS = 100_000
MAX_DEPTH = 100

_SPACE = r"(?:\s+|#[^\r\n]*)*"
_HEAD = r"([\w-]+)[ \t]*::="
_CHARACTER = (
    r'\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5}|0010[0-9a-fA-F]{4})|([trn\\"\[\]-]))|([^\\])'
)
_TOKEN_IDS = re.compile(r"<\[([0-9]{1,10}(?:[,-][0-9]{1,10})*)\]>")
_ANY = r"/[^\x00]/"


def gbnf_to_lark(gbnf: str, vocabulary: Vocabulary, origin: str) -> tuple[str, frozenset[int]]:
    """Also returns the tokens that the grammar names."""
    parser = _Parser(gbnf.removeprefix("\ufeff"), vocabulary, origin)
    rules = without_tail_recursion(parser.rules())
    named = frozenset[int]().union(*(tokens.ids for tokens in parser.tokens if not tokens.negated))
    writer = _Writer(parser.tokens, named, vocabulary)
    lines = (f"{name}: {writer.choices(rule, name == 'start')}\n" for name, rule in rules.items())
    return "".join(lines), named


class _Parser:
    def __init__(self, text: str, vocabulary: Vocabulary, origin: str) -> None:
        self.tokens: set[Tokens] = set()
        self._text, self._position = text, 0
        self._vocabulary, self._origin = vocabulary, origin
        self._names = {"root": "start"}  # Lark's names have no capitals.
        self._text_rules: dict[str, str] = {}

    def rules(self) -> Rules:
        if re.search("[\0\ud800-\udfff]", self._text):
            self._refuse("it holds a NUL character, or is not valid UTF-8. Save it as UTF-8 text.")
        rules = {}
        while not self._lexeme(r"\Z"):
            head = self._lexeme(_HEAD) or self._expected("a name and ::=")
            rules[self._name(head[1])] = self._choices(0)
        if not rules:
            self._refuse("it has no rules. Start with one such as: root ::= [a-z]+")
        if "start" not in rules:
            self._refuse("it has no rule 'root'. Give that name to the rule for the whole answer.")
        for name, lark_name in self._names.items():
            if lark_name not in rules:
                self._refuse(f"it has no rule {name[:40]!r}. Define it, or put text in double quotes.")
        return rules | {name: [[Term(expression)]] for expression, name in self._text_rules.items()}

    def _choices(self, depth: int) -> Choices:
        if depth > MAX_DEPTH:
            self._refuse(f"its groups have a depth of over {MAX_DEPTH}. Make rules of some.")
        choices: Choices = [[]]
        while not self._lexeme(rf"(?=\)|\Z|{_HEAD})"):
            terms = choices[-1]
            if self._lexeme(r"\|"):
                choices.append([])
            elif terms and (repeat := self._repeat()):
                terms.append(Term([[last]] if (last := terms.pop()).repeat else last.symbol, repeat))
                depth += bool(last.repeat)
                if depth > MAX_DEPTH:
                    self._expected("fewer repeats in a row")
            else:
                terms.append(Term(self._symbol(depth)))
        return choices

    def _symbol(self, depth: int) -> str | Tokens | Choices:
        if self._lexeme(r"\("):
            choices = self._choices(depth + 1)
            return choices if self._lexeme(r"\)") else self._expected("')'")
        if self._lexeme('"'):
            characters = []
            while not self._take('"'):
                characters.append(Term(self._text_rule(f"/{self._character()}/")))
            return [characters]
        if opening := self._lexeme(r"\[(\^?)"):
            members = r"^\x00" if opening[1] else ""
            while not self._take(r"\]"):
                first = self._character()
                last = self._character() if self._take(r"-(?!\])") else first
                members += f"{first}-{last}" if first <= last else self._expected("a range that runs upwards")
            return self._text_rule(f"/[{members}]/") if members else '""'
        if self._lexeme(r"\."):
            return self._text_rule(_ANY)
        if token := self._lexeme("(!?)(<[^>]*>)"):
            self.tokens.add(tokens := Tokens(self._token_ids(token[2], bool(token[1])), bool(token[1])))
            return tokens
        return self._name((self._lexeme(r"[\w-]+") or self._expected("text, a class, a token or a name"))[0])

    def _character(self) -> str:
        """As a regular expression. They sort as their characters do."""
        match = self._take(_CHARACTER) or self._expected("a character or a known escape")
        digits = match[1] or match[2] or match[3]
        code = int(digits, 16) if digits else ord(match[5] or {"t": "\t", "r": "\r", "n": "\n"}.get(match[4], match[4]))
        return f"\\U{0xD7FF if 0xD800 <= code < 0xE000 else code:08x}"  # No UTF-8 holds a surrogate.

    def _repeat(self) -> str:
        if not self._lexeme(r"\{"):
            return sign[0] if (sign := self._lexeme("[*+?]")) else ""
        least = most = self._count() or self._expected("a count")
        if self._lexeme(","):
            most = self._count()
        if most and int(most) < int(least):
            self._expected("the lower count first")
        return f"{{{least},{most}}}" if self._lexeme(r"\}") else self._expected("'}'")

    def _count(self) -> str:
        count = self._lexeme("[0-9]+")
        if count and float(count[0]) > MAX_REPEATS:
            self._refuse(f"it repeats something more than {MAX_REPEATS:,} times. Lower the count, or use * or +.")
        return str(int(float(count[0]))) if count else ""

    def _token_ids(self, spelling: str, negated: bool) -> frozenset[int]:
        vocabulary = self._vocabulary
        if listed := _TOKEN_IDS.fullmatch(spelling):
            bounds = [span.split("-") for span in listed[1].split(",")]
            spans = [range(int(span[0]), int(span[-1]) + 1) for span in bounds]
        else:
            tokens = vocabulary.tokenize(spelling, parse_control=True) if vocabulary.can_spell(spelling) else []
            spans = [range(tokens[0], tokens[0] + 1)] if len(tokens) == 1 else []
        if not spans or any(not span or span.stop > vocabulary.size for span in spans):
            self._refuse(f"{spelling[:40]!r} is not a token of this model. Put text in double quotes.")
        ids = frozenset(token for span in spans for token in span if not vocabulary.is_end(token))
        if not ids and not negated:
            self._refuse(f"{spelling[:40]} is an end token. Take it out: the answer ends where the root rule does.")
        return ids

    def _text_rule(self, expression: str) -> str:
        """llguidance has room for 65,000 symbols, and makes a new one for each use of an expression."""
        return self._text_rules.setdefault(expression, f"text{len(self._text_rules)}")

    def _name(self, name: str) -> str:
        return self._names.setdefault(name, f"rule{len(self._names)}")

    def _take(self, expression: str) -> re.Match[str] | None:
        if match := re.compile(expression).match(self._text, self._position):
            self._position = match.end()
        return match

    def _lexeme(self, expression: str) -> re.Match[str] | None:
        self._take(_SPACE)
        return self._take(expression)

    def _expected(self, what: str) -> NoReturn:
        line = self._text.count("\n", 0, self._position) + 1
        excerpt = re.split("[\r\n]", self._text[self._position : self._position + 30])[0]
        place = f"at {excerpt!r}" if excerpt else "at its end"
        self._refuse(f"expecting {what} on line {line}, {place}. Correct it: the syntax is llama.cpp's GBNF.")

    def _refuse(self, reason: str) -> NoReturn:
        raise UsageError(f"Cannot use the grammar from {self._origin}: {reason}")


class _Writer:
    """Where a token fits several sets, or a set and text, llguidance follows only the first set."""

    def __init__(self, sets: set[Tokens], named: frozenset[int], vocabulary: Vocabulary) -> None:
        candidates = set(named)
        if any(tokens.negated for tokens in sets):
            printed = (token for token in range(vocabulary.size) if vocabulary.piece(token).strip(b"\0"))
            candidates.update(token for token in printed if not vocabulary.is_end(token))
        # Tokens that are in the same sets form a group, so no two groups overlap.
        groups = defaultdict(list)
        for token in sorted(candidates):
            groups[frozenset(tokens for tokens in sets if (token in tokens.ids) != tokens.negated)].append(token)
        self._groups = [(owners, ids[0] in named, _ranges(ids)) for owners, ids in groups.items()]

    def choices(self, choices: Choices, is_last: bool) -> str:
        return " | ".join(self._sequence(terms, is_last) or '""' for terms in choices)

    def _sequence(self, terms: list[Term], is_last: bool) -> str:
        parts = []
        for index, (symbol, repeat) in enumerate(terms):
            following = terms[index + 1].symbol if index + 1 < len(terms) else None
            if isinstance(symbol, list):
                symbol = f"({self.choices(symbol, is_last and following is None and not repeat)})"
            elif isinstance(symbol, Tokens):
                # A run of nearly any tokens would swallow the text that should end it, so it becomes any text.
                # It does so too before the very tokens that it excludes, which keeps its characters whole.
                if isinstance(following, Tokens):
                    suits_text = not following.negated and following.ids >= symbol.ids
                else:
                    suits_text = following is not None or not is_last
                as_text = symbol.negated and repeat in ("*", "+") and suits_text
                own = [ids for owners, named, ids in self._groups if symbol in owners and (named or not as_text)]
                symbol = f"({' | '.join(own + [_ANY] * as_text)})"
            parts.append('""' if repeat == "{0,0}" else symbol + repeat)
        return " ".join(parts)


def _ranges(ids: list[int]) -> str:
    runs = ([token for _, token in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0]))
    return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>"
