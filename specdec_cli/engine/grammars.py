"""Sets up a request's grammar on a second thread, while the model reads the prompt."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from specdec_cli.decoding.constraint import Constraint
from specdec_cli.engine.request import Gbnf, Grammar
from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.system.worker import Worker
from specdec_cli.text.gbnf import gbnf_to_lark

if TYPE_CHECKING:
    from specdec_cli.text.grammar import GrammarTokenizer


class Lark(NamedTuple):
    text: str
    named_tokens: frozenset[int]
    origin: str


class SetUp(NamedTuple):
    start: Future[Constraint]
    named_tokens: frozenset[int]


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._worker = Worker("grammar")
        self._tokenizer: GrammarTokenizer | None = None
        self._latest: dict[Grammar | Lark, SetUp] = {}

    def set_up(self, grammar: Grammar | Lark) -> SetUp:
        """A mistake in GBNF is raised at once."""
        if grammar not in self._latest:
            if isinstance(grammar, Gbnf):
                lark, named = gbnf_to_lark(grammar.text, self._vocabulary, grammar.origin)
            elif isinstance(grammar, Lark):
                lark, named, _ = grammar
            else:
                lark, named = grammar.lark(), frozenset()
            self._latest = {grammar: SetUp(self._worker.submit(lambda: self._start(lark, grammar.origin)), named)}
        return self._latest[grammar]

    def close(self) -> None:
        """Waits for the thread, which reads the model's vocabulary."""
        self._worker.close()

    def _start(self, lark: str, origin: str) -> Constraint:
        from specdec_cli.text.grammar import (
            GrammarTokenizer,
            start_grammar,  # Most runs need no llguidance.
        )

        self._tokenizer = self._tokenizer or GrammarTokenizer(self._vocabulary)
        return start_grammar(lark, self._tokenizer, origin)
