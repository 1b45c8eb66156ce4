"""Finds the beginning of a prompt that a model need not read again: in its own cache, in memory, or on disk."""

from collections.abc import Sequence

import numpy as np

from specdec_cli.llama.cache.prompt_files import Entry, PromptCache
from specdec_cli.llama.cache.prompt_memory import Kept, PromptMemory
from specdec_cli.llama.context import State
from specdec_cli.llama.model import FIRST_ANSWER_ROOM, PROMPT_BLOCK, LlamaModel

MAX_CHECKPOINTS = 2
MIN_USED_SHARE = 1 / 16  # Of a stored state. For less, the time and the memory to load it all are not worth it.
MIN_NEW_SHARE = 1 / 8  # Writing a whole state again costs more than reading fewer new tokens than this.
MIN_SET_ASIDE = 32  # Tokens. A conversation's next prompt may differ from the last in about this many at its end.


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(np.asarray(first[:shorter]) != np.asarray(second[:shorter]))
    return int(differences[0]) if len(differences) else shorter


class Prefixes:
    """Reuse stops at a boundary, from which the logits equal those of a fresh start. On our kernels, any token is one.

    Full attention can be cut back to any boundary. A window or a recurrent state needs a checkpoint there, so one is
    taken at the last boundary of each prompt, and one where it parts from earlier prompts.
    """

    def __init__(
        self,
        model: LlamaModel,
        disk: PromptCache | None = None,
        memory: PromptMemory | None = None,
        conversation: bool = False,
    ) -> None:
        """A conversation always keeps its answers: it must equal itself under every strategy, not a fresh start."""
        self._model = model
        self._disk = disk
        self._memory = memory
        self._is_conversation = conversation
        self._prompt: Sequence[int] = ()
        self._checkpoints: dict[int, State] = {}  # By how much of the latest prompt they hold.
        self._marks: set[int] = set()  # Where the prompt now being read is worth keeping.
        self._stored = 0  # How much of it a stored state already has.

    def reusable(self, prompt: Sequence[int]) -> int:
        return max(self._in_cache(prompt), *(length for length, _ in self._stored_states(prompt)), 0)

    def resume(self, prompt: Sequence[int]) -> None:
        """Leave the model holding as much of the prompt as can be had without a pass."""
        model, stored = self._model, self._stored_states(prompt)
        earlier = [self._prompt, *(entry.tokens for _, entry in stored)]
        parting = max(self._boundary(prompt, common_length(prompt, tokens)) for tokens in earlier)
        end = len(prompt) if model.resumes_anywhere else self._boundary(prompt, len(prompt))
        self._marks = {end} | (set() if model.can_trim else {parting})
        held = self._in_cache(prompt)
        if model.can_trim and common_length(prompt, self._prompt) + MIN_SET_ASIDE < len(self._prompt):
            self._set_aside()
        self._go_back_to(held)
        self._prompt, self._stored = list(prompt), 0
        for length, entry in stored:
            if length and (length <= model.length or self._load(entry, length)):
                self._stored = length
                break
        self.passed()

    def passed(self) -> None:
        """The model has just reached the end of a pass over the prompt."""
        model = self._model
        if not model.length or model.length not in self._marks:
            return
        if not model.can_trim and model.length not in self._checkpoints:
            for length in sorted(self._checkpoints, reverse=True)[MAX_CHECKPOINTS - 1 :]:
                del self._checkpoints[length]
            self._checkpoints[model.length] = model.context.save(recurrent_part_only=True)
        if model.length - self._stored >= MIN_NEW_SHARE * model.length:
            if self._disk:
                self._disk.store(model.text, model.context.state_bytes, model.context.save_file, model.can_trim)
            if not model.can_trim:  # It cannot be cut back to here later.
                self._keep_in_memory()
            self._stored = model.length

    @property
    def _keeps_answers(self) -> bool:
        return self._model.resumes_anywhere or (self._is_conversation and self._model.can_trim)

    def _boundary(self, prompt: Sequence[int], length: int) -> int:
        """The last one within `length`. One token at least is left to read, for its logits."""
        if self._model.weights.window % PROMPT_BLOCK:
            return 0  # A restored window would not line up with attention's tiles, and would round differently.
        step = 1 if self._keeps_answers else self._model.prompt_step
        return min(length, len(prompt) - 1, self._model.plan.reuse_limit or length) // step * step

    def _in_cache(self, prompt: Sequence[int]) -> int:
        held = common_length(prompt, self._model.text)
        if not self._keeps_answers:  # On llama.cpp's kernels, a prompt's last pass rounds in a way of its own.
            held = min(held, max(0, len(self._prompt) - 1))
        boundary = self._boundary(prompt, held)
        if self._model.can_trim:
            return boundary
        return max((length for length in self._checkpoints if length <= boundary), default=0)

    def _stored_states(self, prompt: Sequence[int]) -> list[tuple[int, Entry | Kept]]:
        """Each with the number of tokens that it would save, best first."""
        entries: list[Entry | Kept] = [*(self._memory.entries(self) if self._memory else ())]
        found = []
        for entry in (*entries, *(self._disk.entries() if self._disk else ())):
            length = self._boundary(prompt, common_length(prompt, entry.tokens))
            least = len(entry.tokens) * (MIN_USED_SHARE if self._model.can_trim else 1)
            found.append((length if length >= least else 0, entry))
        return sorted(found, key=lambda option: (-option[0], len(option[1].tokens)))

    def _set_aside(self) -> None:
        """Another conversation is about to take the cache."""
        if self._memory and (length := self._in_cache([*self._model.text, 0])):
            self._model.rewind(length)
            self._keep_in_memory()

    def _keep_in_memory(self) -> None:
        model = self._model
        if not self._memory:
            return
        for kept in self._memory.entries(self) if model.can_trim else ():
            if common_length(kept.tokens, model.text) + MIN_SET_ASIDE >= len(kept.tokens):
                self._memory.remove(kept)
        if self._memory.make_room(model.context.state_bytes):
            self._memory.add(Kept(self, list(model.text), model.context.save()))

    def _go_back_to(self, length: int) -> None:
        model = self._model
        self._checkpoints = {held: state for held, state in self._checkpoints.items() if held <= length}
        if not model.text:
            return
        if not length:
            model.restore([], None)
            return
        # New rows would fill the gaps between an answer's cells, out of order.
        must_close_gaps = length > len(self._prompt) and model.has_gaps
        if not model.can_trim:
            model.rewind(model.length)  # Empties the other sequences, whose cells the checkpoint may need.
            model.context.restore(self._checkpoints[length], recurrent_part_only=True)
        model.rewind(length)
        if must_close_gaps:
            model.restore(model.text, model.context.save())

    def _load(self, entry: Entry | Kept, length: int) -> bool:
        if isinstance(entry, Entry) and not (self._disk and self._disk.is_whole(entry)):
            return False
        model, self._checkpoints = self._model, {}
        if model.text:
            model.restore([], None)
        model.reserve(max(len(entry.tokens), len(self._prompt) + FIRST_ANSWER_ROOM))
        if isinstance(entry, Kept):
            assert self._memory
            model.context.restore(entry.state)
            self._memory.remove(entry)
            # If the prompt carries it on, it is stored again when another conversation comes.
            if (not model.can_trim or length + MIN_SET_ASIDE < len(entry.tokens)) and self._memory.make_room(
                entry.state.nbytes
            ):
                self._memory.add(entry)
        elif not model.context.restore_file(entry.path):
            model.restore([], None)
            return False
        model.adopt(entry.tokens)
        model.rewind(length)
        return True
