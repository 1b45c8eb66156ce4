"""The log probabilities of an answer's tokens."""

import numpy as np

from specdec_cli.decoding.model import Logits
from specdec_cli.engine.result import Logprob
from specdec_cli.llama.vocabulary import Vocabulary

MAX_ALTERNATIVES = 20
LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def logprob_of(token: int, logits: Logits, alternatives: int, vocabulary: Vocabulary) -> Logprob:
    peak = float(logits.max())
    total = peak + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))

    def entry(token: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        spelled = vocabulary.piece(token) or vocabulary.spelling(token).encode()
        return Logprob(token, spelled, max(LEAST_LOGPROB, float(logits[token]) - total), top)

    best = np.argpartition(logits, -alternatives)[-alternatives:].tolist() if alternatives else []
    return entry(token, tuple(map(entry, sorted(best, key=lambda other: (-logits[other], other)))))
