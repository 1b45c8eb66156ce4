"""A lexeme for the decimals between bounds. llguidance's own writes 0 for "above 0, up to 0.5", and never 0.50."""

import operator
import re
from decimal import Decimal
from itertools import pairwise

_NUMERAL = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?"
# With no more digits than these, reading a number as a double cannot round it across a bound.
_SHORT = r"-?([0-9.]{1,16}|[0-9]{1,20})"
_ANY_FRACTION = r"(\.[0-9]+)?"
_TESTS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def decimals_within(conditions: list[dict[str, float]]) -> str | None:
    """Lark for a terminal. None unless some short decimal is plainly within them, and all of them are bounds."""
    limits = [(keyword, Decimal(str(limit))) for part in conditions for keyword, limit in part.items()]
    if any(keyword not in _TESTS for keyword, _ in limits):
        return None
    edges = [Decimal(0), *(limit for _, limit in limits)]
    candidates = [edge + step for edge in edges for step in (-1, 0, 1)]
    candidates += [Decimal(f"{(low + high) / 2:.12g}") for low, high in pairwise(sorted(edges))]
    short = (number for number in candidates if re.fullmatch(_SHORT, _spell(number)))
    if not any(all(_TESTS[keyword](number, limit) for keyword, limit in limits) for number in short):
        return None
    parts = [f"/{_NUMERAL}/", f"/{_SHORT}/", r"~/-0(\.0*)?/"]
    for keyword, limit in limits:
        # Each bound is "above" or "at least", or the opposite of one.
        inclusive = keyword in ("minimum", "exclusiveMaximum")
        above = f"/{_larger(limit, inclusive)}/" if limit >= 0 else f"~/-({_larger(limit, not inclusive)})/"
        parts.append(above if keyword.endswith("inimum") else f"~({above})")
    return " & ".join(parts)


def _spell(number: Decimal) -> str:
    text = f"{number:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _larger(limit: Decimal, or_equal: bool) -> str:
    """The numerals without a sign that are larger than the limit's magnitude."""
    whole, _, fraction = _spell(limit.copy_abs()).partition(".")
    choices = [f"[0-9]{{{len(whole) + 1},}}{_ANY_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for index, digit in enumerate(whole):
        rest = f"[0-9]{{{len(whole) - index - 1}}}{_ANY_FRACTION}"
        choices += [f"{whole[:index]}[{int(digit) + 1}-9]{rest}"] * (digit != "9")
    for index, digit in enumerate(fraction[:16]):
        choices += [rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9][0-9]*"] * (digit != "9")
    equal = rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"
    return "|".join(choices + [equal] * or_equal)
