"""A grammar in llguidance's Lark as a Constraint."""

import codecs
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from specdec_cli.decoding.constraint import Constraint
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.vocabulary import Vocabulary

MAX_FORCED_BYTES = 128
MAX_NESTING = 1500  # Rules and groups. llguidance compiles them recursively, and overflows its stack at a few thousand.

_MAX_PENDING = 8
_MASK_FROM = 512  # Fewer tokens than this are quicker to try one by one.
_COMMON_BYTES = b'ae01 \n",.'  # Where the model has a choice, two of these are nearly always among it.
_SPECIAL = b"\xff"  # Marks a token that matches no text.
# Otherwise a mask would allow only the tokenizer's own spelling of forced text, and disagree with validate_tokens.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# The defaults suit a server that masks for many users at once.
_LIMITS = LLParserLimits(
    max_items_in_row=100_000,
    initial_lexer_fuel=100_000_000,
    step_lexer_fuel=100_000_000,
    step_max_items=100_000_000,
    max_grammar_size=2_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


class GrammarTokenizer:
    """A vocabulary as llguidance needs it. It is slow to make, and serves any number of grammars."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        pieces = vocabulary.pieces()
        self.ends = [token for token in range(vocabulary.size) if vocabulary.is_end(token)]
        self.single_bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self.size = len(pieces)
        for token in {*self.ends, *(token for token, piece in enumerate(pieces) if not piece)}:
            pieces[token] = _SPECIAL + (vocabulary.spelling(token).encode() or b"?")
        # llguidance gets an end token of its own, as a model may have none. Its text is never tokenized.
        source = SimpleNamespace(tokens=[*pieces, _SPECIAL + b"<>"], eos_token_id=self.size, bos_token_id=None)
        self.library = LLTokenizer(TokenizerWrapper(source), eos_token=[self.size, *self.ends], slices=[])

    def spell(self, data: bytes) -> Sequence[int]:
        """Empty if the tokenizer would change the text."""
        text = codecs.utf_8_decode(data, "ignore")[0]  # The last character may be forced only in part.
        tokens = self.vocabulary.tokenize(text, continues=True) if self.vocabulary.can_spell(text) else []
        pieces = [self.vocabulary.piece(token) for token in tokens]
        return tokens if all(pieces) and data.startswith(b"".join(pieces)) else ()


def start_grammar(lark: str, tokenizer: GrammarTokenizer, origin: str) -> Constraint:
    """The state before any text. It can start any number of answers, for as long as the model stays loaded."""
    if _nesting(lark) > MAX_NESTING:
        raise UsageError(f"Cannot use {origin}: its rules are nested over {MAX_NESTING:,} deep. Flatten it.")
    matcher = LLMatcher(tokenizer.library, _OPTIONS + lark, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        raise UsageError(f"Cannot use {origin}: {_reason(matcher)}. Make it smaller or simpler.")
    return _State(tokenizer, origin, matcher, [])


def _nesting(lark: str) -> int:
    """The depth of a walk that enters each rule once, as llguidance's does."""
    rules = dict(re.findall(r"^(\w+)(?:::_)?:(.*)", lark, re.MULTILINE))
    path, deepest = [(iter(["start"]), 0)], 0
    while path:
        names, depth = path[-1]
        if (name := next(names, None)) is None:
            path.pop()
        elif body := rules.pop(name, None):
            marks = re.findall("[()]", re.sub(r'"(?:[^"\\]|\\.)*"', "", body))
            depth += 1 + max(accumulate(1 if mark == "(" else -1 for mark in marks), default=0)
            path.append((iter(re.findall(r"\w+", body)), depth))
            deepest = max(deepest, depth)
    return deepest


def _reason(matcher: LLMatcher) -> str:
    error = matcher.get_error().partition("\n")[0][:150]
    return "it is too large for llguidance" if "u16::MAX" in error else error


class _State:
    """A matcher that is never advanced, and the few tokens that follow it. Copying one takes longer as the text grows.

    Rolling one matcher back would do without copies, but it miscounts the tokens that a grammar names.
    """

    def __init__(self, tokenizer: GrammarTokenizer, origin: str, matcher: LLMatcher, pending: list[int]) -> None:
        self._tokenizer = tokenizer
        self._origin = origin
        self._matcher = matcher
        self._pending = pending

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        if len(tokens) < _MASK_FROM:
            return np.array([self._fits(token) for token in tokens.tolist()], np.bool_)
        known = (tokens >= 0) & (tokens < self._tokenizer.size)
        allowed: NDArray[np.bool_] = known & self._mask(self._advanced())[np.where(known, tokens, 0)]
        return allowed

    def after(self, token: int) -> Constraint | None:
        if not self._fits(token := int(token)):
            return None
        if token in self._tokenizer.ends:
            return self
        if len(self._pending) < _MAX_PENDING:
            return _State(self._tokenizer, self._origin, self._matcher, [*self._pending, token])
        return _State(self._tokenizer, self._origin, self._checkpoint, [token])

    def forced(self) -> Sequence[int]:
        """llguidance's own search has no limit, and a grammar can force endless text."""
        single_bytes = self._tokenizer.single_bytes
        fitting = (byte for byte in _COMMON_BYTES if self._fits(single_bytes.get(byte, -1)))
        if next(fitting, None) and next(fitting, None):
            return ()
        text, matcher = b"", self._advanced()
        while len(text) < MAX_FORCED_BYTES and not matcher.is_accepting():
            allowed = self._mask(matcher)
            next_bytes = [byte for byte, token in single_bytes.items() if allowed[token]]
            if len(next_bytes) != 1:
                break
            matcher.consume_token(single_bytes[next_bytes[0]])
            text += bytes(next_bytes)
        tokens = self._tokenizer.spell(text)
        return tokens[: self._matcher.validate_tokens([*self._pending, *tokens]) - len(self._pending)]

    def is_complete(self) -> bool:
        return self._advanced().is_accepting()

    def _fits(self, token: int) -> bool:
        if not 0 <= token < self._tokenizer.size:
            return False
        fits = self._matcher.validate_tokens([*self._pending, token]) > len(self._pending)
        self._check(self._matcher)
        return fits

    @cached_property
    def _checkpoint(self) -> LLMatcher:
        return self._advanced()

    def _advanced(self) -> LLMatcher:
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(self._pending)
        self._check(matcher)
        return matcher

    def _mask(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.stop_reason() != "NoExtensionBias":
            self._check(matcher)
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        allowed[self._tokenizer.ends] = matcher.is_accepting()  # A failed mask allows them.
        return allowed

    def _check(self, matcher: LLMatcher) -> None:
        if matcher.is_error():
            raise SpecdecError(f"Cannot follow {self._origin} any further: {_reason(matcher)}. Make it simpler.")
