"""What a GGUF's header says about multi-token prediction (MTP) heads."""

from specdec_cli.llama.gguf.header import Header

# llama.cpp has a graph for these architectures' heads. Asking any other for one aborts the process.
MTP_ARCHITECTURES = frozenset(
    {
        *("bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "deepseek41", "glm-dsa", "glm4moe"),
        *("glm5-next", "hy_v3", "mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp"),
        *("step35", "xing4_0"),
    }
)
_WITH_SEVERAL_HEADS = ("deepseek41", "hy_v3", "mimo2", "step35")  # The others abort on more than one.


def why_no_head(header: Header) -> str | None:
    heads = header.count("nextn_predict_layers")
    if not heads:
        return "it has no MTP head"
    if header.architecture not in MTP_ARCHITECTURES or (heads > 1 and header.architecture not in _WITH_SEVERAL_HEADS):
        return f"specdec cannot run this kind of {header.architecture} head"
    if f"blk.{header.count('block_count') - heads}.nextn.eh_proj.weight" not in header.all_tensors:
        return "it declares an MTP head, but the head's tensors are not in the file"
    return None


def is_head_only(header: Header) -> bool:
    """A head in a file of its own lacks the first layer. llama.cpp loads it as a model, and crashes when it runs."""
    has_first_layer = any(name.startswith("blk.0.") for name in header.all_tensors)
    return header.architecture == "gemma4-assistant" or (
        header.count("nextn_predict_layers") > 0 and not has_first_layer
    )


def why_not_the_head_of(target: Header, head: Header) -> str | None:
    if head.architecture == "gemma4-assistant":
        return "it is a Gemma 4 assistant, a kind of MTP head that specdec cannot run"
    if (head.architecture, head.count("embedding_length")) != (target.architecture, target.count("embedding_length")):
        return f"it is the MTP head of another model (a {head.architecture}, {head.count('embedding_length')} wide)"
    return why_no_head(head)
