"""The known methods. None but `auto` looks at the clock, so each drafts the same way on every run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from specdec_cli.config.options import TREES, DraftOptions
from specdec_cli.decoding.loop import Strategy
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.decoding.tree import Draft, Node, Path, Room, by_probability
from specdec_cli.drafting.drafter import Drafter
from specdec_cli.drafting.planner import Planner
from specdec_cli.drafting.sources import Sources

FIXED_LENGTH = 3
THRESHOLD_STEP = 0.05
THRESHOLD_RANGE = (0.05, 0.95)
MIN_EXPANDED_SHARE = 0.15  # Of the best node on the same level of a tree.
MAX_STAGED_ROWS = 48


class Plain:
    def propose(self, text: Sequence[int], room: Room) -> Draft:
        return Draft(Node())


@dataclass
class LookupOnly:
    sources: Sources
    threshold: float

    def propose(self, text: Sequence[int], room: Room) -> Draft:
        self.sources.follow(text, learn=True)
        root = Node()
        self.sources.grow(root, self.threshold, room.depth)
        return Draft(root)


@dataclass
class Fixed:
    sources: Sources
    length: int

    def propose(self, text: Sequence[int], room: Room) -> Draft:
        self.sources.follow(text, learn=False)
        return _chain(self.sources, min(self.length, room.depth), min_probability=0)


@dataclass
class Threshold:
    sources: Sources
    threshold: float
    _last: tuple[int, Path] = field(default=(0, ()), init=False)  # Where the last chain began, and its tokens.

    def propose(self, text: Sequence[int], room: Room) -> Draft:
        start, guessed = self._last
        if guessed:
            step = -THRESHOLD_STEP if tuple(text[start : start + len(guessed)]) == guessed else THRESHOLD_STEP
            self.threshold = max(THRESHOLD_RANGE[0], min(THRESHOLD_RANGE[1], self.threshold + step))
        self.sources.follow(text, learn=False)
        draft = _chain(self.sources, room.depth, self.threshold)
        self._last = len(text), tuple(node.token for node in draft.root.descendants())
        return draft


@dataclass
class Tree:
    sources: Sources
    width: int
    depth: int
    staged: bool = False

    def propose(self, text: Sequence[int], room: Room) -> Draft:
        self.sources.follow(text, learn=self.staged and not self.sources.stage)
        draft, root = _drafter(self.sources), Node()
        width = min(self.width, room.leaves, draft.max_leaves)
        depth, level, fed = min(self.depth, room.depth), [root], 0
        for _ in range(depth):
            paths = [node.path for node in level]
            if not paths or not draft.has_room_for(paths):
                break
            if any(path not in draft.proposals for path in paths):
                riders = self._riders(level, depth) if self.staged and fed < MAX_STAGED_ROWS else []
                draft.forecast(paths + riders if draft.has_room_for(paths + riders) else paths)
                fed = len(draft.proposals)
            level = self._next_level(draft, level, width)
        root.keep_best(min(room.guesses, self.width * self.depth), room.leaves)
        return Draft(root)

    def _next_level(self, draft: Drafter, level: Sequence[Node], width: int) -> list[Node]:
        children = []
        for node in level:
            tokens, probs = draft.proposals[node.path].ranked
            children += [
                node.add(int(token), float(prob), "draft") for token, prob in zip(tokens[:width], probs, strict=False)
            ]
        best = by_probability(children)[:width]
        floor = MIN_EXPANDED_SHARE * best[0].path_probability
        return [node for node in best if node.path_probability >= floor and not self.sources.is_end(node.token)]

    def _riders(self, level: Sequence[Node], depth: int) -> list[Path]:
        """Guesses at the draft's own guesses. Where one is right, a later level needs no draft pass."""
        if _drafter(self.sources).max_leaves == 1:
            return []
        stage, paths = self.sources.stage, [node.path for node in level]
        for _ in range(depth - 1 - len(paths[0])):
            if stage is None:
                guesses = [self.sources.guesses(path, ask_draft=False) for path in paths]
                longer = [
                    (*path, found[0].token) if found else path for path, found in zip(paths, guesses, strict=True)
                ]
            elif stage.has_room_for(paths):
                stage.forecast(paths)
                # By rank, as the tree grows: under rejection sampling, a proposal's own token is a random draw.
                longer = [(*path, int(stage.proposals[path].ranked.tokens[0])) for path in paths]
            else:
                break
            paths = longer
        return paths


def _chain(sources: Sources, depth: int, min_probability: float) -> Draft:
    """A guess is kept once it is drawn. Rejection sampling would be biased if keeping it depended on the draw."""
    draft, root = _drafter(sources), Node()
    tip = root
    while len(tip.path) < depth and tip.path_probability >= min_probability and draft.has_room_for([tip.path]):
        draft.forecast([tip.path])
        proposal = draft.proposals[tip.path]
        tip = tip.add(proposal.token, proposal.chance, "draft", proposal.drawn_from)
        if sources.is_end(tip.token):
            break
    return Draft(root)


def _drafter(sources: Sources) -> Drafter:
    assert sources.draft, "the settings were checked"
    return sources.draft


def guesses_asked(options: DraftOptions) -> int:
    """In a round, by a flag or by the strategy's default. 0 where the strategy decides as it goes."""
    if options.method in TREES:
        nodes = options.tree_width * options.tree_depth
        return nodes if options.draft_max is None else min(nodes, options.draft_max)
    if options.draft_max is None or options.method == "plain":
        return FIXED_LENGTH if options.method in ("fixed", "mtp") else 0
    return options.draft_max


def _fixed(options: DraftOptions, sources: Sources, target: TimedModel) -> Strategy:
    return Fixed(sources, guesses_asked(options))


STRATEGY_BUILDERS: dict[str, Callable[[DraftOptions, Sources, TimedModel], Strategy]] = {
    "auto": lambda options, sources, target: Planner(sources, target),
    "plain": lambda options, sources, target: Plain(),
    "fixed": _fixed,
    "threshold": lambda options, sources, target: Threshold(sources, options.draft_threshold),
    "tree": lambda options, sources, target: Tree(sources, options.tree_width, options.tree_depth),
    "staged": lambda options, sources, target: Tree(sources, options.tree_width, options.tree_depth, staged=True),
    "lookup": lambda options, sources, target: LookupOnly(sources, options.draft_threshold),
    "mtp": _fixed,  # With the head as the draft model.
}
