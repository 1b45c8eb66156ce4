"""Finds the beginning of a prompt that a model need not read again: in its own cache, or on disk."""

from collections.abc import Sequence

import numpy as np

from specdec_cli.llama.cache.prompt_files import Entry, PromptCache
from specdec_cli.llama.context import State
from specdec_cli.llama.model import FIRST_ANSWER_ROOM, PROMPT_BLOCK, LlamaModel

MAX_CHECKPOINTS = 2
MIN_USED_SHARE = 1 / 16  # Of a stored state. For less, the time and the memory to load it all are not worth it.
MIN_NEW_SHARE = 1 / 8  # Writing a whole state again costs more than reading fewer new tokens than this.


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(np.asarray(first[:shorter]) != np.asarray(second[:shorter]))
    return int(differences[0]) if len(differences) else shorter


class Prefixes:
    """Reuse stops at a boundary, from which the logits equal those of a fresh start. On our kernels, any token is one.

    Full attention can be cut back to any boundary. A window or a recurrent state needs a checkpoint there, so one is
    taken at the last boundary of each prompt, and one where it parts from earlier prompts.
    """

    def __init__(self, model: LlamaModel, disk: PromptCache | None = None, conversation: bool = False) -> None:
        """A conversation keeps its answers too: it must equal itself under every strategy, not a fresh start."""
        self.limit = model.context_limit  # No more tokens than this are reused.
        self._model = model
        self._disk = disk
        self._keeps_answers = conversation and model.can_trim
        self._prompt: Sequence[int] = ()
        self._checkpoints: dict[int, State] = {}  # By how much of the latest prompt they hold.
        self._marks: set[int] = set()  # Where the prompt now being read is worth keeping.
        self._stored = 0  # How much of it the disk already has.

    def reusable(self, prompt: Sequence[int]) -> int:
        return max(self._in_memory(prompt), *(length for length, _ in self._on_disk(prompt)), 0)

    def resume(self, prompt: Sequence[int]) -> None:
        """Leave the model holding as much of the prompt as can be had without a pass."""
        model, on_disk = self._model, self._on_disk(prompt)
        earlier = [self._prompt, *(entry.tokens for _, entry in on_disk)]
        parting = max(self._boundary(prompt, common_length(prompt, tokens)) for tokens in earlier)
        end = len(prompt) if model.resumes_anywhere else self._boundary(prompt, len(prompt))
        self._marks = {end} | (set() if model.can_trim else {parting})
        self._go_back_to(self._in_memory(prompt))
        self._prompt, self._stored = list(prompt), 0
        for length, entry in on_disk:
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
        if self._disk and model.length - self._stored >= MIN_NEW_SHARE * model.length:
            self._disk.store(model.text, model.context.state_bytes, model.context.save_file, model.can_trim)
            self._stored = model.length

    def _boundary(self, prompt: Sequence[int], length: int) -> int:
        """The last one within `length`. One token at least is left to read, for its logits."""
        if self._model.weights.window % PROMPT_BLOCK:
            return 0  # A restored window would not line up with attention's tiles, and would round differently.
        step = self._model.prompt_step
        return min(length, len(prompt) - 1, self.limit) // step * step

    def _in_memory(self, prompt: Sequence[int]) -> int:
        held = common_length(prompt, self._model.text)
        if self._keeps_answers:
            return min(held, len(prompt) - 1)
        # On llama.cpp's kernels, a prompt's last pass rounds in a way of its own.
        in_whole_passes = len(self._prompt) - (not self._model.resumes_anywhere)
        boundary = self._boundary(prompt, min(held, in_whole_passes)) if self._prompt else 0
        if self._model.can_trim:
            return boundary
        return max((length for length in self._checkpoints if length <= boundary), default=0)

    def _on_disk(self, prompt: Sequence[int]) -> list[tuple[int, Entry]]:
        """Each entry with the number of tokens that it would save, best first."""
        found = []
        for entry in self._disk.entries() if self._disk else ():
            length = self._boundary(prompt, common_length(prompt, entry.tokens))
            least = len(entry.tokens) * (MIN_USED_SHARE if self._model.can_trim else 1)
            found.append((length if length >= least else 0, entry))
        return sorted(found, key=lambda option: (-option[0], len(option[1].tokens)))

    def _go_back_to(self, length: int) -> None:
        model = self._model
        self._checkpoints = {held: state for held, state in self._checkpoints.items() if held <= length}
        if not model.text:
            return
        if not length:
            model.restore([], None)
            return
        # New rows would fill the gaps between the text's cells, out of order.
        must_close_gaps = self._keeps_answers and model.has_gaps
        if not model.can_trim:
            model.rewind(model.length)  # Empties the other sequences, whose cells the checkpoint may need.
            model.context.restore(self._checkpoints[length], recurrent_part_only=True)
        model.rewind(length)
        if must_close_gaps:
            model.restore(model.text, model.context.save())

    def _load(self, entry: Entry, length: int) -> bool:
        assert self._disk
        if not self._disk.is_whole(entry):
            return False
        model, self._checkpoints = self._model, {}
        if model.text:
            model.restore([], None)
        model.reserve(max(len(entry.tokens), len(self._prompt) + FIRST_ANSWER_ROOM))
        if not model.context.restore_file(entry.path):
            model.restore([], None)
            return False
        model.adopt(entry.tokens)
        model.rewind(length)
        return True
