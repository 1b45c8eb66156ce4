"""The text that the user expects, as tokens to guess from, and how much of it came true."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from specdec_cli.decoding.stats import Stats
from specdec_cli.llama.vocabulary import Vocabulary

CHARACTERS_PER_TOKEN = 8
LEAST_CHARACTERS = 2**16
SHORTEST_RUN = 3  # Tokens. Shorter runs match by chance.


def predicted_tokens(prediction: str, answer_room: int, vocabulary: Vocabulary, stats: Stats) -> list[int]:
    """Indexing takes time and memory, so a prediction is cut well past the longest answer that could match it."""
    most = max(LEAST_CHARACTERS, CHARACTERS_PER_TOKEN * answer_room)
    if len(prediction) > most:
        stats.notice(f"Guesses came from the first {most:,} characters of the prediction: the answer is shorter.")
    return vocabulary.tokenize(prediction[:most]) if prediction else []


def count_matches(prediction: Sequence[int], output: Sequence[int]) -> int:
    """The predicted tokens that appear in the output, in order. It does not depend on how the rounds fell."""
    shortest = min(SHORTEST_RUN, len(prediction))
    blocks = SequenceMatcher(None, output, prediction).get_matching_blocks()
    return sum(block.size for block in blocks if block.size >= shortest)
