"""Models without llama.cpp. Their logits depend on each row's true ancestors, and they assert the protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from specdec_cli.config.options import Settings
from specdec_cli.decoding.acceptance import MatchRule
from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.loop import Decoder, Round
from specdec_cli.decoding.model import COMMITTED, MAX_OPEN_ROWS, MAX_WIDTH
from specdec_cli.decoding.sampler import Sampler
from specdec_cli.decoding.stats import Stats
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.decoding.tree import Draft, Node
from specdec_cli.drafting.draft_model import DraftModel
from specdec_cli.drafting.sources import Sources
from specdec_cli.drafting.strategies import STRATEGY_BUILDERS
from specdec_cli.text.answer import Answer

SIZE = 24
JUNK = SIZE - 1  # What a reciting model says once it has been led off its text.
PROMPT = (1, 2, 3)
EVERY_WIDTH = tuple(range(1, MAX_WIDTH + 1))


class Context(NamedTuple):
    """All that a row has seen. One stale or missing token anywhere changes the digest."""

    length: int = 0
    digest: int = 0
    last: int = 0

    def then(self, token):
        return Context(self.length + 1, hash((self.digest, token)), token)


def contexts(tokens):
    return list(accumulate(tokens, Context.then, initial=Context()))


def language(error=0.0, size=SIZE, memory=0.7):
    """Bigrams, so that lookup finds matches, shaken by the whole context. `error` makes a poorer draft of it."""
    bigrams, shakes, errors = np.random.default_rng(0).standard_normal((3, 251, 64), np.float32)[:, :, :size]
    bigrams, shakes, errors = 3 * bigrams, memory * shakes, error * errors
    return lambda seen: bigrams[seen.last] + shakes[seen.digest % 251] + errors[seen.digest % 241]


def opposite(script):
    """A draft that is always wrong."""
    return lambda seen: -script(seen)


def recite(answer, wrong_at=(), size=SIZE):
    """Says `answer` after PROMPT, but for the places in `wrong_at`."""
    said = [JUNK - 1 if place in wrong_at else token for place, token in enumerate(answer)]
    following = dict(zip(contexts([*PROMPT, *answer])[len(PROMPT) :], said, strict=False))
    rows = 30 * np.eye(size, dtype=np.float32)
    return lambda seen: rows[following.get(seen, JUNK)]


@dataclass
class ScriptedModel:
    script: Callable[[Context], np.ndarray]
    widths: Sequence[int] = EVERY_WIDTH
    context_limit: int = 100_000
    max_leaves: int = MAX_WIDTH
    replays_on_rejection: bool = False
    keeps_branches: bool = True  # Otherwise a path is kept only as far as its rows are consecutive.
    seconds: float = 1.0  # Of a pass of one row. Each further row adds a twentieth.
    jitter: Callable[[], float] = lambda: 1.0

    def __post_init__(self):
        self.vocabulary_size = len(self.script(Context()))
        self.text, self.prefills, self.passes, self.busy = [], [], [], 0.0
        self._end, self._rows, self._pass_ends = Context(), [], [0]
        self._logits = np.empty(0)

    @property
    def length(self):
        return len(self.text)

    def unread(self, prompt):
        return len(prompt)

    def prefill(self, prompt, advance):
        assert not self._rows, "rows are open"
        assert 0 < len(prompt) <= self.context_limit
        assert all(0 <= token < self.vocabulary_size for token in prompt)
        self.text, self._end = list(prompt), contexts(prompt)[-1]
        self.prefills.append(len(prompt))
        self.busy += self.seconds * len(prompt) / 20
        return self.script(self._end).copy()

    def extend(self, tokens, parents, width, outputs):
        assert width in self.widths
        assert 0 <= outputs <= len(tokens) == len(parents) <= width
        first = len(self._rows)
        for token, parent in zip(tokens, parents, strict=True):
            assert self._open(token, parent).length <= self.context_limit
        for _ in range(width - len(tokens)):
            self._open(tokens[-1], len(self._rows) - 1)
        assert len(self._rows) <= MAX_OPEN_ROWS
        assert len(set(range(len(self._rows))) - {parent for parent, _ in self._rows}) <= self.max_leaves
        self._pass_ends.append(len(self._rows))
        self.passes.append(len(tokens))
        assert len(self.passes) < 20_000, "an endless loop"
        self.busy += self.cost(width) * self.jitter()
        self._logits.fill(np.nan)  # Logits are valid only until the next pass.
        asked = self._rows[first + len(tokens) - outputs : first + len(tokens)]
        self._logits = np.array([self.script(seen) for _, seen in asked], np.float32)
        return self._logits

    def commit(self, path):
        assert [self._rows[row][0] for row in path] == [COMMITTED, *path][:-1], "not a path from the text"
        if self.replays_on_rejection:
            path = path[: max(end for end in self._pass_ends if end <= len(path))]
        if not self.keeps_branches:
            path = [row for index, row in enumerate(path) if row == index]
        for row in path:
            self._end = self._rows[row][1]
            self.text.append(self._end.last)
        assert self.length <= self.context_limit
        self._rows, self._pass_ends = [], [0]

    def cost(self, width):
        return self.seconds * (0.95 + width / 20)

    def _open(self, token, parent):
        assert 0 <= token < self.vocabulary_size
        assert COMMITTED <= parent < len(self._rows)
        seen = (self._end if parent == COMMITTED else self._rows[parent][1]).then(token)
        self._rows.append((parent, seen))
        return seen


CACHES = {
    "attention": {},
    "padded": {"widths": (2, 3, 4, 8, 16)},
    "narrow": {"widths": (1, 2, 3)},
    "chain only": {"max_leaves": 1, "widths": range(1, 9)},
    "replays": {"max_leaves": 1, "replays_on_rejection": True},
    "replays, padded": {"max_leaves": 1, "replays_on_rejection": True, "widths": (2, 3, 4, 8)},
    "keeps a beginning": {"keeps_branches": False},
    "few leaves": {"max_leaves": 3},
}


def small(script, **options):
    return ScriptedModel(script, seconds=0.05, **options)


@dataclass
class Letters:
    """Token 0 is "a", and so on, but for the given pieces."""

    pieces: dict[int, bytes] = field(default_factory=dict)
    ends: Sequence[int] = ()

    def piece(self, token):
        return self.pieces.get(token, bytes([ord("a") + token]))

    def spelling(self, token):
        return f"<|{token}|>"

    def is_end(self, token):
        return token in self.ends


@dataclass
class Allowed:
    """A grammar whose allowed tokens depend only on the place in the answer."""

    at: Callable[[int], Sequence[int]]
    place: int = 0

    def allows(self, tokens):
        return np.isin(tokens, self.at(self.place))

    def after(self, token):
        return Allowed(self.at, self.place + 1) if token in self.at(self.place) else None

    def forced(self):
        return self.at(self.place) if len(self.at(self.place)) == 1 else ()


@dataclass
class Guesses:
    """A strategy that drafts the paths that a function gives for each place in the answer."""

    paths_at: Callable[[int], Sequence[Sequence[int]]]
    source: str = "draft"

    def propose(self, text, room):
        nodes = {(): Node()}
        for path in self.paths_at(len(text) - len(PROMPT)):
            for depth in range(1, min(len(path), room.depth) + 1):
                if (start := tuple(path[:depth])) not in nodes:
                    nodes[start] = nodes[start[:-1]].add(start[-1], 1, self.source)
        return Draft(nodes[()])


@dataclass
class Run:
    rounds: list[Round]
    drafts: list[list[tuple[int, ...]]]  # The paths guessed in each round after the first.
    decoder: Decoder
    sources: Sources

    @property
    def tokens(self):
        return [token for round in self.rounds for token in round.tokens]

    @property
    def text(self):
        return "".join(span.text for round in self.rounds for span in round.spans)

    @property
    def stats(self):
        return self.decoder.target.stats

    @property
    def outcome(self):
        return self.tokens, self.text, self.rounds[-1].finish_reason


class _Watched:
    """Holds a strategy to the room that it is given."""

    def __init__(self, strategy):
        self.strategy, self.drafts = strategy, []

    def propose(self, text, room):
        draft = self.strategy.propose(text, room)
        paths = [node.path for node in draft.root.descendants()]
        assert len(set(paths)) == len(paths) <= room.guesses
        assert max(map(len, paths), default=0) <= room.depth
        self.drafts.append(paths)
        return draft


def timed(model, stats=None):
    costs = CostTable({width: model.cost(width) for width in model.widths})
    return TimedModel(model, costs, stats or Stats(), lambda: model.busy)


def generate(target, strategy="plain", draft=None, stage=None, *, rule=None, prompt=PROMPT, **options):
    """Run the real loop. `strategy` is a name or an object, and other options are `Settings`."""
    vocabulary, prediction = options.pop("vocabulary", Letters()), options.pop("prediction", ())
    options["strategy"] = strategy if isinstance(strategy, str) else None
    settings, rule, stats = Settings(**options), rule or MatchRule(Sampler()), Stats()
    drafts = [
        model and DraftModel(timed(model, stats), rule, prompt, target.vocabulary_size, name)
        for model, name in ((draft, "draft"), (stage, "stage"))
    ]
    sources, timed_target = (
        Sources(prompt, vocabulary.is_end, *drafts, prediction, rule.sampler.guide),
        timed(target, stats),
    )
    if isinstance(strategy, str):
        strategy = STRATEGY_BUILDERS[strategy](settings, sources, timed_target)
    watched = _Watched(strategy)
    answer = Answer(vocabulary, settings.stop, settings.max_tokens, target.context_limit - len(prompt))
    decoder = Decoder(timed_target, watched, rule, answer, settings.draft_max)
    run = Run(list(decoder.run(prompt)), watched.drafts, decoder, sources)
    assert target.text == [*prompt, *run.tokens[:-1]][: target.length], "the cache holds a rejected token"
    return run
