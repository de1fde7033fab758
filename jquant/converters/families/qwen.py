"""Qwen2 and Qwen3."""

from typing import Any

from jquant import specs
from jquant.converters.decoder import tasks
from jquant.converters.families import llama
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.settings import require


def attention(config: Any, **options: Any) -> specs.SelfAttention:
    require(config, dual_chunk_attention_config=None, use_mrope=False)
    return llama.attention(config).replace(**options)


@register("qwen2", tasks("Qwen2"))
def qwen2(checkpoint: Checkpoint) -> Conversion:
    own = attention(checkpoint.config, qkv_bias=True, output_bias=False)
    return llama.llama_like(checkpoint, llama.sequential(checkpoint.config, own), llama.BLOCK_RULES)


@register("qwen3", tasks("Qwen3"))
def qwen3(checkpoint: Checkpoint) -> Conversion:
    own = attention(checkpoint.config, head_norm=llama.norm(checkpoint.config))
    return llama.llama_like(checkpoint, llama.sequential(checkpoint.config, own), llama.BLOCK_RULES)
