import pytest
from gguf import TokenType

from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.gguf.pairing import why_not_a_draft, why_not_a_model
from tests.tiny_models import ARCHITECTURES, write_model


@pytest.fixture
def header(tmp_path):
    paths = (tmp_path / f"{number}.gguf" for number in range(10))
    return lambda **options: Header(write_model(next(paths), **options))


@pytest.mark.parametrize(
    "options",
    [
        *({"architecture": architecture} for architecture in ARCHITECTURES),
        {"architecture": "qwen35", "mtp": "built-in"},
        {"architecture": "qwen35", "mtp": "declared", "shards": 3},
        {"padding": 1},
        {"padding": 2000},
        {"end_token": "<|spare|>"},
        {"renamed": {"<|spare|>": "<|other|>"}},
        {"extra_tokens": {"<|tool|>": TokenType.CONTROL}},
        {"template": None},
    ],
)
def test_related_models_pair_both_ways(header, options):
    plain, other = header(), header(**options)
    assert why_not_a_model(other) is None
    assert why_not_a_draft(plain, other) is None
    assert why_not_a_draft(other, plain) is None


@pytest.mark.parametrize(
    ("options", "reason"), [({"shuffled": True}, "another tokenizer (token "), ({"tokenizer": "llama"}, "type llama")]
)
def test_another_tokenizer_is_refused_with_the_reason(header, options, reason):
    assert reason in why_not_a_draft(header(), header(**options))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"architecture": "qwen35", "mtp": "head-only"}, "MTP head"),
        ({"metadata": {"general.architecture": "clip"}}, "vision projector"),
        ({"metadata": {"llama.pooling_type": 1}}, "embedding model"),
        ({"metadata": {"llama.attention.causal": False}}, "embedding model"),
        ({"metadata": {"tokenizer.ggml.tokens": None}}, "no tokenizer"),
    ],
)
def test_files_that_cannot_generate_text(header, options, reason):
    assert reason in why_not_a_model(header(**options))
