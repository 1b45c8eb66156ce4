"""LongRoPE models, such as Phi-3.5, hold one set of rotation factors for short contexts and one for long ones.

llama.cpp picks a set by comparing the cache's size with the model's original context length. Our cache grows, and old
keys must not meet queries of the other set. So the set is chosen once, by the context limit, and the length that
llama.cpp compares with is overridden to match.
"""

from typing import Any, Literal

from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import llama_cpp

RopeFactors = Literal["short", "long"]

_KEY = "rope.scaling.original_context_length"


def original_context(header: Header) -> int:
    return header.count(_KEY) or header.count("context_length")


def choose_factors(header: Header, ctx_size: int | None) -> RopeFactors | None:
    if not any("rope_factors_long" in name for name in header.all_tensors):
        return None
    return "long" if (ctx_size or header.count("context_length")) > original_context(header) else "short"


def metadata_overrides(header: Header, factors: RopeFactors) -> Any:
    overrides: Any = (llama_cpp.llama_model_kv_override * 2)()  # An empty key ends the list.
    overrides[0].tag, overrides[0].key = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, f"{header.architecture}.{_KEY}".encode()
    overrides[0].value.val_i64 = 1 if factors == "long" else 2**31 - 1
    return overrides
