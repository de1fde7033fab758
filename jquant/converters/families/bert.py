"""BERT, DistilBERT, RoBERTa, CamemBERT and XLM-RoBERTa, with their heads."""

import dataclasses
from typing import Any

from jquant import specs
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules, each_block, fuse, within
from jquant.converters.settings import activation, attention, feed_forward, require
from jquant.converters.vocabulary import shared_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Layout:
    """A family's names for its layers.

    Attributes:
        masked: the dense layer, the norm and the output matrix of the masked-language head.
        masked_bias: where that head's bias is if the output matrix has none.
        sequence: the two dense layers of the sequence classifier, with `pooled_activation` between them.
    """

    layers: str
    block: Rules
    masked: tuple[str, str, str]
    masked_bias: tuple[str, ...] = ()
    sequence: tuple[str, str]
    pooled_activation: specs.Activation = "tanh"


_BERT = _Layout(
    layers="encoder.layer",
    block={
        "attention.qkv": fuse("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention.output": "attention.output.dense",
        "attention_post_norm": "attention.output.LayerNorm",
        "feed_forward.up": "intermediate.dense",
        "feed_forward.down": "output.dense",
        "feed_forward_post_norm": "output.LayerNorm",
    },
    masked=("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.decoder"),
    masked_bias=("cls.predictions.bias",),
    sequence=("pooler.dense", "classifier"),
)
_ROBERTA = dataclasses.replace(
    _BERT,
    masked=("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"),
    masked_bias=("lm_head.bias",),
    sequence=("classifier.dense", "classifier.out_proj"),
)
_DISTILBERT = _Layout(
    layers="transformer.layer",
    block={
        "attention.qkv": fuse("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.output": "attention.out_lin",
        "attention_post_norm": "sa_layer_norm",
        "feed_forward.up": "ffn.lin1",
        "feed_forward.down": "ffn.lin2",
        "feed_forward_post_norm": "output_layer_norm",
    },
    masked=("vocab_transform", "vocab_layer_norm", "vocab_projector"),
    sequence=("pre_classifier", "classifier"),
    pooled_activation="relu",
)
_FRONTEND = {"positions": "position_embeddings", "token_types": "token_type_embeddings", "norm": "LayerNorm"}
# Stored buffers, and the pretraining heads that a file may keep beside the head it is for.
_EXTRAS = ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.*", "cls.*", "lm_head.*", "vocab_*")


def _head(checkpoint: Checkpoint, layout: _Layout) -> tuple[specs.Head | None, Rules]:
    """The head of any task but "language"."""
    config = checkpoint.config
    pooled = specs.Transform(width=config.hidden_size, activation=layout.pooled_activation)
    match checkpoint.task:
        case "sequence":
            head = specs.Classifier(num_labels=config.num_labels, pooling=specs.FirstToken(), transform=pooled)
            return head, {"head.transform.dense": layout.sequence[0], "head.output": layout.sequence[1]}
        case "token":
            return specs.Classifier(num_labels=config.num_labels), {"head.output": "classifier"}
        case "spans":
            return specs.Spans(), {"head.output": "qa_outputs"}
        case "bare" if "pooler.dense" in checkpoint.tensors:
            return specs.Pooler(transform=pooled), {"head.transform.dense": "pooler.dense"}
    return None, {}


def _convert(
    checkpoint: Checkpoint, layout: _Layout, tokens: specs.Tokens, body: specs.FeedForward, masked_activation: str
) -> Conversion:
    config, width, norm = checkpoint.config, checkpoint.config.hidden_size, tokens.norm
    assert norm is not None
    require(config, is_decoder=False, is_causal=False, add_cross_attention=False, position_embedding_type="absolute")
    own = attention(width, config.num_attention_heads, causal=False)
    blocks = (specs.post_norm(norm, attention=own, feed_forward=body),) * config.num_hidden_layers
    dense, head_norm, output = layout.masked
    if checkpoint.task == "language" and not any(name in checkpoint.tensors for name in layout.masked):
        # Sentence-embedding checkpoints often keep the class name of the model that they were trained from.
        checkpoint = dataclasses.replace(checkpoint, task="bare")
    transform = specs.Transform(width=width, activation=activation(masked_activation), norm=norm)
    masked = specs.LanguageHead(tied=False, bias=True, transform=transform)
    biases = (f"{output}.bias", *layout.masked_bias)
    shared = shared_table(checkpoint, ("embeddings.word_embeddings",), output, masked, biases=biases)
    head, head_rules = _head(checkpoint, layout)
    spec = specs.ModelSpec(
        vocabulary=specs.Vocabulary(size=config.vocab_size, width=width),
        encoder=specs.StackSpec(width=width, frontend=tokens, blocks=blocks),
        head=shared.head or head,
    )
    rules = within("encoder.frontend", "embeddings", _FRONTEND) | {"head.transform.norm": head_norm}
    rules |= each_block("encoder", layout.layers, len(blocks), layout.block) | {"head.transform.dense": dense}
    return Conversion(spec, rules | shared.rules | head_rules, ignored=(*_EXTRAS, *shared.ignored))


def _parts(config: Any, first_position: int) -> tuple[specs.Tokens, specs.FeedForward]:
    tokens = specs.Tokens(
        positions=specs.LearnedPositions(size=config.max_position_embeddings, first=first_position),
        num_token_types=config.type_vocab_size,
        norm=specs.LayerNorm(epsilon=config.layer_norm_eps),
    )
    return tokens, feed_forward(config.intermediate_size, config.hidden_act)


def _tasks(stem: str) -> dict[str, str]:
    return {
        f"{stem}Model": "bare",
        f"{stem}ForMaskedLM": "language",
        f"{stem}ForSequenceClassification": "sequence",
        f"{stem}ForTokenClassification": "token",
        f"{stem}ForQuestionAnswering": "spans",
    }


@register("bert", _tasks("Bert") | {"BertForPreTraining": "language"}, prefixes=("bert.",))
def bert(checkpoint: Checkpoint) -> Conversion:
    return _convert(checkpoint, _BERT, *_parts(checkpoint.config, 0), checkpoint.config.hidden_act)


@register("xlm-roberta", _tasks("XLMRoberta"), prefixes=("roberta.",))
@register("camembert", _tasks("Camembert"), prefixes=("roberta.",))
@register("roberta", _tasks("Roberta"), prefixes=("roberta.",))
def roberta(checkpoint: Checkpoint) -> Conversion:
    return _convert(checkpoint, _ROBERTA, *_parts(checkpoint.config, checkpoint.config.pad_token_id + 1), "gelu")


@register("distilbert", _tasks("DistilBert"), prefixes=("distilbert.",))
def distilbert(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    positions = specs.LearnedPositions(size=config.max_position_embeddings)
    tokens = specs.Tokens(positions=positions, norm=specs.LayerNorm(epsilon=1e-12))
    body = feed_forward(config.hidden_dim, config.activation)
    return _convert(checkpoint, _DISTILBERT, tokens, body, config.activation)
