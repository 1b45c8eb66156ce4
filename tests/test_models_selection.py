"""Which file of a repo a selector names."""

import pytest

from specdec_cli.errors import UsageError
from specdec_cli.models.reference import HubReference
from specdec_cli.models.selection import choose_model, models_among

REPO = [
    "README.md",
    "Qwen3-8B-BF16.gguf",
    "Qwen3-8B-IQ4_XS.gguf",
    "Qwen3-8B-Q4_0.gguf",
    "Qwen3-8B-Q4_0_4_8.gguf",
    "Qwen3-8B-Q4_K_M.gguf",
    "Qwen3-8B-UD-Q4_K_XL.gguf",
    "qwen3-8b.q5_k_s.GGUF",
    "Q6_K/model.gguf",
    "Q8_0/Qwen3-8B-Q8_0-00002-of-00002.gguf",
    "Q8_0/Qwen3-8B-Q8_0-00001-of-00002.gguf",
    "mmproj-F16.gguf",
    "mtp-Qwen3-8B-Q4_K_M.gguf",
    "eagle3-Qwen3-8B-Q4_0.gguf",
    "dflash-Qwen3-8B-Q8_0.gguf",
    "imatrix.gguf",
]
SHARDS = ("Q8_0/Qwen3-8B-Q8_0-00001-of-00002.gguf", "Q8_0/Qwen3-8B-Q8_0-00002-of-00002.gguf")


def choose(filenames: list[str], selector: str | None) -> tuple[str, ...]:
    return choose_model(models_among(filenames), HubReference("owner/repo", selector)).files


@pytest.mark.parametrize(
    ("selector", "files"),
    [
        (None, ("Qwen3-8B-Q4_K_M.gguf",)),
        ("q4_k_m", ("Qwen3-8B-Q4_K_M.gguf",)),
        ("Q4_0", ("Qwen3-8B-Q4_0.gguf",)),
        ("bf16", ("Qwen3-8B-BF16.gguf",)),
        ("IQ4_XS", ("Qwen3-8B-IQ4_XS.gguf",)),
        ("UD-Q4_K_XL", ("Qwen3-8B-UD-Q4_K_XL.gguf",)),
        ("Q4_K_XL", ("Qwen3-8B-UD-Q4_K_XL.gguf",)),
        ("Q5_K_S", ("qwen3-8b.q5_k_s.GGUF",)),
        ("Q6_K", ("Q6_K/model.gguf",)),
        ("Q8_0", SHARDS),
        ("qwen3-8b-q8_0", SHARDS),
    ],
)
def test_a_selector_names_its_files(selector: str | None, files: tuple[str, ...]) -> None:
    assert choose(REPO, selector) == files


@pytest.mark.parametrize("selector", ["Q4_K", "F16", "Q4_XS", "mmproj-F16", "imatrix"])
def test_a_near_miss_lists_what_there_is(selector: str) -> None:
    with pytest.raises(UsageError, match=f"has no {selector} model") as error:
        choose(REPO, selector)
    choices = str(error.value).rpartition(": ")[2].rstrip(".").split(", ")
    assert sorted(choices) == ["BF16", "IQ4_XS", "Q4_0", "Q4_0_4_8", "Q4_K_M", "Q5_K_S", "Q6_K", "Q8_0", "UD-Q4_K_XL"]


def test_a_whole_model_may_have_mtp_in_its_name() -> None:
    assert choose(["mtp/m-MTP-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"], None) == ("mtp/m-MTP-Q4_K_M.gguf",)


def test_the_only_model_needs_no_quant() -> None:
    assert choose(["model-q8_0.gguf", "mmproj-f16.gguf"], None) == ("model-q8_0.gguf",)


def test_without_the_default_quant_the_user_chooses() -> None:
    with pytest.raises(UsageError, match=r"no Q4_K_M model.*F16, Q8_0"):
        choose(["model-f16.gguf", "model-q8_0.gguf"], None)


def test_two_models_of_one_quant_are_told_apart_by_name() -> None:
    files = ["coder-1.5b-q4_k_m.gguf", "coder-32b-q4_k_m.gguf"]
    with pytest.raises(UsageError, match=r"more than one Q4_K_M model.*coder-1\.5b-q4_k_m, coder-32b-q4_k_m"):
        choose(files, "Q4_K_M")
    assert choose(files, "coder-32b-q4_k_m") == ("coder-32b-q4_k_m.gguf",)


def test_a_model_published_whole_and_split_counts_once() -> None:
    files = ["m-q8_0-00001-of-00002.gguf", "m-q8_0.gguf", "m-q8_0-00002-of-00002.gguf"]
    assert choose(files, "Q8_0") == ("m-q8_0.gguf",)
