"""Whether a file is a model that generates text, and whether it can draft for a target. Reads headers only."""

from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.gguf.heads import is_head_only

# Related models rename or add special tokens. A guess that means something else to the target is merely rejected.
MAX_DIFFERENT_SHARE = 0.02
SPOT_CHECKS = 1024
_HEAD_ARCHITECTURES = {
    "eagle3": "an EAGLE-3 head",
    "dflash": "a DFlash head",
    "clip": "a vision projector",
}


def why_not_a_model(header: Header) -> str | None:
    if header.architecture in _HEAD_ARCHITECTURES:
        return f"it is {_HEAD_ARCHITECTURES[header.architecture]}, not a language model"
    if not header.all_tensors:
        return "it holds no weights"
    if is_head_only(header):
        return "it is an MTP head, not a language model"
    if not header.vocabulary_size or header.metadata.get("tokenizer.ggml.model") in ("none", "no_vocab"):
        return "it has no tokenizer"
    causal = header.metadata.get(f"{header.architecture}.attention.causal", True)
    if not causal or header.count("pooling_type"):
        return "it is an embedding model"
    return None


def why_not_a_draft(target: Header, draft: Header) -> str | None:
    """Sizes may differ by any amount of padding: only the ids that both models have are compared."""
    kinds = [header.metadata.get("tokenizer.ggml.model") for header in (draft, target)]
    if kinds[0] != kinds[1]:
        return f"its tokenizer is of type {kinds[0]}, and the target's of type {kinds[1]}"
    shared = min(target.vocabulary_size, draft.vocabulary_size)
    # A sample tells a few renamed tokens from another tokenizer, in a hundredth of the time that all would take.
    sample = range(0, shared, max(1, shared // SPOT_CHECKS))
    different = [token for token in sample if target.token(token) != draft.token(token)]
    if len(different) <= MAX_DIFFERENT_SHARE * len(sample):
        return None
    token = different[len(different) // 2]
    ours, theirs = (header.token(token).decode(errors="replace") for header in (target, draft))
    return f"it has another tokenizer (token {token} is {theirs!r} there, and {ours!r} in the target)"
