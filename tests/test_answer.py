import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdec_cli.text.answer import Answer, Span
from specdec_cli.text.thinking import Markers, Thinking
from tests.tiny_vocabulary import Pieces


def start(pieces, phase=None, stop=(), max_tokens=None, room=100_000):
    vocabulary = Pieces(pieces)
    thinking = phase and Thinking(Markers(vocabulary, ("<think>",), "</think>"), phase)
    return Answer(vocabulary, stop, max_tokens, room, thinking)


def run(pieces, *args, **options):
    """The thinking, the answer and the finish reason. The end token follows the pieces."""
    answer, spans = start(pieces, *args, **options), []
    for token in range(len(pieces) + 1):
        if not answer.finish_reason:
            spans += answer.add(token, "target")
    assert all(span.text for span in spans)
    texts = ["".join(span.text for span in spans if span.thinking is wanted) for wanted in (True, False)]
    return *texts, answer.finish_reason


@pytest.mark.parametrize(
    ("max_tokens", "room", "text", "reason"),
    [(None, 9, "abc", "stop"), (2, 9, "ab", "length"), (9, 2, "ab", "context"), (2, 2, "ab", "length")],
)
def test_limits(max_tokens, room, text, reason):
    assert run("abc", max_tokens=max_tokens, room=room) == ("", text, reason)


def test_the_earliest_stop_string_wins_across_tokens():
    assert run(["one E", "N", "D. two"], stop=[".", "END"]) == ("", "one ", "stop")


def test_half_a_stop_string_is_held_and_then_shown():
    answer = start(["a E", "x"], stop=["END"])
    assert answer.add(0, "draft") == [Span("a ", "draft")]
    assert answer.add(1, "target") == [Span("E", "draft"), Span("x", "target")]
    assert run(["a EN"], stop=["END"])[1] == "a EN"


def test_half_a_character_at_the_end_is_dropped():
    assert run([b"\xc3", b"\xa9", b"\xc3"])[1] == "é"


CASES = [
    ("before", "\n<think>\n\nwhy é\n\nso \n</think>\n\nanswer é\n", "why é\n\nso", "answer é\n"),
    ("before", "<think>\n\n</think>\n\nanswer", "", "answer"),
    ("before", "  no thinking", "", "  no thinking"),
    ("before", "say <think>this</think>", "", "say <think>this</think>"),
    ("before", "<think>a</think><think>b</think>", "a", "<think>b</think>"),
    ("before", "<thing>", "", "<thing>"),
    ("before", " <thi", "", " <thi"),
    ("before", "\n", "", "\n"),
    ("inside", "a <</thin </think>\nb", "a <</thin", "b"),
    ("inside", "cut off \n</thi", "cut off \n</thi", ""),
    ("after", "\n\n<think>text", "", "<think>text"),
    (None, "<think>a</think>", "", "<think>a</think>"),
]


@pytest.mark.parametrize(("phase", "text", "thought", "answer"), CASES)
@given(cuts=st.sets(st.integers(1, 45)))
def test_thinking_is_the_same_wherever_tokens_end(phase, text, thought, answer, cuts):
    data, edges = text.encode(), [0, *sorted(cuts), None]
    pieces = [data[edges[index] : edges[index + 1]] for index in range(len(cuts) + 1)]
    assert run(pieces, phase) == (thought, answer, "stop")
    assert run(pieces, phase, max_tokens=len(pieces)) == (thought, answer, "length")


def test_stop_strings_apply_to_the_answer_alone():
    pieces = ["<think>", "\n", "a.\nb", "</think>", "\n\n", "c", "\n", "d"]
    assert run(pieces, "before", stop=["\n", ".", "think"]) == ("a.\nb", "c", "stop")


def test_held_text_keeps_its_source():
    answer = start(["a <", "b</think>c"], "inside")
    assert answer.add(0, "draft") == [Span("a", "draft", True)]
    assert answer.add(1, "lookup") == [
        Span(" ", "draft", True),
        Span("<", "draft", True),
        Span("b", "lookup", True),
        Span("c", "lookup"),
    ]


@pytest.mark.parametrize("phase", [None, "before", "after"])
def test_endless_white_space_is_not_held_back(phase):
    answer = start([" "], phase, stop=["  x"])
    assert [answer.add(0, "target") for _ in range(100)][-1] == [Span(" ", "target")]
