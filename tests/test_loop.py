"""The loop against scripted guesses: whatever happens in a block, the answer is plain decoding's."""

import pytest

from specdec_cli.decoding.loop import MAX_PENDING
from tests.scripted import CACHES, JUNK, PROMPT, Guesses, Letters, ScriptedModel, generate, recite, small

ANSWER = list(range(20))  # "abcdefghijklmnopqrst"
TEXT = "abcdefghijklmnopqrst"
BLOCK = 4
PLACES = range(2 * (BLOCK + 1) + 1)  # The prompt's token, and every place in two blocks.
EMOJI = "🦉".encode()


def chains(answer=ANSWER, right=BLOCK, length=BLOCK):
    """Chains whose first guesses are right. After one wrong guess they are right again, which must not count."""
    return Guesses(
        lambda at: [[JUNK if depth == right else token for depth, token in enumerate(answer[at : at + length])]]
    )


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("right", range(8))
def test_rejection_at_every_depth(cache, right):
    target = ScriptedModel(recite(ANSWER), **CACHES[cache])
    run = generate(target, chains(right=right, length=7), max_tokens=20)
    assert run.outcome == (ANSWER, TEXT, "length")
    assert len(run.rounds[1].tokens) == min(right + 1, target.widths[-1])
    assert run.stats.target_passes == 1 + len(target.passes)


@pytest.mark.parametrize("cache", ["attention", "keeps a beginning"])
@pytest.mark.parametrize("depth", range(BLOCK))
def test_the_right_path_may_lie_behind_wrong_branches(cache, depth):
    def paths(at):
        return [[*ANSWER[at : at + depth], JUNK, *ANSWER[at + depth + 1 :][:1]], ANSWER[at : at + BLOCK]]

    run = generate(ScriptedModel(recite(ANSWER), **CACHES[cache]), Guesses(paths), max_tokens=16)
    assert run.tokens == ANSWER[:16]
    assert [len(round.tokens) for round in run.rounds] == [1, 5, 5, 5]


@pytest.mark.parametrize("end", [20, 21])
@pytest.mark.parametrize("place", PLACES)
def test_nothing_follows_an_end_token(place, end):
    answer = [*ANSWER[:place], end, *ANSWER[place:]]
    run = generate(ScriptedModel(recite(answer)), chains(answer), vocabulary=Letters(ends=(20, 21)))
    assert run.outcome == (answer[: place + 1], TEXT[:place], "stop")
    assert run.stats.generated_tokens == place + 1


@pytest.mark.parametrize("right", range(BLOCK))
def test_a_rejected_end_token_ends_nothing(right):
    run = generate(ScriptedModel(recite(ANSWER)), chains(right=right), vocabulary=Letters(ends=[JUNK]), max_tokens=20)
    assert run.outcome == (ANSWER, TEXT, "length")


@pytest.mark.parametrize("pieces", [[b"<STOP>"], [b"<ST", b"OP>"], [b"<S", b"T", b"O", b"P"]])
@pytest.mark.parametrize("place", PLACES)
def test_a_stop_string_is_found_anywhere_and_never_shown(place, pieces):
    end, vocabulary = place + len(pieces), Letters(dict(enumerate(pieces, place)))
    for limit in (None, end, end + 1):
        run = generate(ScriptedModel(recite(ANSWER)), chains(), vocabulary=vocabulary, stop=["STOP"], max_tokens=limit)
        assert run.outcome == (ANSWER[:end], TEXT[:place] + "<", "stop")


@pytest.mark.parametrize("right", range(BLOCK))
def test_a_stop_string_among_rejected_guesses_ends_nothing(right):
    vocabulary = Letters({JUNK: b"STOP"})
    run = generate(
        ScriptedModel(recite(ANSWER)), chains(right=right), vocabulary=vocabulary, stop=["STOP"], max_tokens=20
    )
    assert run.outcome == (ANSWER, TEXT, "length")


@pytest.mark.parametrize("place", PLACES)
def test_a_split_character_is_shown_whole_or_not_at_all(place):
    vocabulary = Letters({JUNK: b"\xff"} | {place + index: EMOJI[index : index + 1] for index in range(4)})
    for right in (0, 1, BLOCK):
        for bytes_given in range(1, 6):
            target, limit = ScriptedModel(recite(ANSWER)), place + bytes_given
            run = generate(target, chains(right=right), vocabulary=vocabulary, max_tokens=limit)
            assert run.text == TEXT[:place] + "🦉" * (bytes_given >= 4) + TEXT[place + 4 : limit]


@pytest.mark.parametrize("place", PLACES)
def test_the_token_limit_is_exact_and_no_guess_lies_beyond_it(place):
    run = generate(ScriptedModel(recite(ANSWER)), chains(), max_tokens=place + 1)
    assert run.outcome == (ANSWER[: place + 1], TEXT[: place + 1], "length")
    assert run.stats.drafted == run.stats.accepted


@pytest.mark.parametrize("cache", ["attention", "padded", "replays"])
@pytest.mark.parametrize("room", range(1, 21))
def test_the_end_of_the_context_ends_the_answer_cleanly(cache, room):
    target = ScriptedModel(recite(ANSWER), context_limit=len(PROMPT) + room, **CACHES[cache])
    run = generate(target, "fixed", small(recite(ANSWER)), draft_max=16, max_tokens=100)
    assert run.outcome == (ANSWER[:room], TEXT[:room], "context")


def test_counts_are_exact():
    # A | b c D | e f g h I | J | k L: the target's own tokens are capitals. The limit shortens the last two drafts.
    run = generate(
        ScriptedModel(recite(ANSWER), **CACHES["padded"]),
        "fixed",
        small(recite(ANSWER, wrong_at={3, 9})),
        draft_max=4,
        max_tokens=12,
    )
    stats = run.stats
    assert (stats.generated_tokens, stats.target_passes, stats.drafted, stats.accepted) == (12, 5, 11, 7)
    assert (stats.acceptance_rate, stats.tokens_per_pass, stats.relaxed) == (7 / 11, 12 / 5, 0)
    assert [round.draft_depth for round in run.rounds] == [0, 4, 4, 2, 1]
    assert [len(round.tokens) for round in run.rounds] == [1, 3, 5, 1, 2]
    own = [span.text for round in run.rounds for span in round.spans if span.source == "target"]
    assert own == list("adijl")


def test_tokens_fed_again_count_as_neither_drafted_nor_accepted():
    target = ScriptedModel(recite(ANSWER), **CACHES["replays"])
    run = generate(target, chains(right=1, length=2), max_tokens=20)
    assert (run.stats.drafted, run.stats.accepted) == (18, 9)
    assert sum(target.passes) > 18 + 10
    assert max(target.passes) <= MAX_PENDING + 2


def test_a_bad_draft_has_a_rate_of_zero_and_no_draft_has_none():
    bad = generate(ScriptedModel(recite(ANSWER)), chains(right=0), max_tokens=9).stats
    plain = generate(ScriptedModel(recite(ANSWER)), max_tokens=9).stats
    assert (bad.acceptance_rate, bad.tokens_per_pass) == (0, 1)
    assert (plain.acceptance_rate, plain.tokens_per_pass, plain.as_json()["acceptance_rate"]) == (None, 1, None)


def test_decoding_time_leaves_out_the_prompt():
    stats = generate(ScriptedModel(recite(ANSWER), seconds=2), max_tokens=9).stats
    assert (stats.prefill_seconds, stats.decode_seconds, stats.tokens_per_second) == pytest.approx((0.3, 16, 0.5))


@pytest.mark.parametrize("cache", ["padded", "replays", "keeps a beginning"])
@pytest.mark.parametrize("length", range(1, 9))
def test_settling_leaves_the_same_cache_whatever_was_drafted(cache, length):
    target = ScriptedModel(recite(ANSWER), **CACHES[cache])
    run = generate(target, chains(right=1), stop=[TEXT[length - 1]])
    run.decoder.catch_up(pending=1)
    assert target.text == [*PROMPT, *ANSWER[: length - 1]]


def test_settling_ends_where_a_lone_token_cannot_be_kept():
    target = ScriptedModel(recite(ANSWER), **CACHES["replays, padded"])
    run = generate(target, max_tokens=4)
    run.decoder.catch_up(pending=1)
    assert target.text == [*PROMPT, *ANSWER[:2]]
