"""A small model as a source of guesses. It reads the text only when it is asked, and remembers what it has said."""

from collections.abc import Sequence

from specdec_cli.decoding.acceptance import MatchRule, Proposal
from specdec_cli.decoding.model import COMMITTED, MAX_OPEN_ROWS, Logits, known_tokens
from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.decoding.tree import History, Path
from specdec_cli.drafting.drafter import GUESS_ROOM, Drafter, Drafting, LoadedDraft, OpenModel
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.gguf.pairing import why_not_a_model
from specdec_cli.llama.weights import Weights
from specdec_cli.reporting import Reporter

FOLDED_ROWS = 8  # At most this many unread tokens lead a draft step. More are read first, without logits.


class LoadedDraftModel(LoadedDraft):
    llama_server_type = "draft-simple"

    def __init__(self, weights: Weights, context_limit: int, open_model: OpenModel) -> None:
        is_too_small = 0 < weights.trained_context < context_limit
        self.loaded = open_model(weights, weights.trained_context if is_too_small else context_limit + GUESS_ROOM)
        self.weights, self.fingerprint = weights, self.loaded.fingerprint

    @staticmethod
    def is_its_kind(target: Header, draft: Header) -> bool:
        return True

    @staticmethod
    def why_unfit(target: Header, draft: Header) -> str | None:
        return why_not_a_model(draft)

    def get_ready(self, reporter: Reporter) -> None:
        self.loaded.calibration("draft", reporter)

    def start(self, drafting: Drafting, name: str) -> Drafter:
        timed = self.loaded.start_run("draft", drafting.context)
        return DraftModel(timed, drafting.rule, drafting.prompt, drafting.vocabulary.size, name)

    def close(self) -> None:
        self.loaded.close()


class DraftModel(Drafter):
    can_fall_behind = True

    def __init__(
        self,
        timed: TimedModel,
        rule: MatchRule,
        prompt: Sequence[int],
        target_vocabulary_size: int,
        name: str = "draft",
    ) -> None:
        self.timed = timed
        self.costs, self.max_leaves = timed.costs, timed.model.max_leaves
        self.proposals: dict[Path, Proposal] = {}  # What follows the text and each path.
        self._model = timed.model
        self._rule = rule
        self._name = name
        self._shared_vocabulary = min(target_vocabulary_size, self._model.vocabulary_size)
        # Well under half of a small context, or a window of half of it would have to move with every token.
        self._guess_room = min(GUESS_ROOM, self._model.context_limit // 4)
        self._text = self._prompt = prompt
        self._length = len(prompt)
        self._has_read_prompt = False
        self._skipped = 0  # Tokens of the text that the model's own text lacks.
        self._rows: dict[Path, int] = {}
        self._leading_rows = 0  # The open rows that hold text.

    def follow(self, text: Sequence[int]) -> None:
        """Keep the guesses that came true, and forget the rest."""
        added = tuple(text[self._length :])
        if self._rows:
            came_true = (self._rows.get(added[:count]) for count in range(1, len(added)))
            self.timed.commit([*range(self._leading_rows), *(row for row in came_true if row is not None)])
        self._text, self._length = text, len(text)
        self.proposals, self._rows, self._leading_rows = {}, {}, 0

    @property
    def prefill_seconds(self) -> float:
        return self.timed.prefill_seconds

    @property
    def has_read_prompt(self) -> bool:
        return self._has_read_prompt

    @property
    def unread_after_prompt(self) -> int:
        if self._rows:
            return 0
        if self._has_read_prompt:
            return self._length - self._skipped - self._model.length
        return 0 if self._outgrows_context() else self._length - len(self._prompt)

    @property
    def unread_of_prompt(self) -> int:
        """Those among `unread` that would be read as a prompt is. Under --cache, asking lists the stored prompts."""
        if self._has_read_prompt:
            return 0
        return self._window_size() if self._outgrows_context() else self._model.unread(self._prompt)

    def has_room_for(self, paths: Sequence[Path]) -> bool:
        missing = self.missing_rows(paths)
        if max(map(len, paths)) >= self._guess_room:
            return False
        if len(self._rows) + len(missing) + FOLDED_ROWS > MAX_OPEN_ROWS:
            return False
        parents = {path[:-1] for path in (*self._rows, *missing) if path}
        leaves = sum(path not in parents for path in (*self._rows, *missing))
        return leaves <= self._model.max_leaves

    def read_prompt(self) -> None:
        if not self._has_read_prompt and not self._outgrows_context():
            self.timed.prefill(self._known(self._prompt), f"Reading the prompt ({self._name})")
            self._has_read_prompt = True

    def forecast(self, paths: Sequence[Path]) -> None:
        """Find the proposals after these paths, in one pass if that is wide enough. There must be room for them."""
        missing, widest = self.missing_rows(paths), self.timed.costs.widths[-1]
        leading: Sequence[int] = ()
        if not self._rows:
            leading = self._read_text(leaving=min(FOLDED_ROWS, widest))
            self._leading_rows, self._rows[()] = len(leading), len(leading) - 1
        while leading or missing:
            batch, missing = missing[: widest - len(leading)], missing[widest - len(leading) :]
            for path in batch:
                self._rows[path] = self._leading_rows + len(self._rows) - 1
            tokens = [*leading, *self._known([path[-1] for path in batch])]
            parents = [*range(COMMITTED, len(leading) - 1), *(self._rows[path[:-1]] for path in batch)]
            asked = [(), *batch] if leading else batch
            for path, logits in zip(asked, self._extend(tokens, parents, len(asked)), strict=True):
                self.proposals[path] = self._propose(logits, History(self._text, self._length, path))
            leading = ()

    def audit(self, count: int, read_at_most: int) -> dict[int, Proposal]:
        """What it would have proposed for up to `count` recent tokens, by position. Older unread text is skipped."""
        self._skipped += max(0, self.unread - read_at_most)
        tokens = self._read_text(leaving=min(count + 1, self.timed.costs.widths[-1]))[:-1]
        if not tokens:
            return {}
        self.passes += 1
        _, logits = self.timed.catch_up(tokens, outputs=len(tokens))
        positions = range(self._length - len(tokens), self._length)
        return {at: self._propose(row, History(self._text, at)) for at, row in zip(positions, logits, strict=True)}

    def time_a_pass(self) -> None:
        """Correct the cost table without reading anything."""
        rows = min(2, self.timed.costs.widths[-1])
        self._extend([0] * rows, range(COMMITTED, rows - 1), rows)
        self.timed.commit([])

    def _read_text(self, leaving: int) -> Sequence[int]:
        """Read all but the last few tokens, and return those."""
        self.read_prompt()
        if not self._has_read_prompt or self._outgrows_context():
            self._move_window()
        while len(unread := self._known(self._text[self._skipped + self._model.length : self._length])) > leaving:
            self.passes += 1
            self.timed.catch_up(unread[:-1] if leaving <= FOLDED_ROWS else unread[:-leaving], outputs=0)
        return unread

    def _outgrows_context(self) -> bool:
        return self._length - self._skipped + self._guess_room > self._model.context_limit

    def _window_size(self) -> int:
        return max(2, min(self._length, self._model.context_limit // 2))

    def _move_window(self) -> None:
        """Start again from the latest half of a context, so that this is rare."""
        self.timed.stats.notice(
            f"The {self._name} model saw only the latest text: its context holds {self._model.context_limit:,} tokens."
        )
        self._skipped = self._length - self._window_size()
        self.timed.prefill(
            self._known(self._text[self._skipped : self._length - 1]), f"Reading the text ({self._name})"
        )
        self._has_read_prompt = True

    def _extend(self, tokens: Sequence[int], parents: Sequence[int], outputs: int) -> Logits:
        self.passes += 1
        return self.timed.extend(tokens, parents, outputs)

    def _propose(self, logits: Logits, history: History) -> Proposal:
        return self._rule.propose(logits[: self._shared_vocabulary], history)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return known_tokens(tokens, self._model.vocabulary_size)
