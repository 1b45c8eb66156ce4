"""`specdec chat` on a pseudo-terminal."""

import json
import re

import pytest

from specdec_cli.cli.conversation import Conversation
from specdec_cli.config.options import REQUEST_KEYS
from specdec_cli.errors import UsageError
from specdec_cli.ui.wrapping import WordWrapper
from tests.commands import ENDLESS, models_fixture, on_terminal, run_fixture  # noqa: F401

PASTE = "\x1b[200~{}\x1b[201~"


def say(session, keys):
    """Returns what appeared between the prompt and the next one."""
    session.wait_until(lambda text: text.endswith("\n>") or text == ">")
    start = len(session.text)
    session.type(keys + "\r")
    session.wait_until(lambda text: len(text) > start and text.endswith("\n>"))
    return session.text[start + 1 : -2]


def prompt_tokens(turn):
    """All of them, and those that were not read again."""
    total, cached = re.search(r"prompt (\d+) tokens(?: \((\d+) cached)?", turn).groups("0")
    return int(total), int(cached)


def test_a_conversation_has_the_same_text_as_plain_decoding(run, models):
    texts = []
    for strategy in ("plain", "auto"):
        with on_terminal("chat", *models.pair, "-n", 40, "-q", "--strategy", strategy) as session:
            texts.append([say(session, message) for message in ("Hello", "Go on", "And then?")])
            session.type("\x04")
            assert session.finish() == 0
    assert texts[0] == texts[1]
    assert texts[0][0] == "Hello\n" + run("generate", *models.pair, "-n", 40, "Hello").out.rstrip()


def test_a_paste_is_one_message_and_the_history_is_not_read_again(models):
    with on_terminal("chat", *models.pair, "-n", 10) as session:
        first = prompt_tokens(say(session, PASTE.format("one\r\ntwo\rthree")))
        assert first == (19 + len("one\ntwo\nthree"), 0)
        total, cached = prompt_tokens(say(session, "More"))
        assert total > cached >= first[0]
        assert "/claer is not a command" in say(session, "/claer")
        assert "cleared" in say(session, "/clear")
        assert prompt_tokens(say(session, "one\x1b\rtwo"))[0] == 19 + len("one\ntwo")
        session.type("/exit\r")
        assert session.finish() == 0


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(models):
    with on_terminal("chat", *models.pair, *ENDLESS) as session:
        for count, message in enumerate(("Hello", "Go on"), 1):
            session.wait_until(lambda text: text.endswith("\n>"))
            start = len(session.text)
            session.type(message + "\r")
            session.wait_until(lambda text, start=start: len(text) > start + 300)
            session.type("\x03")
            session.wait_until(lambda text, count=count: text.count("(interrupted)") == count)
        total, cached = prompt_tokens(session.text.rpartition("(interrupted)")[2])
        assert total > cached >= 24
        assert total > 200


def test_a_full_context_is_said_plainly_and_can_be_cleared(models):
    with on_terminal("chat", *models.pair, "-c", 64, "-q") as session:
        first = say(session, "Hello")
        assert "The context is full" in first
        assert "does not fit: the context holds 64 tokens" in say(session, "Go on")
        say(session, "/clear")
        assert say(session, "Hello") == first


def test_a_model_without_a_template_is_refused_before_the_first_message(models):
    with on_terminal("chat", "-m", models.base, "-t", 1, width=400) as session:
        assert session.finish() == 2
    assert session.text.endswith("has no chat template. Pass --chat-template-file FILE.")


def test_a_command_with_arguments_is_not_sent_unless_a_space_leads_it(models):
    with on_terminal("chat", *models.pair, "-n", 5) as session:
        assert "/frobnicate is not a command" in say(session, "/frobnicate a")
        assert "/clear takes nothing" in say(session, "/clear all")
        assert prompt_tokens(say(session, " /tmp is full"))[0] == 19 + len(" /tmp is full")


def test_messages_wrap_between_words(models):
    with on_terminal("chat", *models.pair, width=40) as session:
        assert {f"{key}," for key in REQUEST_KEYS[:-1]} - set(say(session, "/set").split()) == {"raw,"}


def test_a_turn_that_ends_in_the_thinking_is_not_kept(models):
    with on_terminal("chat", "-m", models.thinker, "-t", 1, "-n", 2, width=200) as session:
        first = say(session, "Hello")
        assert "-n was reached before the answer began" in first
        assert say(session, "Hello") == first
        assert "-n was reached before the answer began" in say(session, "/retry")


def test_a_chat_is_saved_only_when_asked_and_carries_on_when_loaded(models, tmp_path):
    saved, document = tmp_path / "chat.json", tmp_path / "report.txt"
    document.write_text("A report.\n")
    with on_terminal(
        "chat", *models.pair, "-n", 12, "-q", "-f", document, "--system", "Be brief", width=300
    ) as session:
        say(session, "Hello")
        assert not saved.exists() and "Saved" in say(session, f"/save {saved}")
        assert "exists" in say(session, f"/save {document}")
        second = say(session, "Go on")
        say(session, "/undo")
        assert say(session, "Go on") == second
        assert "must be a number" in say(session, "/set temp hot")
        say(session, "/set temperature 50")
        assert say(session, "/retry").partition("\n")[2] != second.partition("\n")[2]
    record = json.loads(saved.read_text())
    assert (record["format"], record["messages"][1]) == (1, {"role": "user", "content": "A report.\n\nHello"})
    with on_terminal("chat", *models.pair, "-n", 12, "-q", width=300) as session:
        assert "not a saved chat" in say(session, f"/load {document}")
        say(session, f"/load {saved}")
        assert say(session, "Go on") == second


def chat_of(*texts, system=None, document=""):
    chat = Conversation(system, document)
    for text in texts:
        chat.turns = [*chat.asking(text), {"role": "assistant", "content": "Yes"}]
    return chat


def test_save_replaces_only_an_earlier_state_of_the_same_chat(tmp_path):
    chat, path = chat_of("One", system="Be brief"), tmp_path / "chat.json"
    for command in (chat.save, chat.save, chat.load, chat.save, chat.clear):
        command(str(path))
    with pytest.raises(UsageError, match="exists"):
        chat.save(str(path))
    ours = json.loads(path.read_text())
    for theirs in (ours | {"tools": []}, ours | {"messages": [{"role": "user", "content": "Hi", "time": 1}]}):
        path.write_text(json.dumps(theirs))
        chat.load(str(path))
        with pytest.raises(UsageError, match="exists"):
            chat.save(str(path))


def test_a_loaded_chat_gets_the_document_once_and_no_other_chats_system_message(tmp_path):
    chat_of("One", system="Be a pirate").save(pirate := str(tmp_path / "pirate.json"))
    chat_of("Two").save(plain := str(tmp_path / "plain.json"))
    chat = chat_of(document="A report.")
    chat.load(pirate)
    chat.load(plain)
    chat.turns = chat.asking("Three")
    assert [turn["content"] for turn in chat.with_system(chat.asking("Four"))] == [
        *("Two", "Yes", "A report.\n\nThree", "Four")
    ]


def test_undo_after_a_message_with_no_answer_keeps_the_turn_before():
    chat = chat_of("One")
    chat.unanswered = chat.asking("Two")
    assert chat.before_last_answer()[-1]["content"] == "Two"
    chat.undo("")
    assert chat.turns == chat_of("One").turns


def test_text_wraps_between_words_wherever_tokens_end():
    text = "The quick grey heron waits by the cold river.\n    An indent stays. " + "x" * 30
    for size in (1, 3, 100):
        wrapper = WordWrapper()
        parts = [part for at in range(0, len(text), size) for part in wrapper.add(text[at : at + size], "", 21)]
        shown = "".join(text for text, _ in parts + wrapper.flush(21))
        assert shown == "The quick grey heron\nwaits by the cold\nriver.\n    An indent stays.\n" + "x" * 30
