"""Gemma 1 to 3. Of a multimodal checkpoint, only the language model is loaded."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jquant import specs
from jquant.converters.decoder import tasks
from jquant.converters.families import llama
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules, plus_one
from jquant.converters.settings import feed_forward, require

_SANDWICH_RULES = llama.BLOCK_RULES | {
    "attention_output_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "feed_forward_output_norm": "post_feedforward_layernorm",
}


def _feed_forward(config: Any) -> specs.FeedForward:
    name = getattr(config, "hidden_activation", None) or config.hidden_act
    return feed_forward(config.intermediate_size, name, gated=True, bias=False)


def _convert(checkpoint: Checkpoint, blocks: Sequence[specs.BlockSpec], rules: Rules) -> Conversion:
    config = checkpoint.config
    require(config, use_bidirectional_attention=False)
    return llama.llama_like(
        checkpoint,
        blocks,
        {path: plus_one(rule) if path.endswith("norm") else rule for path, rule in rules.items()},
        frontend=specs.Tokens(scale=config.hidden_size**0.5),
        head=specs.LanguageHead(tied=True, soft_cap=getattr(config, "final_logit_softcapping", None)),
        rules={"decoder.final_norm": plus_one("norm")},
        ignored=("vision_tower.*", "multi_modal_projector.*"),
    )


def _sandwiches(checkpoint: Checkpoint, attentions: Sequence[specs.SelfAttention]) -> Conversion:
    config = checkpoint.config
    norm, body = llama.norm(config), _feed_forward(config)
    scores = {"scale": config.query_pre_attn_scalar**-0.5, "soft_cap": config.attn_logit_softcapping}
    blocks = [specs.sandwich(norm, attention=own.replace(**scores), feed_forward=body) for own in attentions]
    return _convert(checkpoint, blocks, _SANDWICH_RULES)


@register("gemma", tasks("Gemma"))
def gemma(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    block = specs.pre_norm(llama.norm(config), attention=llama.attention(config), feed_forward=_feed_forward(config))
    return _convert(checkpoint, [block] * config.num_hidden_layers, llama.BLOCK_RULES)


@register("gemma2", tasks("Gemma2"))
def gemma2(checkpoint: Checkpoint) -> Conversion:
    return _sandwiches(checkpoint, llama.windowed(checkpoint.config, llama.attention(checkpoint.config)))


@register("gemma3_text", {"Gemma3ForCausalLM": "language", "Gemma3TextModel": "bare"})
def gemma3_text(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require(config, attn_logit_softcapping=None)
    full, sliding = (llama.attention(config, config.rope_parameters[f"{k}_attention"]) for k in ("full", "sliding"))
    attentions = llama.windowed(config, full.replace(head_norm=llama.norm(config)))
    return _sandwiches(checkpoint, [a.replace(position=sliding.position) if a.window else a for a in attentions])


@register(
    "gemma3",
    {"Gemma3ForConditionalGeneration": "language", "Gemma3Model": "bare"},
    prefixes=("model.", "language_model."),
)
def gemma3(checkpoint: Checkpoint) -> Conversion:
    return gemma3_text(dataclasses.replace(checkpoint, config=checkpoint.config.text_config))
