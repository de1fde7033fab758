"""BART and its relatives, which differ in their norms and positions: mBART, Marian, Pegasus, M2M100 and NLLB."""

import dataclasses
from typing import Any

from jquant import specs
from jquant.converters.encoder_decoder import cross_attention, encoder_decoder
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rule, Rules, drop_rows, each_block, fuse, within
from jquant.converters.settings import attention, feed_forward, require

_NORM = specs.LayerNorm(epsilon=1e-5)
SIDES = ("encoder", "decoder")

BLOCK_RULES: Rules = {
    "attention.qkv": fuse("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.output": "self_attn.out_proj",
    "cross_attention.query": "encoder_attn.q_proj",
    "cross_attention.key_value": fuse("encoder_attn.k_proj", "encoder_attn.v_proj"),
    "cross_attention.output": "encoder_attn.out_proj",
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    **dict.fromkeys(("attention_norm", "attention_post_norm"), "self_attn_layer_norm"),
    **dict.fromkeys(("cross_attention_norm", "cross_attention_post_norm"), "encoder_attn_layer_norm"),
    **dict.fromkeys(("feed_forward_norm", "feed_forward_post_norm"), "final_layer_norm"),
}


def stack(config: Any, side: str, frontend: specs.Frontend, *, pre_norm: bool) -> specs.StackSpec:
    heads, hidden, count = (getattr(config, f"{side}_{name}") for name in ("attention_heads", "ffn_dim", "layers"))
    own = attention(config.d_model, heads, causal=side == "decoder")
    cross = {"cross_attention": cross_attention(own, config.d_model)} if own.causal else {}
    wiring = specs.pre_norm if pre_norm else specs.post_norm
    block = wiring(_NORM, attention=own, **cross, feed_forward=feed_forward(hidden, config.activation_function))
    return specs.StackSpec(
        width=config.d_model, frontend=frontend, blocks=(block,) * count, final_norm=_NORM if pre_norm else None
    )


def stack_rules(config: Any, block_rules: Rules, positions: Rule = "embed_positions") -> Rules:
    outer = {"frontend.positions": positions, "frontend.norm": "layernorm_embedding", "final_norm": "layer_norm"}
    rules: Rules = {}
    for side in SIDES:
        rules |= within(side, side, outer)
        rules |= each_block(side, f"{side}.layers", getattr(config, f"{side}_layers"), block_rules)
    return rules


def _convert(
    checkpoint: Checkpoint, tokens: specs.Tokens, positions: Rule = "embed_positions", *, pre_norm: bool, **options: Any
) -> Conversion:
    """`tokens` is the decoder's front end without its scale, and `options` are arguments of `encoder_decoder`."""
    config, normed = checkpoint.config, tokens.norm is not None
    # Old configs spell out what the model type now implies.
    require(config, normalize_before=pre_norm, add_final_layer_norm=pre_norm)
    require(config, normalize_embedding=normed, static_position_embeddings=not normed)
    tokens = tokens.replace(scale=config.d_model**0.5 if config.scale_embedding else 1.0)
    return encoder_decoder(
        checkpoint,
        stack(config, "encoder", tokens.replace(scale_given=False), pre_norm=pre_norm),
        stack(config, "decoder", tokens, pre_norm=pre_norm),
        rules=stack_rules(config, BLOCK_RULES, positions),
        ignored=("*.version", "*.embed_positions.weights", "*.embed_positions._float_tensor"),
        **options,
    )


def _with_learned_positions(checkpoint: Checkpoint, *, pre_norm: bool) -> Conversion:
    size = checkpoint.config.max_position_embeddings
    tokens = specs.Tokens(positions=specs.LearnedPositions(size=size), norm=_NORM)
    return _convert(checkpoint, tokens, drop_rows("embed_positions", 2, keep=size), pre_norm=pre_norm)


def _sinusoidal(checkpoint: Checkpoint) -> specs.Tokens:
    """A stored table takes the place of the formula, as in transformers."""
    size, stored = checkpoint.config.max_position_embeddings, checkpoint.tensors.has_weight("encoder.embed_positions")
    formula = specs.Sinusoids(steps=checkpoint.config.d_model / 2, size=size)
    return specs.Tokens(positions=specs.LearnedPositions(size=size) if stored else formula, scale_given=True)


def tasks(stem: str) -> dict[str, str]:
    return {f"{stem}ForConditionalGeneration": "language", f"{stem}Model": "bare"}


@register("bart", tasks("Bart") | {"BartForSequenceClassification": "sequence", "BartForQuestionAnswering": "spans"})
def bart(checkpoint: Checkpoint) -> Conversion:
    config, whole = checkpoint.config, _with_learned_positions(checkpoint, pre_norm=False)
    spec, rules = whole.spec.replace(decoder_start_id=config.decoder_start_token_id), whole.rules
    if checkpoint.task == "sequence":
        head = specs.Classifier(
            num_labels=config.num_labels,
            pooling=specs.LastOccurrence(token_id=config.eos_token_id),
            transform=specs.Transform(width=config.d_model, activation="tanh"),
        )
        spec = spec.replace(head=head)
        rules = rules | within("head", "classification_head", {"transform.dense": "dense", "output": "out_proj"})
    elif checkpoint.task == "spans":
        spec, rules = spec.replace(head=specs.Spans()), rules | {"head.output": "qa_outputs"}
    return dataclasses.replace(whole, spec=spec, rules=rules)


@register("mbart", tasks("MBart"))
def mbart(checkpoint: Checkpoint) -> Conversion:
    return _with_learned_positions(checkpoint, pre_norm=True)


@register("marian", {"MarianMTModel": "language", "MarianModel": "bare"})
def marian(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    size = None if config.share_encoder_decoder_embeddings else config.decoder_vocab_size
    return _convert(checkpoint, _sinusoidal(checkpoint), pre_norm=False, target_vocab_size=size)


@register("pegasus", tasks("Pegasus"))
def pegasus(checkpoint: Checkpoint) -> Conversion:
    return _convert(checkpoint, _sinusoidal(checkpoint), pre_norm=True)


@register("m2m_100", tasks("M2M100"))
def m2m_100(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    positions = specs.Sinusoids(steps=config.d_model // 2 - 1, offset=config.pad_token_id + 1)
    return _convert(checkpoint, specs.Tokens(positions=positions), pre_norm=True)
