"""The rules of a GBNF grammar, and a rewrite that suits them to llguidance's Earley parser."""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple


class Tokens(NamedTuple):
    ids: frozenset[int]
    negated: bool


class Term(NamedTuple):
    symbol: str | Tokens | Choices  # A string is Lark: a rule's name, or text.
    repeat: str = ""


Choices = list[list[Term]]
Rules = dict[str, Choices]


def without_tail_recursion(rules: Rules) -> Rules:
    """Turns `a ::= x a | y` into `a ::= b y` and `b ::= "" | b x`, also where the recursion takes several rules.

    With the first form, an Earley parser gets slower at each repeat. Only the rules that `start` uses are kept.
    """
    cyclic = _on_cycles({name: {tail for tail in _by_tail(rule, rules) if tail} for name, rule in rules.items()})
    split = {name: _by_tail(rules[name], cyclic) for name in cyclic}
    result: Rules = {}
    wanted = ["start"]
    for name in wanted:
        if name not in result:
            added = (_left_recursive(name, split) if name in cyclic else None) or {name: rules[name]}
            result |= added
            wanted += [used for rule in added.values() for used in _strings(rule) if used in rules]
    return result


def _left_recursive(name: str, split: dict[str, dict[str, Choices]]) -> Rules | None:
    """The rule `NAME_to_OTHER` matches the text that leads from the one to the other. None if there is no way out."""
    added: Rules = {name: [], f"{name}_to_{name}": [[]]}
    reached = [name]
    for rule in reached:
        for tail, choices in split[rule].items():
            target = f"{name}_to_{tail}" if tail else name
            reached += [tail] * (target not in added)
            added.setdefault(target, []).append([Term(f"{name}_to_{rule}"), Term(choices)])
    return added if added[name] else None


def _by_tail(choices: Choices, names: Container[str]) -> dict[str, Choices]:
    """For each of the names that a choice can end with, what comes before it. The other choices are under ""."""
    found = defaultdict(list)
    for terms in choices:
        symbol, repeat = terms[-1] if terms else Term("")
        inner: dict[str, Choices] = {}
        if isinstance(symbol, list):
            inner = _by_tail(symbol, names)
        elif isinstance(symbol, str) and symbol in names:
            inner = {symbol: [[]]}
        if repeat not in ("", "?") or inner.keys() <= {""}:
            found[""].append(terms)
            continue
        if repeat:
            inner[""] = [*inner.get("", ()), []]
        for tail, before in inner.items():
            found[tail].append([*terms[:-1], Term(before)])
    return dict(found)


def _on_cycles(tails: dict[str, set[str]]) -> set[str]:
    """Peels off the rules that lead to no cycle, and then those that no cycle leads to."""
    for _ in range(2):
        users: dict[str, set[str]] = {name: set() for name in tails}
        for name, own in tails.items():
            for tail in own:
                users[tail].add(name)
        peeled = [name for name, own in tails.items() if not own]
        for name in peeled:
            for user in users.pop(name):
                tails[user].remove(name)
                peeled += [] if tails[user] else [user]
        tails = users
    return set(tails)


def _strings(choices: Choices) -> Iterator[str]:
    for symbol, _ in (term for terms in choices for term in terms):
        yield from _strings(symbol) if isinstance(symbol, list) else [symbol] if isinstance(symbol, str) else ()
