"""Random weights for each architecture, scaled so that the text is varied and depends on all that came before."""

import zlib

import numpy as np

HEADS, KV_HEADS, LAYERS, EXPERTS = 4, 2, 2, 4  # With one KV head, every order of the cache would be the same.
STATE, CONV, RANK = 32, 4, 32
# No layer writes to column 0 of the residual stream, so it stays positive and the output matrix can use it as a bias.
BIAS_INPUT = 2.0
LOGIT_SCALE = 4.0
SUCCESSOR_LEAD = 10.0


class Builder:
    """Each tensor has its own random stream, so no option changes the tensors that it does not concern."""

    def __init__(self, seed, noise, width):
        self.seed, self.noise, self.width = seed, noise, width
        self.heads, self.head_width = HEADS, width // 2
        self.tensors = {}
        self.keys = {"embedding_length": width, "block_count": LAYERS, "attention.layer_norm_rms_epsilon": 1e-5}

    def random(self, name, *shape):
        def draw(stream):
            generator = np.random.default_rng([self.seed, zlib.crc32(name.encode()), stream])
            return generator.standard_normal(shape, np.float32)

        return draw(0) + self.noise * draw(1) if self.noise else draw(0)

    def matrix(self, name, *shape, gain=1.0):
        self.tensors[f"{name}.weight"] = values = self.random(name, *shape) * (gain / shape[-1] ** 0.5)
        if shape[-1] == self.width:
            values[..., 0] = 0  # Reading the constant would favour the same few tokens everywhere.
        return values

    def residual(self, name, *shape, gain=1.0):
        self.matrix(name, *shape, gain=gain)[..., 0, :] = 0

    def norms(self, *names, size=None, gain=1.0):
        self.tensors |= {f"{name}.weight": np.full(size or self.width, gain) for name in names}

    def embeddings(self, biases, final_norm="output_norm", scale=1.0):
        rows = self.matrix("token_embd", len(biases), self.width, gain=scale * self.width**0.5)
        rows[:, 0] = scale * BIAS_INPUT
        output = self.matrix("output", len(biases), self.width, gain=LOGIT_SCALE)
        # Each character favours the next of one long cycle. Random favourites would form short cycles.
        cycle = np.random.default_rng(self.seed).permutation(np.arange(32, 127))
        output[np.roll(cycle, -1)] += rows[cycle] * (SUCCESSOR_LEAD / (scale * self.width))
        output[:, 0] = biases
        self.norms(final_norm)

    def attention(self, block, gain=1.0, normed=False, gated=False):
        self.keys |= {"attention.head_count": self.heads, "attention.head_count_kv": KV_HEADS}
        self.keys |= {"attention.key_length": self.head_width, "attention.value_length": self.head_width}
        # Sharp attention picks out single tokens. An average over the text would soon stop changing.
        sharpness = 3.0
        self.matrix(
            f"{block}.attn_q", self.heads * self.head_width * (1 + gated), self.width, gain=1.0 if normed else sharpness
        )
        self.matrix(f"{block}.attn_k", KV_HEADS * self.head_width, self.width)
        self.matrix(f"{block}.attn_v", KV_HEADS * self.head_width, self.width)
        self.residual(f"{block}.attn_output", self.width, self.heads * self.head_width, gain=gain)
        if normed:
            self.norms(f"{block}.attn_q_norm", size=self.head_width, gain=sharpness)
            self.norms(f"{block}.attn_k_norm", size=self.head_width)

    def feed_forward(self, block, gain=1.0, norm="ffn_norm", experts=False):
        hidden = self.keys["feed_forward_length"] = 2 * self.width
        suffix, stack = ("_exps", (EXPERTS,)) if experts else ("", ())
        self.norms(f"{block}.attn_norm", f"{block}.{norm}")
        self.matrix(f"{block}.ffn_gate{suffix}", *stack, hidden, self.width)
        self.matrix(f"{block}.ffn_up{suffix}", *stack, hidden, self.width)
        self.residual(f"{block}.ffn_down{suffix}", *stack, self.width, hidden, gain=gain)
        if experts:
            self.keys |= {"expert_count": EXPERTS, "expert_used_count": 2}
            self.matrix(f"{block}.ffn_gate_inp", EXPERTS, self.width)


BLOCKS = [f"blk.{layer}" for layer in range(LAYERS)]
HEAD_BLOCK = f"blk.{LAYERS}"


def llama(model, biases, experts=False):
    model.embeddings(biases)
    for block in BLOCKS:
        model.attention(block, gain=1.2)
        model.feed_forward(block, gain=0.7, experts=experts)


def gemma3(model, biases, window):
    model.embeddings(biases, scale=model.width**-0.5)  # Gemma multiplies embeddings by the root of the width.
    model.keys |= {"attention.sliding_window": window, "attention.sliding_window_pattern": 2}
    for block in BLOCKS:
        model.attention(block, normed=True)
        model.feed_forward(block)
        model.norms(f"{block}.post_attention_norm", f"{block}.post_ffw_norm", gain=0.5)


def mamba(model, biases):
    inner = 2 * model.width
    model.embeddings(biases)
    model.keys |= {"ssm.conv_kernel": CONV, "ssm.inner_size": inner}
    model.keys |= {"ssm.state_size": STATE, "ssm.time_step_rank": RANK}
    for block in BLOCKS:
        model.norms(f"{block}.attn_norm")
        model.matrix(f"{block}.ssm_in", 2 * inner, model.width)
        model.matrix(f"{block}.ssm_conv1d", inner, CONV)
        model.matrix(f"{block}.ssm_x", RANK + 2 * STATE, inner)
        model.matrix(f"{block}.ssm_dt", inner, RANK)
        model.residual(f"{block}.ssm_out", model.width, inner, gain=2.0)
        model.tensors |= {
            f"{block}.ssm_conv1d.bias": np.zeros(inner),
            f"{block}.ssm_dt.bias": np.full(inner, -3.0),
            f"{block}.ssm_a": -np.tile(np.geomspace(0.05, 10, STATE), (inner, 1)),  # Memories from long to short.
            f"{block}.ssm_d": np.ones(inner),
        }


def lfm2(model, biases):
    model.heads = 2  # Its queries must be as wide as the model.
    model.embeddings(biases, final_norm="token_embd_norm")
    model.matrix("blk.0.shortconv.conv", model.width, 3)
    model.matrix("blk.0.shortconv.in_proj", 3 * model.width, model.width)
    model.residual("blk.0.shortconv.out_proj", model.width, model.width, gain=0.5)
    model.attention("blk.1", gain=1.2, normed=True)
    for block in BLOCKS:
        model.feed_forward(block, gain=0.7)
    model.keys |= {"shortconv.l_cache": 3, "attention.head_count_kv": [0, KV_HEADS]}


def qwen35(model, biases, mtp):
    """The layers are weak, so that the last token alone, which the head sees, often decides the next."""
    values, mixed = 2 * STATE, 4 * STATE
    model.embeddings(biases)
    model.keys |= {"full_attention_interval": 2, "rope.dimension_sections": [model.head_width // 4] * 4}
    model.keys |= {"ssm.conv_kernel": CONV, "ssm.inner_size": values, "ssm.state_size": STATE}
    model.keys |= {"ssm.group_count": 1, "ssm.time_step_rank": 2}
    model.matrix("blk.0.attn_qkv", mixed, model.width)
    model.matrix("blk.0.attn_gate", values, model.width)
    model.matrix("blk.0.ssm_conv1d", mixed, CONV)
    model.matrix("blk.0.ssm_alpha", 2, model.width)
    model.matrix("blk.0.ssm_beta", 2, model.width)
    model.norms("blk.0.ssm_norm", size=STATE)
    model.residual("blk.0.ssm_out", model.width, values, gain=0.5)
    model.tensors |= {"blk.0.ssm_dt.bias": np.zeros(2), "blk.0.ssm_a": np.array([-0.002, -0.1])}
    model.attention("blk.1", gain=1.2, normed=True, gated=True)
    for block in BLOCKS:
        model.feed_forward(block, gain=0.1, norm="post_attention_norm")
    if mtp:
        model.keys |= {"block_count": LAYERS + 1, "nextn_predict_layers": 1}
    if mtp == "head-only":
        model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith("blk.")}
    if mtp in ("built-in", "head-only"):
        _mtp_head(model)


def _mtp_head(model):
    """Passes the token through, disturbed by the hidden row and by attention over the head's own cache."""
    model.attention(HEAD_BLOCK, gain=0.4, normed=True, gated=True)
    model.feed_forward(HEAD_BLOCK, gain=0.1, norm="post_attention_norm")
    model.norms(f"{HEAD_BLOCK}.nextn.enorm", f"{HEAD_BLOCK}.nextn.hnorm")
    model.residual(f"{HEAD_BLOCK}.nextn.eh_proj", model.width, 2 * model.width, gain=0.25)
    model.tensors[f"{HEAD_BLOCK}.nextn.eh_proj.weight"][:, : model.width] = np.eye(model.width)
