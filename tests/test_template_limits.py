"""A chat template is a stranger's program: it must keep every message, and stay within limits."""

import pytest

from specdec_cli.errors import SpecdecError
from specdec_cli.text import sandbox
from specdec_cli.text.chat_template import ChatTemplate
from tests.tiny_vocabulary import spelled, tiny_vocabulary

TURNS = [
    {"role": "user", "content": "France?"},
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": "Peru?"},
]
EACH = "{%% for m in messages %%}[%s]{%% endfor %%}"


@pytest.fixture
def render(tmp_path):
    vocabulary = tiny_vocabulary(tmp_path)
    return lambda source: spelled(vocabulary, ChatTemplate(vocabulary, source, "test", {}).tokenize(TURNS))


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}",
        "{{ m.content[0].text }}",
    ],
)
def test_content_goes_as_parts_where_the_template_wants_them(render, content):
    assert render(EACH % content) == "[France?][Paris.][Peru?]"


@pytest.mark.parametrize(
    "source",
    ["{{ prompt }}", EACH % "{{ m.text }}", "{{ messages[-1].content }}", EACH % "{{ (m.content | string)[:4] }}"],
)
def test_a_template_that_leaves_text_out_is_an_error(render, source):
    with pytest.raises(SpecdecError, match="leaves out the text of a message from the user"):
        render(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for over"),
        ("{{ 9 ** (9 ** 9) }}", "ran for over"),
        ("{{ 'a ' * 200000000 }}", "memory"),
        ("{{ 'a ' * 2000000 }}", "characters"),
    ],
)
def test_a_runaway_template_is_refused_and_the_next_one_runs(render, monkeypatch, source, cause):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.5 if "ran" in cause else 30)
    sandbox.SANDBOX.stop()
    with pytest.raises(SpecdecError, match=cause):
        render(source)
    monkeypatch.undo()
    assert render(EACH % "{{ m.content }}") == "[France?][Paris.][Peru?]"
