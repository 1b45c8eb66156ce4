"""The ways of decoding that are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from specdec_cli.config.options import RULES_REFUSED, USE_NO_DRAFT, Settings

BASELINE, PLAIN = "baseline", "plain"


@dataclass(frozen=True)
class Arm:
    name: str
    settings: Settings

    def with_fast_math(self) -> Arm:
        return Arm(fast_math_name(self.name), replace(self.settings, fast_math=True))


@dataclass(frozen=True)
class Choices:
    """Every combination of these is an arm. An empty list leaves the choice to the profile."""

    strategies: Sequence[str] = ()
    drafts: Sequence[str] = ()
    draft_maxes: Sequence[int] = ()
    rules: Sequence[str] = ()


def chosen_arms(settings: Settings, choices: Choices, has_head: bool = False) -> list[Arm]:
    """`has_head` says that the target has a built-in MTP head."""
    has_head &= not settings.no_draft
    drafts: Sequence[str | None] = [None] if settings.no_draft else [*choices.drafts] or [settings.model_draft]
    lengths: Sequence[int | None] = [*choices.draft_maxes] or [None]
    rules = choices.rules or [settings.accept]
    strategies = choices.strategies or _usual_strategies(settings, any(drafts) or set(rules) != {"match"})
    labels = distinct_names([Path(draft).name.removesuffix(".gguf") for draft in choices.drafts])
    label_of = dict(zip(drafts, labels, strict=True)) if len(drafts) > 1 else {}

    arms: dict[str, Arm] = {}
    for strategy, draft, length, rule in product(strategies, drafts, lengths, rules):
        # A rule that no strategy takes is left in, for the settings to refuse with their reason.
        if not _takes(strategy, rule) and any(_takes(other, rule) for other in strategies):
            rule = "match"
        if strategy in USE_NO_DRAFT:
            draft = None
        if strategy == PLAIN:
            length = None
        words = strategy, length is not None and f"max {length}", rule != "match" and rule, label_of.get(draft)
        name, most = " ".join(word for word in words if word), settings.draft_max if length is None else length
        arms[name] = Arm(name, replace(settings, strategy=strategy, model_draft=draft, draft_max=most, accept=rule))
    alone = replace(settings, strategy="auto", model_draft=None, accept="match")
    if not choices.strategies and any(drafts) and has_head:
        arms["head"] = Arm("auto, MTP head", alone)
    if not choices.strategies and (any(drafts) or has_head):
        arms["no draft"] = Arm("auto, no draft", replace(alone, no_draft=has_head or settings.finds_draft))
    return [*arms.values()]


def with_baseline(arms: Sequence[Arm], pads_single_rows: bool) -> list[Arm]:
    """The baseline decodes true single rows. Where `plain` pads them, it is an arm too: its text is the reference."""
    plain = replace(arms[0].settings, strategy=PLAIN, accept="match", model_draft=None)
    if not pads_single_rows:
        return [Arm(BASELINE, plain), *arms]
    others = [arm for arm in arms if arm.name != PLAIN]
    return [Arm(BASELINE, replace(plain, fast_math=True)), Arm(PLAIN, plain), *others]


def fast_math_name(name: str) -> str:
    return f"{name} --fast-math"


def distinct_names(names: Sequence[str]) -> list[str]:
    """Equal names get their place in the list, and not their folder: a report gets pasted in public."""
    return [f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _usual_strategies(settings: Settings, with_fixed: bool) -> list[str]:
    return ["auto", *(["fixed"] if with_fixed else []), *([settings.strategy] if settings.strategy else [])]


def _takes(strategy: str, rule: str) -> bool:
    return rule not in RULES_REFUSED.get(strategy, ())
