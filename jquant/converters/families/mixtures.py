"""Mixtral and Qwen3-MoE. Their experts are stored one by one, or stacked in two tensors."""

from typing import Any

from jquant import specs
from jquant.converters.decoder import tasks
from jquant.converters.families import llama, qwen
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules, fuse, stacked_experts, within
from jquant.converters.settings import activation


def _experts(config: Any, hidden: int, *, renormalize: bool) -> specs.Experts:
    count, top_k = config.num_experts, config.num_experts_per_tok
    return specs.Experts(
        count=count, top_k=top_k, hidden=hidden, activation=activation(config.hidden_act), renormalize=renormalize
    )


def _rules(checkpoint: Checkpoint, module: str, gate: str, up: str, down: str) -> Rules:
    config = checkpoint.config
    rules: Rules = {"router": "gate"}
    layers = range(config.num_hidden_layers)
    if any(f"layers.{index}.{module}.experts.gate_up_proj" in checkpoint.tensors for index in layers):
        rules |= {"up": stacked_experts("experts.gate_up_proj"), "down": stacked_experts("experts.down_proj")}
    else:
        experts = [f"experts.{index}" for index in range(config.num_experts)]
        rules["up"] = fuse(*(f"{expert}.{part}" for expert in experts for part in (gate, up)))
        rules["down"] = fuse(*(f"{expert}.{down}" for expert in experts))
    return llama.BLOCK_RULES | within("experts", module, rules) | {"experts_norm": "post_attention_layernorm"}


@register("mixtral", tasks("Mixtral"))
def mixtral(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    experts = _experts(config, config.intermediate_size, renormalize=True)
    attentions = llama.windowed(config, llama.attention(config))
    blocks = [specs.pre_norm(llama.norm(config), attention=own, experts=experts) for own in attentions]
    module = "mlp" if "layers.0.mlp.gate" in checkpoint.tensors else "block_sparse_moe"
    return llama.llama_like(checkpoint, blocks, _rules(checkpoint, module, "w1", "w3", "w2"))


@register("qwen3_moe", tasks("Qwen3Moe"))
def qwen3_moe(checkpoint: Checkpoint) -> Conversion:
    config, norm = checkpoint.config, llama.norm(checkpoint.config)

    def block(index: int, own: specs.SelfAttention) -> specs.BlockSpec:
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return specs.pre_norm(norm, attention=own, feed_forward=llama.feed_forward(config))
        experts = _experts(config, config.moe_intermediate_size, renormalize=config.norm_topk_prob)
        return specs.pre_norm(norm, attention=own, experts=experts)

    blocks = [block(*each) for each in enumerate(llama.windowed(config, qwen.attention(config, head_norm=norm)))]
    return llama.llama_like(checkpoint, blocks, _rules(checkpoint, "mlp", "gate_proj", "up_proj", "down_proj"))
