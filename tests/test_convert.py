"""Converting a tiny safetensors checkpoint, served by a mock hub."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest
import safetensors.numpy
from numpy.typing import NDArray

from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.gguf.quantize import quantize
from specdec_cli.llama.library import llama_cpp
from specdec_cli.models.resolve import resolve_model
from specdec_cli.reporting import Reporter
from tests.mock_hub import (
    MockHub,
    RecordingReporter,
    hub_fixture,  # noqa: F401
    limit_file_size,
    resolve_in_child,
    tiny_checkpoint,
    tiny_tokenizer,
    tiny_weights,
)

REPO = "owner/tiny"
# Stops a child in the middle of its first tensor, until a line arrives on its stdin.
PAUSE_MIDWAY = """
from specdec_cli.models import convert
encode = convert._encode
def pause(*arguments):
    convert._encode = encode
    print("paused", flush=True)
    input()
    return encode(*arguments)
convert._encode = pause
"""


def resolve(reference: str = REPO) -> Path:
    return resolve_model(reference, Reporter(), 1)


def tensors(path: Path) -> dict[str, NDArray[Any]]:
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def metadata(path: Path) -> dict[str, Any]:
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def first_line(child: subprocess.Popen[str]) -> str:
    assert child.stdout is not None
    return child.stdout.readline().strip()


@pytest.fixture(autouse=True)
def published(hub: MockHub) -> None:
    hub.repos[REPO] = tiny_checkpoint()


@pytest.mark.parametrize(
    ("suffix", "stored_type", "tolerance"),
    [("", "Q8_0", 0.01), (":f16", "F16", 1e-6), (":Q4_K_M", "Q4_K", 0.1), (":q4_0", "Q4_0", 0.1)],
)
def test_each_quant_keeps_the_weights_and_loads_in_llama_cpp(suffix: str, stored_type: str, tolerance: float) -> None:
    path = resolve(REPO + suffix)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_norm.weight"]) == (stored_type, "F32")
    error = tensors(path)["blk.0.ffn_up.weight"] - tiny_weights()["model.layers.0.mlp.up_proj.weight"].astype(float)
    assert error.std() < tolerance
    assert not list(path.parent.glob("*.partial"))

    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    assert model
    ids = (ctypes.c_int32 * 8)()
    count = llama_cpp.llama_tokenize(llama_cpp.llama_model_get_vocab(model), b"abb<|end|>", 10, ids, 8, True, True)
    llama_cpp.llama_model_free(model)
    assert ids[:count] == [3, 2, 0]


def test_tensors_are_renamed_and_only_queries_and_keys_are_reordered() -> None:
    converted = tensors(resolve(f"{REPO}:F16"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for source_name, weights in tiny_weights().items():
        rows = list(range(len(weights)))
        if "q_proj" in source_name or "k_proj" in source_name:
            rows = [head + pair + half for head in rows[::64] for pair in range(32) for half in (0, 32)]
        name = names.get_name(source_name, try_suffixes=(".weight",))
        np.testing.assert_allclose(converted.pop(str(name)), weights[rows].astype(float), atol=1e-7)
    assert converted == {}


def test_the_metadata_describes_the_model_and_its_tokenizer(hub: MockHub) -> None:
    hub.repos[REPO]["generation_config.json"] = b'{"temperature": 0.5, "top_k": 20}'
    expected = {
        "llama.rope.freq_base": 130000,
        "llama.context_length": 128,
        "llama.attention.head_count_kv": 2,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": ["<|end|>", "a", "b", "ab", "Ċ", "<tool>", "[PAD6]", "[PAD7]"],
        "tokenizer.ggml.token_type": [3, 1, 1, 1, 1, 4, 5, 5],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": "{{ messages }}",
    }
    found = metadata(resolve())
    assert {key: found[key] for key in expected} == expected


def test_the_rope_base_is_read_from_a_rope_section(hub: MockHub) -> None:
    hub.repos[REPO] = tiny_checkpoint(config={"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})
    assert metadata(resolve())["llama.rope.freq_base"] == 5e5


def test_an_untied_head_in_a_second_weight_file_is_kept(hub: MockHub) -> None:
    files = hub.repos[REPO] = tiny_checkpoint(config={"tie_word_embeddings": False})
    files["model-00001-of-00002.safetensors"] = files.pop("model.safetensors")
    files["model-00002-of-00002.safetensors"] = safetensors.numpy.save({"lm_head.weight": np.ones((8, 256), "f4")})
    assert (tensors(resolve(f"{REPO}:F16"))["output.weight"] == 1).all()


@pytest.mark.parametrize(
    ("config", "tokenizer", "reason"),
    [
        ({"architectures": ["Qwen2ForCausalLM"]}, {}, "Qwen2ForCausalLM, not llama"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "rope scaling"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "rope scaling"),
        ({"attention_bias": True}, {}, "attention_bias"),
        ({"hidden_act": "gelu"}, {}, "activation"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ({"vocab_size": 4}, {}, "more tokens"),
        ({"intermediate_size": 100}, {}, "multiples of 32"),
        ({"hidden_size": None}, {}, "malformed"),
        ({}, {"pre_tokenizer": None}, "tokenizer"),
        ({}, {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False}}, "tokenizer"),
        ({}, {"normalizer": {"type": "NFC"}}, "tokenizer"),
        ({}, {"model": tiny_tokenizer()["model"] | {"ignore_merges": True}}, "tokenizer"),
    ],
)
def test_other_models_are_refused_before_their_weights_download(
    hub: MockHub, config: dict[str, Any], tokenizer: dict[str, Any], reason: str
) -> None:
    hub.repos[REPO] = tiny_checkpoint(config, tokenizer)
    with pytest.raises(SpecdecError, match=f"cannot be converted: .*{reason}.*Name a GGUF repo"):
        resolve()
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_norm.weight", "model.norm.weight"])
def test_an_extra_or_misshapen_tensor_is_refused(hub: MockHub, tmp_path: Path, name: str) -> None:
    hub.repos[REPO] = tiny_checkpoint(weights={name: np.ones(64, "f4")})
    with pytest.raises(SpecdecError, match=name):
        resolve()
    assert not list(tmp_path.rglob("*.gguf*"))


def test_cut_off_weights_are_named(hub: MockHub) -> None:
    hub.repos[REPO]["model.safetensors"] = hub.repos[REPO]["model.safetensors"][:-1]
    with pytest.raises(SpecdecError, match=r"is damaged.*Delete it"):
        resolve()


def test_an_unknown_quant_lists_the_known_ones(hub: MockHub) -> None:
    with pytest.raises(UsageError, match="Q8_0, F16, Q4_K_M, Q4_0, but not to Q3_K"):
        resolve(f"{REPO}:q3_k")
    assert "model.safetensors" not in hub.downloads


def test_a_model_is_converted_once_with_progress(hub: MockHub, tmp_path: Path) -> None:
    first, second = RecordingReporter(), RecordingReporter()
    path = resolve_model(REPO, first, 1)
    total, amounts = first.tasks["Converting tiny"]
    assert total == sum(amounts) == sum(weights.size for weights in tiny_weights().values())
    hub.requests.clear()
    assert resolve(f"{REPO}:F16") != path
    shutil.rmtree(tmp_path / "hf")
    assert resolve_model(f"{REPO}:q8_0", second, 1) == path
    assert (hub.requests, second.notices, second.tasks) == ([], [], {})


def test_a_killed_conversion_is_neither_trusted_nor_kept(tmp_path: Path) -> None:
    child = resolve_in_child(REPO, before=PAUSE_MIDWAY)
    assert first_line(child) == "paused"
    child.kill()
    child.communicate()
    assert [path.suffix for path in tmp_path.rglob("*.gguf*")] == [".partial"]
    assert len(tensors(resolve())) == len(tiny_weights())
    assert [path.suffix for path in tmp_path.rglob("*.gguf*")] == [".gguf"]


def test_a_second_run_waits_for_the_first_conversion() -> None:
    first = resolve_in_child(REPO, before=PAUSE_MIDWAY)
    assert first_line(first) == "paused"
    second = resolve_in_child(REPO, before="reporter.notice = lambda message: print(message, flush=True)")
    assert first_line(second).startswith("Waiting for another run")
    path, errors = first.communicate("\n")
    assert second.communicate() == (path, errors)
    assert len(tensors(Path(path.strip()))) == len(tiny_weights())


def test_a_disk_that_fills_during_a_conversion_leaves_nothing(tmp_path: Path) -> None:
    resolve().unlink()
    _, errors = resolve_in_child(f"{REPO}:Q4_0", before=limit_file_size(100_000)).communicate()
    assert errors.startswith(f"Could not convert {REPO}") and errors.count("\n") == 1
    assert not list(tmp_path.rglob("*.gguf*"))


def test_an_unwritable_cache_folder_is_found_before_the_weights_download(hub: MockHub, tmp_path: Path) -> None:
    (tmp_path / "cache").touch()
    with pytest.raises(SpecdecError, match=r"Could not convert.*XDG_CACHE_HOME"):
        resolve()
    assert "model.safetensors" not in hub.downloads


def test_a_failure_of_the_quantiser_gives_its_reason(tmp_path: Path) -> None:
    with pytest.raises(SpecdecError, match=r"could not write the Q4_0 model \(.*requantizing"):
        quantize(resolve(), tmp_path / "again.gguf", "Q4_0", 1, lambda amount: None)
