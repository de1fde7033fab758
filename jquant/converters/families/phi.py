"""Phi-1 to Phi-2, in transformers' layout and in the two that came with their own code."""

from typing import Any

from jquant import specs
from jquant.checkpoints.configs import with_defaults
from jquant.converters.decoder import decoder, tasks
from jquant.converters.families import llama
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules
from jquant.converters.settings import feed_forward, renamed, require

_OLD_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_key_value_heads",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "layer_norm_eps",
}
_MLP: Rules = {"feed_forward.up": "mlp.fc1", "feed_forward.down": "mlp.fc2"}
_OLD_BLOCK = _MLP | {"attention_norm": "ln", "attention.qkv": "mixer.Wqkv", "attention.output": "mixer.out_proj"}
_BLOCK = (
    llama.BLOCK_RULES
    | _MLP
    | {
        "attention.query_norm": "self_attn.q_layernorm",
        "attention.key_norm": "self_attn.k_layernorm",
        "attention.output": "self_attn.dense",
    }
)


def _read_config(config: dict[str, Any]) -> Any:
    if "n_embd" in config:
        require(config, embd_layer="default")
        wiring = config.get("architecture") or {}
        for block in wiring if isinstance(wiring, list) else [wiring]:
            require(block, block_cls=("parallel", "legacy"), norm=None)
            require(block.get("mlp"), mlp_cls=("mlp", "fused_mlp"), act_fn=None)
            require(block.get("mixer"), mixer_cls="mha", causal=True, n_head=None, rotary_dim=None)
            require(block.get("mixer"), softmax_scale=None, rotary_emb_scale_base=None)
        head_dim, multiple = config["n_embd"] // config["n_head"], config.get("pad_vocab_size_multiple", 64)
        config = renamed(config, _OLD_KEYS) | {
            "model_type": "phi",
            "intermediate_size": config.get("n_inner") or 4 * config["n_embd"],
            # The half keeps rounding from losing a feature when the share is multiplied out again.
            "partial_rotary_factor": min((config.get("rotary_dim", 32) + 0.5) / head_dim, 1.0),
            "vocab_size": -(-config["vocab_size"] // multiple) * multiple,
        }
    return with_defaults(config, "phi")


def _convert(checkpoint: Checkpoint, final_norm: str, **names: Any) -> Conversion:
    config = checkpoint.config
    norm = specs.LayerNorm(epsilon=config.layer_norm_eps)
    own = llama.attention(config).replace(
        qkv_bias=True, output_bias=True, head_norm=norm if config.qk_layernorm else None
    )
    body = feed_forward(config.intermediate_size, config.hidden_act)
    return decoder(
        checkpoint,
        width=config.hidden_size,
        blocks=[specs.parallel(norm, share_norm=True, attention=own, feed_forward=body)] * config.num_hidden_layers,
        final_norm=norm,
        head=specs.LanguageHead(tied=False, bias=True),
        rules={"decoder.final_norm": final_norm},
        **names,
    )


@register("phi-msft", {"PhiForCausalLM": "language"}, prefixes=("transformer.",), read_config=_read_config)
@register("phi", tasks("Phi"), prefixes=("model.", "transformer."), read_config=_read_config)
def phi(checkpoint: Checkpoint) -> Conversion:
    if "embd.wte" not in checkpoint.tensors:
        return _convert(checkpoint, "final_layernorm", table="embed_tokens", layers="layers", block_rules=_BLOCK)
    names = {"table": "embd.wte", "layers": "h", "output": "lm_head.linear"}
    return _convert(checkpoint, "lm_head.ln", block_rules=_OLD_BLOCK, **names)


@register("mixformer-sequential", {"MixFormerSequentialForCausalLM": "language"}, read_config=_read_config)
def mixformer_sequential(checkpoint: Checkpoint) -> Conversion:
    """One list holds the embedding, the blocks and the head."""
    last = f"layers.{checkpoint.config.num_hidden_layers + 1}"
    names = {"table": "layers.0.wte", "layers": "layers", "output": f"{last}.linear"}
    earliest = {"feed_forward.up": "mlp.fc_in", "feed_forward.down": "mlp.fc_out"}
    rules = _OLD_BLOCK | earliest if "layers.1.mlp.fc_in" in checkpoint.tensors else _OLD_BLOCK
    return _convert(checkpoint, f"{last}.ln", first_layer=1, block_rules=rules, **names)
