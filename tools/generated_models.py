"""Writes a target and a draft with the shapes and weight types of real models, where none can be downloaded.

Each token has a few likely successors, written into the embeddings and the output layer. The draft holds a blurred
copy of their odds, and random layers make them depend on the context. So the passes cost what real ones do, and the
draft is right about as often as a good real one. The text means nothing, and seldom repeats itself.
"""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import typer
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

SUCCESSORS = 4
MEAN_GAP, DRAFT_BLUR = 2.2, 0.9  # In nats: between the logits of one successor and the next, and of the draft's error.
TOP_LOGIT = 36.0  # Well above what a token gets from its likeness to others.
LAYER_NOISE = 0.5  # All the layers' contribution, against the embedding.
CODE_WIDTH = 1024  # The part of an embedding that tells its token.
CHUNK_ROWS = 8192
SCALE_OFFSETS = {Type.Q4_K: 0, Type.Q6_K: 208, Type.Q8_0: 0}  # Of the float16 scale, in a block.
CONTROL_TOKENS = ("<unk>", "<s>", "</s>")


class Shape(NamedTuple):
    layers: int
    width: int
    feed_forward: int
    heads: int
    cached_heads: int
    type: Type


# The vocabulary, the target and the draft. The targets follow Llama 3 and Qwen2.5, and the draft Llama 3.2 1B.
SIZES = {
    "small": (8192, Shape(8, 1024, 2048, 8, 2, Type.Q4_K), Shape(2, 1024, 1024, 8, 2, Type.Q8_0)),
    "8b": (128256, Shape(32, 4096, 14336, 32, 8, Type.Q4_K), Shape(16, 2048, 8192, 32, 8, Type.Q8_0)),
    "14b": (152064, Shape(48, 5120, 13824, 40, 8, Type.Q4_K), Shape(16, 2048, 8192, 32, 8, Type.Q8_0)),
    "32b": (152064, Shape(64, 5120, 27648, 40, 8, Type.Q4_K), Shape(16, 2048, 8192, 32, 8, Type.Q8_0)),
}


def random_weights(generator: np.random.Generator, rows: int, columns: int, type: Type, gain: float) -> NDArray:
    """Blocks of random bytes, scaled so that a product has `gain` times the size of its input."""
    values, size = gguf.GGML_QUANT_SIZES[type]
    blocks = generator.integers(0, 256, (rows * columns // values, size), np.uint8)
    scales = blocks[:, SCALE_OFFSETS[type] :][:, : 4 if type == Type.Q4_K else 2]
    unit = np.array([1, 7.5][: scales.shape[1] // 2])  # Q4_K's second scale takes away the mean of its values.
    if type == Type.Q4_K:
        blocks[:, 4:16] = 0xFF
    scales[:] = unit.astype(np.float16).view(np.uint8)
    spread = gguf.dequantize(blocks[:256], type).std()
    scales[:] = (unit * gain / columns**0.5 / spread).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def write_model(path: Path, shape: Shape, codes: NDArray, predecessors: NDArray, logits: NDArray) -> None:
    """`logits[k, token]` is what `token` gets after `predecessors[k, token]`."""
    generator, vocabulary, width = np.random.default_rng(shape.layers), len(codes), shape.width
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    _add_metadata(writer, shape, vocabulary)

    def table(rows_of) -> NDArray:
        chunks = (rows_of(slice(start, start + CHUNK_ROWS)) for start in range(0, vocabulary, CHUNK_ROWS))
        quantised = np.concatenate([gguf.quantize(chunk.astype(np.float32), Type.Q8_0) for chunk in chunks])
        return np.pad(quantised, ((0, 0), (0, quantised.shape[1] * (width - CODE_WIDTH) // CODE_WIDTH)))

    gain = ((1 + LAYER_NOISE**2) / width / CODE_WIDTH) ** 0.5
    output = table(lambda rows: gain * np.einsum("kt,ktc->tc", logits[:, rows], codes[predecessors[:, rows]]))
    writer.add_tensor("output.weight", output, raw_dtype=Type.Q8_0)
    writer.add_tensor(
        "token_embd.weight", table(lambda rows: codes[rows] * (width / CODE_WIDTH) ** 0.5), raw_dtype=Type.Q8_0
    )
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    cached, share = width // shape.heads * shape.cached_heads, LAYER_NOISE / shape.layers**0.5
    matrices = {
        "attn_q": (width, width, 1.5),
        "attn_k": (cached, width, 1.5),
        "attn_v": (cached, width, 1),
        "attn_output": (width, width, share),
        "ffn_gate": (shape.feed_forward, width, 1),
        "ffn_up": (shape.feed_forward, width, 1),
        "ffn_down": (width, shape.feed_forward, share),
    }
    drawn = {}
    for layer in range(shape.layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        for name, (rows, columns, gain) in matrices.items():
            # Q4_K_M keeps half of these in Q6_K.
            type = Type.Q6_K if shape.type == Type.Q4_K and name in ("attn_v", "ffn_down") and layer % 2 else shape.type
            if (name, type) not in drawn:  # Each layer takes other rows of one draw, which is much quicker.
                drawn[name, type] = random_weights(generator, rows + shape.layers, columns, type, gain)
            writer.add_tensor(f"blk.{layer}.{name}.weight", drawn[name, type][layer : layer + rows], raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".part").rename(path)


def _add_metadata(writer: gguf.GGUFWriter, shape: Shape, vocabulary: int) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.cached_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    plain = [f"\u2581w{index}" for index in range(vocabulary - len(CONTROL_TOKENS) - 257)] + ["\u2581"]
    writer.add_token_list([*CONTROL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *plain])
    kinds = [gguf.TokenType.CONTROL] * len(CONTROL_TOKENS) + [gguf.TokenType.BYTE] * 256
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * len(plain))
    # Ending with the prompt's length starts each answer from another token.
    writer.add_chat_template("{% for m in messages %}{{ m.content }}\n{{ m.content | length }}{% endfor %}")


def main(size: str, folder: Path) -> None:
    vocabulary, target, draft = SIZES[size]
    generator = np.random.default_rng(0)
    codes = 2 * generator.integers(0, 2, (vocabulary, CODE_WIDTH), np.int8) - 1
    predecessors = np.array([generator.permutation(vocabulary) for _ in range(SUCCESSORS)])
    gaps = generator.exponential(MEAN_GAP, predecessors.shape)
    logits = np.take_along_axis(TOP_LOGIT + gaps[0] - gaps.cumsum(axis=0), predecessors, axis=1)
    blurred = logits + generator.normal(0, DRAFT_BLUR, logits.shape)
    folder.mkdir(parents=True, exist_ok=True)
    for name, shape, odds in (("draft", draft, blurred), ("target", target, logits)):
        odds[:, : len(CONTROL_TOKENS) + 256] = 0  # No end token, and no broken character.
        write_model(folder / f"{name}.gguf", shape, codes, predecessors, odds.astype(np.float32))


if __name__ == "__main__":
    typer.run(main)
