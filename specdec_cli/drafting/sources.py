"""Every source of guesses for one run, kept in step with the text and merged into calibrated guesses."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property

from specdec_cli.decoding.constraint import Guide
from specdec_cli.decoding.tree import History, Node, Path
from specdec_cli.drafting.chances import FIRST_RECORD, Chances, Evidence, Guess
from specdec_cli.drafting.drafter import Drafter
from specdec_cli.drafting.lookup import Lookup, Match
from specdec_cli.drafting.track_record import TrackRecord

AUDITED_TOKENS = 16
AUDIT_READS_AT_MOST = 64


class Sources:
    def __init__(
        self,
        prompt: Sequence[int],
        is_end: Callable[[int], bool],
        draft: Drafter | None = None,
        stage: Drafter | None = None,
        prediction: Sequence[int] = (),
        guide: Guide | None = None,
        record: TrackRecord = FIRST_RECORD,
    ) -> None:
        self.draft = draft
        self.stage = stage
        self.is_end = is_end
        self.chances = Chances(record)
        self._prompt = self._text = prompt
        self._length = len(prompt)
        self._prediction = prediction
        self._guide = guide
        self._evidence: dict[Path, Evidence] = {}
        self._guesses: dict[tuple[Path, bool], list[Guess]] = {}  # This round's, with the draft's view and without.
        self._recent_matches: deque[Match | None] = deque(maxlen=AUDITED_TOKENS + 1)

    @cached_property
    def lookup(self) -> Lookup:
        return Lookup(self._prompt, self._prediction)

    def follow(self, text: Sequence[int], learn: bool) -> None:
        """Take in the text's new tokens. Whether or not a guess was verified, the text shows if it was right."""
        added = tuple(text[self._length :])
        for count, token in enumerate(added if learn else ()):
            match = self.lookup.match(())
            proposal = self.draft.proposals.get(added[:count]) if self.draft else None
            forced = self._evidence.get(added[:count], Evidence()).forced
            self.chances.learn(Evidence(match, proposal and proposal.ranked, forced), token)
            self._recent_matches.append(match)
            self.lookup.add(token)
        self._text, self._length, self._evidence, self._guesses = text, len(text), {}, {}
        for model in filter(None, (self.draft, self.stage)):
            model.follow(text)

    def guesses(self, path: Path, ask_draft: bool = True) -> list[Guess]:
        """What the sources already know; runs no model. An end token is no use as a guess: nothing follows it."""
        proposal = self.draft.proposals.get(path) if self.draft and ask_draft else None
        if (known := self._guesses.get((path, proposal is None))) is not None:
            return known
        constraint = self._guide.at(History(self._text, self._length, path)) if self._guide else None
        if path not in self._evidence:
            forced = self._evidence[path[:-1]].forced if path and path[:-1] in self._evidence else ()
            if len(forced) > 1 and forced[0] == path[-1]:
                forced = forced[1:]
            else:
                forced = constraint.forced() if constraint else ()
            match = self.lookup.match(path)
            if match and self._guide and not self._guide.at(History(self._text, self._length, (*path, match.token))):
                match = None
            self._evidence[path] = Evidence(match, None, forced)
        evidence = self._evidence[path]._replace(ranked=proposal.ranked) if proposal else self._evidence[path]
        guesses = [guess for guess in self.chances.guesses(evidence) if not self.is_end(guess.token)]
        self._guesses[path, proposal is None] = guesses
        return guesses

    def grow(self, node: Node, min_probability: float, max_depth: int, ask_draft: bool = True) -> None:
        """Replace what is below the node with every known guess of at least this path probability."""
        node.children = []
        for token, chance, source in self.guesses(node.path, ask_draft) if len(node.path) < max_depth else ():
            if node.path_probability * chance >= min_probability:
                self.grow(node.add(token, chance, source), min_probability, max_depth, ask_draft)

    def rows_for_audit(self) -> int:
        """How many rows the draft would be fed; none while there is too little new text to judge it by."""
        assert self.draft
        return min(self.draft.unread, AUDIT_READS_AT_MOST) if self.draft.unread > AUDITED_TOKENS else 0

    def audit_draft(self) -> None:
        """Score an idle draft on text that is already written."""
        assert self.draft
        for position, proposal in self.draft.audit(AUDITED_TOKENS, AUDIT_READS_AT_MOST).items():
            match = self._recent_matches[position - self._length]
            self.chances.learn_of_draft(Evidence(match, proposal.ranked), self._text[position])
