"""A model with another tokenizer as a drafter. It reads the answer as text, and what it writes is cut into the
target's tokens.

The two tokenizers cut differently, so it deals with two unfinished tokens. The draft's last token may be the beginning
of a longer one, which it is then allowed to choose. And the target's next token is known only when the draft has
written past its end, so the draft runs one token ahead.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from specdec_cli.decoding import noise
from specdec_cli.decoding.acceptance import MatchRule, Proposal
from specdec_cli.decoding.sampler import Sampler
from specdec_cli.decoding.tree import Distribution, History, Path
from specdec_cli.drafting.draft_model import DraftModel, LoadedDraftModel
from specdec_cli.drafting.drafter import GUESS_ROOM, Drafter, Drafting, OpenModel
from specdec_cli.drafting.respelling import Speller
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.gguf.pairing import why_not_a_draft, why_not_a_model
from specdec_cli.llama.weights import Weights
from specdec_cli.text.chat_template import ChatTemplate
from specdec_cli.text.markers import FAMILIES

HELD_TOKENS = 2  # The draft's newest, which later text may cut differently.
MAX_DEPTH = 16
MAX_STEPS = 6  # For one of the target's tokens.
NO_CHANCE = 1e-3
_CLOSING_MARKERS = [family.closing.encode() for family in FAMILIES]  # One token for a target, and several for a draft.


class LoadedTextDraft(LoadedDraftModel):
    def __init__(self, weights: Weights, context_limit: int, open_model: OpenModel) -> None:
        # It may need more tokens than the target for the same text, and keeps a window if it runs out.
        super().__init__(weights, 2 * context_limit, open_model)
        self._speller = Speller(weights.vocabulary)
        self._target_speller: Speller | None = None
        source = weights.header.metadata.get("tokenizer.chat_template")
        self._template = ChatTemplate(weights.vocabulary, source, "the draft", {}) if isinstance(source, str) else None

    @staticmethod
    def is_its_kind(target: Header, draft: Header) -> bool:
        return why_not_a_draft(target, draft) is not None

    @staticmethod
    def why_unfit(target: Header, draft: Header) -> str | None:
        return why_not_a_model(draft)

    def start(self, drafting: Drafting, name: str) -> Drafter:
        self._target_speller = self._target_speller or Speller(drafting.vocabulary)
        timed, prompt = self.loaded.start_run("draft", drafting.context), self._prompt(drafting)
        # A draft model always has the newest token left to read.
        model = DraftModel(timed, MatchRule(Sampler()), prompt[:-1] or prompt, self.weights.vocabulary.size, name)
        model.follow(prompt := prompt if prompt[:-1] else prompt * 2)
        return TextDrafter(model, prompt, self._speller, self._target_speller, drafting)

    def _prompt(self, drafting: Drafting) -> list[int]:
        """In its own template, or failing that as the text of the target's."""
        if self._template and drafting.messages:
            with suppress(SpecdecError):
                return self._template.tokenize(drafting.messages)
        text = b"".join(map(drafting.vocabulary.piece, drafting.prompt))
        return self.weights.vocabulary.with_bos(self._speller.tokens(text)) or [0]


class _Choice(NamedTuple):
    """One of the draft's candidates for its next token."""

    token: int
    text: bytes  # Beyond what is known. Empty for the end of the answer.
    probability: float


class _Writing(NamedTuple):
    """What the draft has written after one path of the target's tokens."""

    path: Path  # The draft's own tokens after its text.
    ahead: tuple[_Choice, ...] = ()  # The end of that path, which no token of the target's has used yet.
    others: Sequence[_Choice] = ()  # What it could have written in place of the last of those.


class TextDrafter(Drafter):
    def __init__(self, model: DraftModel, prompt: Sequence[int], own: Speller, target: Speller, drafting: Drafting):
        self.costs = model.costs
        self.proposals = {}
        self._model = model
        self._own, self._target = own, target
        self._sampler = drafting.rule.sampler
        self._text, self._length = drafting.prompt, len(drafting.prompt)
        self._own_text = list(prompt)
        self._tail = b""  # The answer's bytes after its own text.
        self._writings: dict[Path, _Writing] = {}

    @property
    def prefill_seconds(self) -> float:
        return self._model.prefill_seconds

    @property
    def has_read_prompt(self) -> bool:
        return self._model.has_read_prompt

    @property
    def unread_of_prompt(self) -> int:
        return self._model.unread_of_prompt

    @property
    def unread_after_prompt(self) -> int:
        return self._model.unread_after_prompt

    def read_prompt(self) -> None:
        self._model.read_prompt()

    def time_a_pass(self) -> None:
        if not self._model.proposals:  # Or it would lose the rows that are open.
            self._model.time_a_pass()

    def follow(self, text: Sequence[int]) -> None:
        self._tail += self._spelled(text[self._length :])
        self._text, self._length, self.proposals, self._writings = text, len(text), {}, {}
        tokens = self._own.tokens(self._tail)
        pieces = list(map(self._own.vocabulary.piece, tokens))
        # The cut is at the start of a character, and at the very end if the draft cannot spell all of the tail.
        is_whole = b"".join(pieces) == self._tail
        cuts = (cut for cut in range(len(tokens) - HELD_TOKENS, 0, -1) if not 0x80 <= pieces[cut][0] < 0xC0)
        cut = next(cuts, 0) if is_whole and all(pieces) else len(tokens)
        self._tail = b"".join(pieces[cut:])
        if cut:
            self._own_text += tokens[:cut]
            self._model.follow(self._own_text)

    def has_room_for(self, paths: Sequence[Path]) -> bool:
        return max(map(len, paths)) < min(MAX_DEPTH, GUESS_ROOM)

    def forecast(self, paths: Sequence[Path]) -> None:
        for path in [()] * (() not in self.proposals) + self.missing_rows(paths):
            ranked = self._allowed(self._next_tokens(path), path) or {max(0, self._target.vocabulary.eos): NO_CHANCE}
            tokens, probabilities = list(ranked), list(ranked.values())
            self.proposals[path] = Proposal(
                Distribution(np.array(tokens), np.array(probabilities)), tokens[0], probabilities[0]
            )
        self.passes = self._model.passes

    def _next_tokens(self, path: Path) -> dict[int, float]:
        """The target's, best first."""
        writing = self._writings.get(path) or self._resume(path)
        others = writing.others if len(writing.ahead) == 1 else ()
        for _ in range(MAX_STEPS):
            ahead = b"".join(choice.text for choice in writing.ahead)
            if self._ends_a_token(ahead) or (writing.ahead and not writing.ahead[-1].text):
                break
            position = self._length + len(path) + len(self._target.tokens(ahead))
            if not (choices := self._choices(writing.path, position)):
                break
            others = others if writing.ahead else choices[1:]
            writing = _Writing((*writing.path, choices[0].token), (*writing.ahead, choices[0]), choices[1:])
        ahead = b"".join(choice.text for choice in writing.ahead)
        if not writing.ahead or (token := self._target_token(ahead)) is None:
            return {}
        left, probability, unused = len(self._target.vocabulary.piece(token)), 1.0, []
        for choice in writing.ahead:
            if left > 0 or not ahead:
                probability *= choice.probability
                choice, left = _Choice(choice.token, choice.text[left:], 1.0), left - len(choice.text)
                unused += [choice] * bool(choice.text)
            else:
                unused.append(choice)
        is_aligned = unused[-1:] == list(writing.ahead[-1:])
        self._writings[(*path, token)] = _Writing(writing.path, tuple(unused), writing.others if is_aligned else ())
        ranked = {token: probability}
        for choice in others:
            if (other := self._target_token(choice.text)) is not None:
                ranked[other] = ranked.get(other, 0) + choice.probability
        return ranked

    def _resume(self, path: Path) -> _Writing:
        """After text that the draft did not write itself. Its last token may be the beginning of a longer one."""
        own_path = tuple(self._own.tokens(self._tail + self._spelled(path)))
        if not own_path or not self._ask(own_path):
            return _Writing(own_path)
        piece, ranked = self._own.vocabulary.piece(own_path[-1]), self._model.proposals[own_path[:-1]].ranked
        last = self._spelled(path[-1:] or self._text[self._length - 1 : self._length])
        fitting = []
        for token, probability in zip(ranked.tokens.tolist(), ranked.probs.tolist(), strict=True):
            longer = self._own.vocabulary.piece(token)
            rest = longer.removeprefix(piece)
            # The target has ended a token here, so it will not go on with what it would have joined to that token.
            if longer.startswith(piece) and (not rest or self._first_piece(last + rest) == last):
                fitting.append(_Choice(token, rest, probability))
        if not fitting or not fitting[0].text:
            return _Writing(own_path)
        total = sum(choice.probability for choice in fitting)
        best, *others = (choice._replace(probability=choice.probability / total) for choice in fitting)
        return _Writing((*own_path[:-1], best.token), (best,), [choice for choice in others if choice.text])

    def _choices(self, own_path: Path, position: int) -> list[_Choice]:
        """Best first. When sampling, each gets the noise that the target will give to its token for the same bytes."""
        if not self._ask(own_path):
            return []
        tokens, probabilities = self._model.proposals[own_path].ranked
        texts = list(map(self._own.vocabulary.piece, tokens.tolist()))
        if temp := self._sampler.temp:
            keys = np.array([self._target_token(text) or 0 for text in texts])
            scores = np.log(probabilities) + temp * noise.gumbel(self._sampler.seed, "text", position, keys)
            # What the filters would drop keeps its mass, below the winner.
            is_kept = probabilities >= self._sampler.min_p * probabilities[0]
            scores = np.where(is_kept, scores, np.minimum(np.log(probabilities), scores[is_kept].max() - 0.01))
            probabilities = np.exp(scores) / (np.exp(scores).sum() + max(0.0, 1 - probabilities.sum()))
        choices = map(_Choice, tokens.tolist(), texts, probabilities.tolist(), strict=False)
        return sorted(choices, key=lambda choice: -choice.probability)

    def _ask(self, own_path: Path) -> bool:
        if own_path not in self._model.proposals and self._model.has_room_for([own_path]):
            self._model.forecast([own_path])
        return own_path in self._model.proposals

    def _allowed(self, ranked: dict[int, float], path: Path) -> dict[int, float]:
        guide = self._sampler.guide
        if not guide or not (constraint := guide.at(History(self._text, self._length, path))):
            return ranked
        if forced := constraint.forced():
            return {forced[0]: 1 - NO_CHANCE}
        allowed = constraint.allows(np.array(list(ranked), np.intp))
        return {token: probability for (token, probability), fits in zip(ranked.items(), allowed, strict=True) if fits}

    def _ends_a_token(self, ahead: bytes) -> bool:
        is_half_a_character = ahead.decode(errors="replace")[-1:] == "\ufffd" and len(ahead) < 4
        may_be_a_marker = len(ahead) > 1 and any(
            marker.startswith(ahead) and marker != ahead for marker in _CLOSING_MARKERS
        )
        return bool(ahead) and self._first_piece(ahead) != ahead and not (is_half_a_character or may_be_a_marker)

    def _target_token(self, text: bytes) -> int | None:
        return self._target.first_token(text) if text else max(0, self._target.vocabulary.eos)

    def _first_piece(self, text: bytes) -> bytes:
        token = self._target.first_token(text)
        return b"" if token is None else self._target.vocabulary.piece(token)

    def _spelled(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._target.vocabulary.piece, tokens))
