"""Writes tiny random GGUFs that real llama.cpp loads and runs."""

from pathlib import Path

import gguf
import numpy as np
from gguf import TokenType

from specdec_cli.llama.gguf.quantize import quantize
from tests import tiny_weights

ARCHITECTURES = ("llama", "moe", "gemma3", "mamba", "lfm2", "qwen35")
DRAFT_NOISE = 0.12  # With the target's seed, the top tokens agree 50 to 80% of the time.

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Ids 0 to 255 are the bytes. One merged token follows, then these, then any `extra_tokens` and `padding`.
SPECIAL_TOKENS = {
    "<|endoftext|>": TokenType.CONTROL,
    "<|im_start|>": TokenType.CONTROL,
    "<|im_end|>": TokenType.CONTROL,
    "<|begin|>": TokenType.CONTROL,
    "<|spare|>": TokenType.CONTROL,
    "<think>": TokenType.USER_DEFINED,
    "</think>": TokenType.USER_DEFINED,
}
BLANK_LINE, END_OF_TEXT, IM_START, IM_END, BOS, SPARE, THINK, END_THINK = range(256, 264)
VOCABULARY_SIZE = 264

_RARELY, _NEVER = -6.0, -40.0


def write_model(
    path,
    architecture="llama",
    *,
    seed=0,
    noise=0.0,
    weights="Q8_0",
    context_length=4096,
    window=64,
    mtp=None,
    ends=False,
    padding=0,
    shuffled=False,
    end_token="<|im_end|>",
    renamed=None,
    extra_tokens=None,
    tokenizer="gpt2",
    add_bos=False,
    template=CHATML,
    metadata=None,
    extra_tensor=None,
    shards=1,
) -> Path:
    """Returns the file to load, which with `shards` is the first shard.

    weights: "Q8_0", "Q5_0", "Q4_0", "F16", "BF16" or "F32"; or "Q4_K_M", which is 256 wide and starts a process.
    window: gemma3's sliding window.
    mtp: for qwen35, "built-in", "declared" (but missing) or "head-only". The trunk is the same in each.
    ends: whether the model sometimes picks `end_token`. It never picks another special token.
    padding: unused ids at the end, which have no text and which the model sometimes picks.
    shuffled: the same model, with its tokens at other ids.
    end_token: the EOS, such as "<|spare|>". llama.cpp also ends on <|im_end|> and <|endoftext|> by name.
    renamed: new spellings of special tokens, such as {"<|spare|>": "<|other|>"}.
    extra_tokens: {spelling: gguf.TokenType}.
    tokenizer: "gpt2" (byte-level BPE) or "llama" (SentencePiece, in which 256 is the space).
    metadata: values by full key, which win over the usual ones.
    extra_tensor: the name of a tensor that llama.cpp does not expect.
    """
    path = Path(path)
    special = SPECIAL_TOKENS | (extra_tokens or {})
    tokens = _plain_tokens(tokenizer) + [((renamed or {}).get(text, text), kind) for text, kind in special.items()]
    tokens += [(f"[PAD{index}]", TokenType.UNUSED) for index in range(padding)]
    eos = END_OF_TEXT + list(special).index(end_token)
    biases = [0.0 if 32 <= byte < 127 or byte == 10 else _RARELY for byte in range(256)]
    biases += [0.0] + [_NEVER] * len(special) + [0.0] * padding
    biases[eos] = 4.0 if ends else _NEVER

    model = tiny_weights.Builder(seed, noise, width=256 if weights == "Q4_K_M" else 64)
    assert mtp in (None, "built-in", "declared", "head-only") and (architecture == "qwen35" or not mtp)
    {
        "llama": lambda: tiny_weights.llama(model, biases),
        "moe": lambda: tiny_weights.llama(model, biases, experts=True),
        "gemma3": lambda: tiny_weights.gemma3(model, biases, window),
        "mamba": lambda: tiny_weights.mamba(model, biases),
        "lfm2": lambda: tiny_weights.lfm2(model, biases),
        "qwen35": lambda: tiny_weights.qwen35(model, biases, mtp),
    }[architecture]()
    if extra_tensor:
        model.tensors[extra_tensor] = np.ones(model.width)
    order = (np.random.default_rng(0).permutation(len(tokens)) if shuffled else np.arange(len(tokens))).tolist()
    for name in ("token_embd.weight", "output.weight"):
        model.tensors[name] = model.tensors[name][order]

    family = "llama" if architecture == "moe" else architecture
    keys = {f"{family}.{key}": value for key, value in model.keys.items()} | {
        f"{family}.context_length": context_length,
        "general.name": f"tiny {architecture}",
        "general.file_type": int(_file_type(weights)),
        "tokenizer.ggml.model": tokenizer,
        "tokenizer.ggml.tokens": [tokens[token][0] for token in order],
        "tokenizer.ggml.token_type": [int(tokens[token][1]) for token in order],
        "tokenizer.ggml.bos_token_id": order.index(BOS),
        "tokenizer.ggml.eos_token_id": order.index(eos),
        "tokenizer.ggml.add_bos_token": add_bos,
        "tokenizer.chat_template": template,
    }
    if tokenizer == "gpt2":
        keys |= {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.merges": ["\u010a \u010a"]}
    else:
        keys |= {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.unknown_token_id": order.index(SPARE)}
    keys |= metadata or {}

    if weights != "Q4_K_M":
        return _write(path, family, keys, model.tensors, weights, shards)
    assert shards == 1
    source = _write(path.with_suffix(".f16"), family, keys, model.tensors, "F16", shards)
    quantize(source, path, weights, 1, lambda _written: None)
    source.unlink()
    return path


def _file_type(weights):
    return gguf.LlamaFileType["ALL_F32" if weights == "F32" else f"MOSTLY_{weights}"]


def _plain_tokens(tokenizer):
    if tokenizer == "llama":
        return [(f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)] + [("\u2581", TokenType.NORMAL)]
    # Byte-level BPE spells the bytes that do not print with the characters from U+0100 on.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    spellings = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    return [(spelling, TokenType.NORMAL) for spelling in [*spellings, spellings[10] * 2]]


def _write(path, family, keys, tensors, weights, shards):
    path.parent.mkdir(parents=True, exist_ok=True)
    per_shard = -(-len(tensors) // shards) if shards > 1 else 0
    writer = gguf.GGUFWriter(path, family, split_max_tensors=per_shard)
    for key, value in keys.items():
        if value is not None:
            is_count = type(value) is int and value >= 0  # The writer would choose a signed type.
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        stays_float = tensor.ndim == 1 or any(part in name for part in ("conv1d", ".conv.", "gate_inp"))
        kind = gguf.GGMLQuantizationType["F32" if stays_float or name.endswith("ssm_a") else weights]
        writer.add_tensor(name, gguf.quantize(tensor.astype(np.float32), kind), raw_dtype=kind)
    assert len(writer.tensors) == shards, "the tensors do not divide into that many shards"
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
