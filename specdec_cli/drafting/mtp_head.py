"""A target's multi-token prediction head, made to look like a draft model that is never behind."""

from collections.abc import Sequence

import numpy as np

from specdec_cli.decoding.model import COMMITTED, MAX_WIDTH, Logits, known_tokens
from specdec_cli.llama.context import Hidden
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.weights import Weights
from specdec_cli.reporting import Advance


class MtpHead:
    """The head's row at a position takes the token there and the hidden row from the position before.

    For the text, that hidden row is the target's. For a guess it is the head's own, so a pass adds one guess.
    Rows of the text wait in a queue and lead the next step, which saves a pass in each round.
    """

    max_leaves = 1
    replays_on_rejection = False

    def __init__(self, weights: Weights, context_limit: int) -> None:
        self.weights = weights
        self.vocabulary_size = weights.vocabulary.size
        self.context_limit = context_limit
        self.length = 0
        self._model = LlamaModel(weights, context_limit, is_target=False, mtp_head=True)
        self._first_position = 0  # Above zero when the target took the beginning of its prompt from a cache.
        self._queue: list[tuple[int, Hidden]] = []
        self._no_hidden = np.zeros(weights.hidden_width, np.float32)
        self._after_text = self._after_guess = self._no_hidden
        self._open_rows = 0

    def follow(self, start: int, tokens: Sequence[int], hidden: Hidden) -> None:
        """Take rows that the target has accepted."""
        self.commit([])
        if not self._first_position <= start <= self.length or start == 0:
            self._keep(0)
            self._first_position = start
        before = self._after_text if 0 < start == self.length else self._no_hidden
        rows = list(zip(known_tokens(tokens, self.vocabulary_size), [before, *hidden[:-1]], strict=True))
        kept = start - self._first_position
        held = self._model.text[kept : kept + 1] or [token for token, _ in self._queue[kept - self._model.length :][:1]]
        skipped = int(held == [rows[0][0]])  # It is there already, with the hidden row that came before it.
        self._keep(kept + skipped)
        self._queue += rows[skipped:]
        self.length, self._after_text = start + len(tokens), hidden[-1]
        while len(self._queue) >= MAX_WIDTH:
            self._feed_queue(outputs=0)

    def unread(self, prompt: Sequence[int]) -> int:
        return 0

    def prefill(self, prompt: Sequence[int], advance: Advance) -> Logits:
        """The head has followed the target through the prompt. Nobody asks it about the first token."""
        return np.zeros(self.vocabulary_size, np.float32)

    def extend(self, tokens: Sequence[int], parents: Sequence[int], width: int, outputs: int) -> Logits:
        (token,) = tokens
        if self._open_rows:
            logits = self._model.extend([token], [self._open_rows - 2], 1, outputs, self._after_guess[None])
        else:
            self._keep(self.length - self._first_position)
            self._queue.append((token, self._after_text))
            logits = self._feed_queue(outputs)
        self._after_guess = self._model.context.hidden_rows()[-1]
        self._open_rows += 1
        return logits

    def commit(self, path: Sequence[int]) -> None:
        """Guesses are dropped even when they were right: the target's hidden rows replace the head's own."""
        self._model.commit([])
        self._open_rows = 0

    def close(self) -> None:
        self._model.close()

    def _keep(self, rows: int) -> None:
        del self._queue[max(0, rows - self._model.length) :]
        if rows < self._model.length:
            self._model.rewind(rows)

    def _feed_queue(self, outputs: int) -> Logits:
        tokens, hidden = zip(*self._queue[:MAX_WIDTH], strict=True)
        del self._queue[:MAX_WIDTH]
        logits = self._model.extend(tokens, range(COMMITTED, len(tokens) - 1), len(tokens), outputs, np.stack(hidden))
        self._model.commit(range(len(tokens)))
        return logits
