"""A llama.cpp model as the loop sees it: prompts, padded passes over a tree, and a context that grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np

from specdec_cli.decoding.model import MAX_OPEN_ROWS, MAX_WIDTH, Logits
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.cache.rollback import BRANCH_SEQUENCES, MAX_PARKED_CELLS, AttentionCache, Cache, RecurrentCache
from specdec_cli.llama.context import Context, ContextShape, Hidden, State
from specdec_cli.llama.gguf.heads import MTP_ARCHITECTURES
from specdec_cli.llama.library import is_out_of_memory
from specdec_cli.llama.weights import Weights
from specdec_cli.reporting import Advance

# On llama.cpp's CPU kernels, a dense model gives the same logits for any split of a prompt into multiples of this.
PROMPT_BLOCK = 64
CPU_PROMPT_ROWS = 128  # Wider is no faster there, and would keep Ctrl-C waiting.
GPU_PROMPT_ROWS = 512
SNAPSHOTS = 7  # Each costs one more copy of the recurrent state.
SPARE_CELLS = MAX_OPEN_ROWS + MAX_PARKED_CELLS  # Beyond the text.
FIRST_ANSWER_ROOM = 256  # Tokens before the context first grows.

# Is told of text as it is accepted: its first position, its tokens and their hidden rows.
Follower = Callable[[int, Sequence[int], Hidden], None]


class PromptReuse(Protocol):
    def reusable(self, prompt: Sequence[int]) -> int: ...

    def resume(self, prompt: Sequence[int]) -> None:
        """Leave the model holding as much of the prompt as can be had without a pass."""

    def passed(self) -> None:
        """The model has just reached the end of a pass over the prompt."""


@dataclass(frozen=True)
class RunPlan:
    """All that a model is told about a run."""

    by_head: bool = False  # These two are as the probe found them.
    covered: bool = False
    reuse: PromptReuse | None = None  # Without it, every prompt is read whole.
    reuse_limit: int | None = None
    follower: Follower | None = None


class LlamaModel:
    def __init__(self, weights: Weights, context_limit: int, *, is_target: bool, mtp_head: bool = False) -> None:
        self.weights = weights
        self.vocabulary_size = weights.vocabulary.size
        self.context_limit = context_limit
        self.is_target = is_target
        self.is_recurrent = weights.is_recurrent and not mtp_head  # A hybrid's head has attention alone.
        self.max_leaves = 1 if self.is_recurrent else BRANCH_SEQUENCES
        self.on_gpu = weights.placement.offload.uses_gpu
        self.text: list[int] = []  # The committed tokens.
        self.reused = 0  # The tokens of the latest prompt that needed no pass.
        self.plan = RunPlan()
        self._shape = ContextShape(
            cells=0,
            batch_rows=GPU_PROMPT_ROWS if self.on_gpu else CPU_PROMPT_ROWS,
            sequences=1 if self.is_recurrent else BRANCH_SEQUENCES + 1,
            # Snapshots cover only the latest pass, and only a target commits after each.
            snapshots=SNAPSHOTS if self.is_recurrent and is_target else 0,
            mtp_head=mtp_head,
        )
        self._context: Context | None = None
        self._cache: Cache
        self._open_tokens: list[int] = []
        self._open_hidden: list[Hidden] = []
        self._followed = 0  # Beyond `length` after a rollback that gave accepted tokens back.

    @property
    def context(self) -> Context:
        if self._context is None:
            self.reserve(0)
        assert self._context is not None
        return self._context

    @property
    def length(self) -> int:
        return len(self.text)

    @property
    def max_width(self) -> int:
        return self.context.snapshots + 1 if self.context.snapshots else MAX_WIDTH

    @property
    def replays_on_rejection(self) -> bool:
        return self.is_recurrent and not self.context.snapshots

    @property
    def has_gaps(self) -> bool:
        return bool(self.text) and self._cache.has_gaps

    @property
    def can_trim(self) -> bool:
        """Whether every beginning of the text can be had by cutting off the rest, in a restored state too."""
        return not self.is_recurrent and not self.weights.window

    @property
    def resumes_anywhere(self) -> bool:
        return self.plan.covered and self.can_trim

    @property
    def prompt_step(self) -> int:
        """A prompt read on from a multiple of this gives the same logits as one read whole."""
        if self.resumes_anywhere:
            return 1
        splits_freely = self.can_trim and not self.on_gpu and not self.weights.header.count("expert_count")
        return PROMPT_BLOCK if splits_freely else self._shape.batch_rows

    @property
    def cache_has_spilled(self) -> bool:
        return self._context is not None and not self._context.shape.cache_on_gpu

    def reserve(self, tokens: int) -> None:
        """Make room for a text of this length. The committed text moves over unchanged, without a pass.

        A cache that outgrows the GPU moves to main memory, and comes back for a much shorter text.
        """
        tokens, gpu_tokens = min(tokens, self.context_limit), self.weights.gpu_tokens
        has_room = self._context is not None and tokens + SPARE_CELLS <= self._context.cells
        if has_room and not (self.cache_has_spilled and 2 * max(tokens, self.length) <= gpu_tokens):
            return
        text = self.text
        state = self.context.save() if text else None
        self.close()  # First, so that the two caches never take memory at once.
        room = min(max(tokens, len(text) * 3 // 2), self.context_limit)
        if self.on_gpu and tokens <= gpu_tokens:
            try:
                self._context = Context(self.weights, self._shape._replace(cells=min(room, gpu_tokens) + SPARE_CELLS))
            except SpecdecError as error:  # Another program may have taken the memory since the model was placed.
                if not is_out_of_memory(str(error)):
                    raise
                self.weights.gpu_tokens = tokens - 1
        shape = self._shape._replace(cells=room + SPARE_CELLS, cache_on_gpu=not self.on_gpu)
        self._context = self._context or Context(self.weights, shape)
        self.restore(text, state)

    def restore(self, text: Sequence[int], state: State | None) -> None:
        """Hold `text`, of which `state` is the saved cache, in consecutive cells."""
        self.context.clear()
        if state is not None:
            self.context.restore(state)
        self.adopt(text)

    def adopt(self, text: Sequence[int]) -> None:
        """Take sequence 0 of the context to hold `text`, and the others to be empty."""
        self.text, self._open_tokens, self._open_hidden = list(text), [], []
        if self.is_recurrent:
            self._cache = RecurrentCache(self.context, len(text))
        else:
            self._cache = AttentionCache(self.context, len(text), self.on_gpu, self.is_target)

    def rewind(self, length: int) -> None:
        """Keep a beginning of the text. A recurrent state must already stand at that length."""
        for sequence in range(self._shape.sequences):
            self.context.cut(sequence, 0 if sequence else length)
        self.adopt(self.text[:length])

    def unread(self, prompt: Sequence[int]) -> int:
        return len(prompt) - (self.plan.reuse.reusable(prompt) if self.plan.reuse else 0)

    def prefill(self, prompt: Sequence[int], advance: Advance) -> Logits:
        if self.plan.reuse:
            self.plan.reuse.resume(prompt)
        elif self._context is not None:
            self.restore([], None)
        self.reserve(len(prompt) + FIRST_ANSWER_ROOM)
        self.reused = self.length
        advance(self.length)
        for start, end in pairwise(self._pass_boundaries(len(prompt))):
            outputs = int(end == len(prompt))
            if outputs and not self.plan.covered and self.weights.header.architecture in MTP_ARCHITECTURES:
                # An MTP head needs every row of the last layer, which changes the rounding.
                # Do the same without a head, so that the text is the same.
                outputs = end - start
            logits = self._decode(prompt[start:end], range(start, end), outputs)
            self.text += prompt[start:end]
            self._cache.length = end
            if self.plan.follower:
                self._tell_follower(start, prompt[start:end], self.context.hidden_rows())
            if self.plan.reuse:
                self.plan.reuse.passed()
            advance(end - start)
        row: Logits = logits[-1]
        if not np.isfinite(row.max()):
            raise SpecdecError(f"{self.weights.header.path} is damaged: its logits are not numbers. Download it again.")
        return row

    def extend(
        self, tokens: Sequence[int], parents: Sequence[int], width: int, outputs: int, hidden: Hidden | None = None
    ) -> Logits:
        if not self._open_tokens:
            self.reserve(self.length)
        # Padding is a chain of guesses below the last row that nobody accepts. It has logits, as guesses do,
        # because the output layer picks its kernel by the number of rows that want them.
        padding, last_row = width - len(tokens), len(self._open_tokens) + len(tokens) - 1
        padded = [*tokens, *[tokens[-1]] * padding]
        self._open_tokens += padded
        assert len(self._open_tokens) <= MAX_OPEN_ROWS
        positions, sequences = self._cache.open([*parents, *range(last_row, last_row + padding)])
        wanted = width if self.on_gpu and outputs else outputs + padding  # Passes of one width then share a graph.
        logits = self._decode(padded, positions, wanted, sequences, hidden)[wanted - padding - outputs :]
        if padding and not self.is_target and isinstance(self._cache, AttentionCache):  # Its tree goes on growing.
            self._cache.drop_padding(padding)
            del self._open_tokens[-padding:]
        if self.plan.follower:
            self._open_hidden.append(self.context.hidden_rows())
        return logits[:outputs]

    def commit(self, path: Sequence[int]) -> None:
        if not self._open_tokens:
            return
        start, tokens = self.length, [self._open_tokens[row] for row in path]
        self._cache.commit(path)
        self.text += tokens[: self._cache.length - start]
        if self.plan.follower and (new_rows := list(path[self._followed - start :])):
            self._tell_follower(self._followed, tokens[-len(new_rows) :], np.concatenate(self._open_hidden)[new_rows])
        self._open_tokens, self._open_hidden = [], []

    def start(self, plan: RunPlan) -> None:
        """First closes whatever tree an earlier run left open. A recurrent state cannot drop it, so there it stays."""
        self.plan = replace(self.plan, follower=None)
        self.commit(range(len(self._open_tokens)) if self.is_recurrent else [])
        self.plan = plan

    def close(self) -> None:
        context, self._context, self.text, self._open_tokens = self._context, None, [], []
        if context is not None:  # Forgotten first, or a Ctrl-C here would have it freed twice.
            context.close()

    def _tell_follower(self, start: int, tokens: Sequence[int], hidden: Hidden) -> None:
        assert self.plan.follower
        self.plan.follower(start, tokens, hidden)
        self._followed = start + len(tokens)

    def _pass_boundaries(self, prompt_length: int) -> list[int]:
        """Passes of nearly equal widths. Where the split matters: whole blocks, and then the rest in one pass."""
        if self.resumes_anywhere:
            unread = prompt_length - self.length
            passes = -(-unread // self._shape.batch_rows)
            return [self.length + unread * done // passes for done in range(passes + 1)]
        last_pass = PROMPT_BLOCK * ((prompt_length - 1) // PROMPT_BLOCK)
        boundaries = [*range(0, last_pass, self._shape.batch_rows), last_pass, prompt_length]
        return [self.length, *(boundary for boundary in boundaries if boundary > self.length)]

    def _decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        outputs: int,
        sequences: list[list[int]] | None = None,
        hidden: Hidden | None = None,
    ) -> Logits:
        context = self.context
        context.keep_hidden_rows(self.plan.follower is not None or self._shape.mtp_head)
        try:
            return context.decode(tokens, positions, outputs, sequences, hidden, self.plan.by_head)
        except Exception:
            self.close()  # A failed pass may leave half its work in the cache, and other prompts may follow.
            raise
