import random
from typing import NamedTuple

import numpy as np
import pytest
from gguf import TokenType

from specdec_cli.text.answer import Answer
from specdec_cli.text.chat_template import ChatTemplate
from specdec_cli.text.thinking import MAX_GAP, Markers, Thinking, after_thinking
from tests.tiny_models import CHATML, END_THINK, IM_END
from tests.tiny_vocabulary import LEADING_SPACE, NO_THINK_TOKENS, Pieces, tiny_vocabulary

KINDS = [TokenType.CONTROL, TokenType.USER_DEFINED, None]  # None: the markers are several plain tokens.
THINK = ["<think>", "</think>"]
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|return|>", "<|call|>", "<|constrain|>"]


def vocabulary_with(folder, tags, kind, **options):
    """The fixture's own think tokens get other names, so that `kind` decides."""
    renamed = NO_THINK_TOKENS | {f"#{tag}": tag for tag in tags}
    return tiny_vocabulary(folder, renamed=renamed, extra_tokens=kind and {f"#{tag}": kind for tag in tags}, **options)


def start(vocabulary, template, message="Hi", **options):
    chat = ChatTemplate(vocabulary, template, "the test", options)
    return chat.thinking(chat.tokenize([{"role": "user", "content": message}]))


def split(vocabulary, thinking, tokens):
    answer = Answer(vocabulary, [], len(tokens), 1000, thinking)
    spans = [span for token in tokens for span in answer.add(token, "target")]
    return tuple("".join(span.text for span in spans if span.thinking is wanted) for wanted in (True, False))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tags", "output"),
    [
        (THINK, "<think>\nwhy\n</think>\n\nso"),
        (["[THINK]", "[/THINK]"], "[THINK]why[/THINK]so"),
        (["<seed:think>", "</seed:think>"], "<seed:think>why</seed:think>so"),
        (["<|channel>", "<channel|>"], "<|channel>thought\nwhy<channel|>so"),
        (HARMONY, "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>so"),
        (
            HARMONY,
            "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>so",
        ),
    ],
)
def test_marker_families(tmp_path, tags, output, kind):
    vocabulary = vocabulary_with(tmp_path, tags, kind)
    thinking = start(vocabulary, f"{{# {output} #}}{CHATML}")
    assert split(vocabulary, thinking, vocabulary.tokenize(output, parse_control=True)) == ("why", "so")


def test_the_answer_keeps_its_indent(tmp_path):
    vocabulary = vocabulary_with(tmp_path, THINK, TokenType.CONTROL)
    thinking = start(vocabulary, f"{{# <think></think> #}}{CHATML}")
    tokens = vocabulary.tokenize("<think>why</think>\n \n    def so():", parse_control=True)
    assert split(vocabulary, thinking, tokens) == ("why", "    def so():")


def test_a_final_channel_with_no_thinking(tmp_path):
    vocabulary = vocabulary_with(tmp_path, HARMONY, TokenType.CONTROL)
    thinking = start(vocabulary, "{{ messages[0].content }}<|end|><|start|>assistant")
    assert thinking.phase == "before"
    assert split(vocabulary, thinking, vocabulary.tokenize("<|channel|>final<|message|>so", True)) == ("", "so")


def test_a_model_that_knows_no_markers(tmp_path):
    assert start(vocabulary_with(tmp_path, THINK, None), CHATML, "<think>") is None


def test_the_vocabulary_alone_may_know_them(tmp_path):
    assert start(tiny_vocabulary(tmp_path), CHATML).phase == "before"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, LEADING_SPACE])
@pytest.mark.parametrize(
    ("ending", "phase"),
    [
        ("", "before"),
        ("<think>\n", "inside"),
        ("<think>\nOkay,", "inside"),
        ("<think>\n\n</think>\n\n", "after"),
        ("</think>", "after"),
    ],
)
def test_only_the_template_sets_the_start(tmp_path, ending, phase, options, kind):
    vocabulary = vocabulary_with(tmp_path, THINK, kind, **options)
    for template in (CHATML, "{{ messages[0].content }}"):
        for message in ("Hi", "<think>", "</think>", "<think></think>"):
            assert start(vocabulary, "{# </think> #}" + template + ending, message).phase == phase


def test_an_option_or_a_command_turns_thinking_off(tmp_path):
    vocabulary = tiny_vocabulary(tmp_path)
    template = CHATML + "<think>{% if enable_thinking is false or '/no' in messages[0].content %}</think>{% endif %}"
    assert start(vocabulary, template).phase == "inside"
    assert start(vocabulary, template, enable_thinking=False).phase == "after"
    assert start(vocabulary, template, "/no").phase == "after"


def test_a_thought_may_spell_out_a_marker_that_has_a_token(tmp_path):
    vocabulary = tiny_vocabulary(tmp_path)
    tokens = [*b"a </think> b", END_THINK, *b"c", IM_END]
    assert split(vocabulary, start(vocabulary, CHATML + "<think>"), tokens) == ("a </think> b", "c")


PIECES = Pieces([*"<>/t{} \nx", "<t>", "</t>", "</", "t>", ">{", " {", "{}", "\n\n", "></t>", "<x", ">\n", b""])
ALL = np.arange(PIECES.end + 1)


class Exactly(NamedTuple):
    """A grammar of one text."""

    rest: bytes

    def allows(self, tokens):
        return np.array([self.after(token) is not None for token in tokens], bool)

    def after(self, token):
        piece = PIECES.piece(token)
        fits = not self.rest if PIECES.is_end(token) else piece and self.rest.startswith(piece)
        return Exactly(self.rest[len(piece) :]) if fits else None

    def forced(self):
        return [PIECES.pieces.index(bytes([byte])) for byte in self.rest]


def scripted(phase):
    return Thinking(Markers(PIECES, ("<t>",), "</t>", ("<//>",)), phase)


def follow(constraint, *pieces):
    for piece in pieces:
        constraint = constraint.after(PIECES.pieces.index(piece.encode()))
    return constraint


@pytest.mark.parametrize("phase", ["before", "inside", "after"])
@pytest.mark.parametrize("text", ["{}", " {}", "<x>", "<t", "\n<", ""])
def test_every_allowed_output_has_the_grammars_text_as_its_answer(phase, text):
    choose, thinking = random.Random(0).choice, scripted(phase)
    first = after_thinking(Exactly(text.encode()), thinking)
    for _ in range(40):
        state, tokens = first, []
        while PIECES.end not in tokens:
            allowed = state.allows(ALL)
            assert allowed.tolist() == [state.after(token) is not None for token in ALL.tolist()]
            tokens.append(choose(ALL[allowed].tolist()))
            state = state.after(tokens[-1])
        assert split(PIECES, thinking, tokens)[1] == text


def test_thinking_is_free_but_cannot_end_the_output():
    state = follow(after_thinking(Exactly(b""), scripted("before")), "<t>", "x")
    assert state.allows(ALL).tolist() == [True] * PIECES.end + [False]
    assert not state.forced()


def test_the_grammar_takes_over_when_the_answer_begins():
    grammar = Exactly(b"{}")
    assert after_thinking(grammar, None) is grammar
    assert follow(after_thinking(grammar, scripted("before")), "{") == Exactly(b"}")
    assert follow(after_thinking(grammar, scripted("inside")), "</", "t>", "\n\n", "{") == Exactly(b"}")


def test_white_space_cannot_put_off_the_answer():
    assert follow(after_thinking(Exactly(b"{}"), scripted("before")), " ") is None
    state = follow(after_thinking(Exactly(b"{}"), scripted("after")), *"\n" * MAX_GAP)
    assert follow(state, " ") is None
    assert follow(state, "{}") == Exactly(b"")
