"""The text that the user expects, as tokens to guess from, and how much of it came true."""

from collections.abc import Sequence

from specdec_cli.decoding.stats import Stats
from specdec_cli.llama.vocabulary import Vocabulary

CHARACTERS_PER_TOKEN = 8
LEAST_CHARACTERS, MOST_CHARACTERS = 2**16, 2**18
SHORTEST_RUN = 3  # Tokens. Shorter runs match by chance.


def predicted_tokens(prediction: str, answer_room: int, vocabulary: Vocabulary, stats: Stats) -> list[int]:
    """Indexing takes time and memory, so a prediction is cut well past the longest answer that could match it."""
    most = max(LEAST_CHARACTERS, min(MOST_CHARACTERS, CHARACTERS_PER_TOKEN * answer_room))
    if len(prediction) > most:
        stats.notice(f"Guesses came from the first {most:,} characters of the prediction alone.")
    return vocabulary.tokenize(prediction[:most]) if prediction else []


def count_matches(prediction: Sequence[int], output: Sequence[int]) -> int:
    """The predicted tokens that lie in a run that the output has too. It does not depend on how the rounds fell."""
    size = min(SHORTEST_RUN, len(prediction))
    written = {tuple(output[start : start + size]) for start in range(len(output))}
    starts = (
        start for start in range(len(prediction) - size + 1) if tuple(prediction[start : start + size]) in written
    )
    return min(len(output), len({start + offset for start in starts for offset in range(size)}))
