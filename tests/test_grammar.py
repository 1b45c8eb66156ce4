"""GBNF through llguidance, behind the Constraint protocol."""

import random

import numpy as np
import pytest
from gguf import TokenType

from specdec_cli.errors import UsageError
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.weights import Placement, Weights
from specdec_cli.text import grammar
from specdec_cli.text.gbnf import gbnf_to_lark
from specdec_cli.text.grammar import MAX_FORCED_BYTES, GrammarTokenizer
from tests.tiny_models import BLANK_LINE, IM_END, IM_START, SPARE, THINK, VOCABULARY_SIZE, write_model

WITH_NUL = VOCABULARY_SIZE


def load(folder, **options):
    weights = Weights(Header(write_model(folder / "tiny.gguf", **options)), Placement(threads=1))
    yield weights.vocabulary
    weights.close()


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    yield from load(tmp_path_factory.mktemp("bpe"), padding=2, extra_tokens={"a\u0100b": TokenType.NORMAL})


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    metadata = {"tokenizer.ggml.add_space_prefix": True}
    yield from load(tmp_path_factory.mktemp("spm"), tokenizer="llama", metadata=metadata)


def start_grammar(gbnf, vocabulary, origin):
    return grammar.start_grammar(gbnf_to_lark(gbnf, vocabulary, origin)[0], GrammarTokenizer(vocabulary), origin)


def follow(state, tokens):
    for token in tokens:
        state = state and state.after(token)
    return state


def allowed(state, vocabulary):
    """Asked twice over, there are enough tokens for a mask to be used."""
    tokens = np.arange(vocabulary.size)
    one_by_one, masked = state.allows(tokens), state.allows(np.tile(tokens, 2))
    assert masked[: len(tokens)].tolist() == one_by_one.tolist()
    return np.flatnonzero(one_by_one).tolist()


def forced_text(state, vocabulary):
    return b"".join(map(vocabulary.piece, state.forced())).decode()


def test_guesses_branch_from_a_state_without_changing_it(vocabulary):
    start = start_grammar('root ::= "ab" | "cd"', vocabulary, "g.gbnf")
    first, second = start.after(ord("a")), start.after(ord("c"))
    assert [bytes(allowed(state, vocabulary)) for state in (start, first, second)] == [b"ac", b"b", b"d"]
    del start
    assert first.after(ord("b")).after(IM_END)


@pytest.mark.parametrize("token", [ord("`"), 0, 0x80, IM_END, IM_START, -1, VOCABULARY_SIZE + 3, 2**32 + ord("a")])
def test_a_forbidden_token_has_no_state(vocabulary, token):
    start = start_grammar('root ::= "a"', vocabulary, "g.gbnf")
    assert start.after(token) is None
    assert start.allows(np.array([token])).tolist() == [False]
    assert start.allows(np.array([token, ord("a"), token])).tolist() == [False, True, False]


def test_no_tokens(vocabulary):
    assert start_grammar('root ::= "a"', vocabulary, "g.gbnf").allows(np.empty(0, np.intp)).shape == (0,)


def test_any_character_means_no_control_token_and_no_nul(vocabulary):
    start = start_grammar("root ::= .+", vocabulary, "g.gbnf")
    assert vocabulary.piece(WITH_NUL) == b"a\0b"
    assert {IM_START, SPARE, WITH_NUL, vocabulary.size - 1}.isdisjoint(allowed(start, vocabulary))
    assert start.after(THINK) and start.after(BLANK_LINE)


def test_a_grammar_can_name_control_tokens(vocabulary):
    start = start_grammar(f'root ::= <|spare|> !<[{THINK}]>* <think> "a"', vocabulary, "g.gbnf")
    assert allowed(start, vocabulary) == [SPARE]
    assert start.after(SPARE).after(IM_START) is None
    assert follow(start, [SPARE, ord("x"), THINK, ord("a"), IM_END])


@pytest.mark.parametrize(
    ("gbnf", "matching", "other"),
    [
        ('root ::= word "a"\nword ::= [a-z]+', ["aa", "bca"], ["a", "ab"]),
        ('root ::= ("ab" | "a") "bc"', ["abc", "abbc"], ["ab"]),
        ('root ::= "a" . "b"', ["a\nb", "aéb"], ["ab"]),
        (r'root ::= [\]\-^/&~[]+ "\x41\u00e9\U0001F600\"\\"', [']-^/&~[Aé😀"\\'], ['aAé😀"\\']),
        ("root ::= [+-]{2} [^a-c-]", ["+-d"], ["+,d", "++-", "++b"]),
        ('root ::= "ab"{2,3} "c"{0} "d"{1,}', ["ababd", "abababdd"], ["abd", "ababcd", "ababababd"]),
        ('root ::= "a"{0,5000}', ["", "a" * 5000], ["a" * 5001]),
        ('root ::= Item item\nItem ::= "A"\nitem ::= |\n  "b"', ["A", "Ab"], ["b"]),
        ('root ::= root "a" | "b"', ["b", "baa"], ["a"]),
        ('root ::= ("a" | )*', ["", "aa"], ["b"]),
        ('root ::= "a" ("," root)? | "b" root', ["a", "bba,ba", "a," * 3000 + "a"], ["b", "a,"]),
        ('root ::= "a" odd | "b"\nodd ::= "a" root | "c"', ["b", "ac", "a" * 5001 + "c"], ["c", "ab", "aac"]),
        ('root ::= "(" root ")" root | ""', ["", "(())()"], ["(", "())"]),
        ('root ::= <[97,98]> "x" | <[97,99]> "y"', ["ax", "ay", "bx"], ["by"]),
        ("root ::= !<[97]>* <[98]>", ["b", "cbb"], ["ab", "c"]),
        ('root ::= !<think>* "end"', ["end", "an end"], ["en"]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_the_strings_of_a_grammar(vocabulary, gbnf, matching, other):
    start = start_grammar(gbnf, vocabulary, "g.gbnf")
    for text in matching + other:
        state = follow(start, text.encode())
        assert bool(state and state.after(IM_END)) == bool(state and state.is_complete()) == (text in matching), text


def test_token_sets_with_a_shared_first_id(vocabulary):
    start = start_grammar("root ::= <[97,98]> | <[97,99]> | <[97-100]> | <[97,101]>", vocabulary, "g.gbnf")
    assert bytes(allowed(start, vocabulary)) == b"abcde"


@pytest.mark.parametrize("data", [b"\xc0", b"\xe0\x80", b"\xed\xa0", b"\xf0\x80", b"\xf4\x90", b"\xf8", b"\xc3a"])
def test_invalid_utf8_is_forbidden_at_its_first_wrong_byte(vocabulary, data):
    state = follow(start_grammar("root ::= .*", vocabulary, "g.gbnf"), data[:-1])
    assert state.after(data[-1]) is None
    assert data[-1] not in allowed(state, vocabulary)


def test_random_walks_give_utf8_and_both_questions_agree(vocabulary):
    rng = random.Random(0)
    start = start_grammar('root ::= [^a]{1,3} "é"? .?', vocabulary, "g.gbnf")
    for _ in range(15):
        state, text, token = start, b"", None
        while token is None or not vocabulary.is_end(token):
            tokens = allowed(state, vocabulary)
            assert tokens == [token for token in range(vocabulary.size) if state.after(token)]
            token = rng.choice(tokens)
            state, text = state.after(token), text + vocabulary.piece(token)
        assert 1 <= len(text.decode()) <= 5


@pytest.mark.parametrize(
    ("gbnf", "text"),
    [
        ('root ::= "name: " [a-z]', "name: "),
        ('root ::= " é日本😀" [01]', " é日本😀"),
        ('root ::= "yes" | "yet"', "ye"),
        ('root ::= "a" [éè]', "a"),
        ('root ::= "a" ("b" | "é")', "a"),
        ('root ::= "a" "b"?', "a"),
        ('root ::= "<|im_end|>"', "<|im_end|>"),
        ("root ::= [xy]", ""),
        ('root ::= "a" root', "a" * MAX_FORCED_BYTES),
        ('root ::= "a" root "b" | "a" root "c"', "a" * MAX_FORCED_BYTES),
    ],
)
def test_forced_text(vocabulary, sentencepiece, gbnf, text):
    for tokenizer in (vocabulary, sentencepiece):
        start = start_grammar(gbnf, tokenizer, "g.gbnf")
        assert forced_text(start, tokenizer) == text
        assert follow(start, start.forced())


def test_forced_text_is_spelled_by_the_tokenizer_and_shrinks_as_it_is_written(vocabulary):
    start = start_grammar(r'root ::= "a\n\n" [01] "z"', vocabulary, "g.gbnf")
    assert list(start.forced()) == [ord("a"), BLANK_LINE]
    assert [forced_text(follow(start, text), vocabulary) for text in (b"a\n", b"a\n\n", b"a\n\n0")] == ["\n", "", "z"]


@pytest.mark.parametrize(
    ("gbnf", "reason"),
    [
        ("", "no rules"),
        ("# nothing\n", "no rules"),
        ('root ::= "a"\nnext = "b"\n', "on line 2, at '= \"b\"'"),
        ('root ::= "a', "on line 1, at its end"),
        ('root ::= ("a"', "expecting ')' on line 1"),
        ('start ::= "a"', "'root'"),
        ("root ::= missing", "'missing'"),
        (r'root ::= "\q"', "a known escape"),
        ("root ::= [z-a]", "upwards"),
        ('root ::= "a"{3,2}', "lower count first"),
        ("root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}?\n' for n in range(3000)) + 'r3000 ::= "a"', "nested"),
        ('root ::= "a"\0"b"', "NUL"),
        ('root ::= "\udcff"', "UTF-8"),
        ('root ::= "a"{99999999999999999999999}', "100,000"),
        ("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "depth"),
        ("root ::= <b>", "not a token"),
        ("root ::= <[99999]>", "not a token"),
        ('root ::= "a" <|im_end|>', "end token"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_grammar_gets_one_short_message(vocabulary, capfd, gbnf, reason):
    with pytest.raises(UsageError, match=r"g\.gbnf") as error:
        start_grammar(gbnf, vocabulary, "g.gbnf")
    assert reason in str(error.value)
    assert len(str(error.value)) < 300 and "\n" not in str(error.value)
    assert capfd.readouterr().err == ""


def test_a_grammar_saved_on_windows(vocabulary):
    start = start_grammar('\ufeff# {5000} <b>\r\nroot ::= item\r\nitem ::= "{5000}"\r\n', vocabulary, "g.gbnf")
    assert forced_text(start, vocabulary) == "{5000}"
