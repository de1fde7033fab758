import jax
from flax import nnx

from jquant import specs
from jquant.nn.attention import CrossAttention, SelfAttention
from jquant.nn.context import Context
from jquant.nn.convolution import GatedConvolution
from jquant.nn.feed_forward import Experts, FeedForward
from jquant.nn.norm import Norm, normalize, normalize_into


class Block(nnx.Module):
    """Stages of residual branches.

    A branch called `attention` is the attribute of that name. Its norms are `attention_norm` on the input,
    `attention_output_norm` on the output and `attention_post_norm` after the residual sum.
    """

    def __init__(self, spec: specs.BlockSpec, width: int, index: int) -> None:
        self.spec = spec
        norms: dict[str, specs.Norm | None] = {}
        for stage in spec.stages:
            for branch in stage.branches:
                setattr(self, branch.name, _build(branch.body, width, f"{index}.{branch.name}"))
                norms |= {f"{branch.name}_norm": branch.norm, f"{branch.name}_output_norm": branch.output_norm}
            first = stage.branches[0]
            norms |= {f"{first.name}_norm": stage.norm or first.norm, f"{first.name}_post_norm": stage.post_norm}
        for name, norm in norms.items():
            if norm is not None:
                setattr(self, name, Norm(norm, width))

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        """`x` is float32 in every model: the residual stream needs the range and the precision."""
        for stage in self.spec.stages:
            first = stage.branches[0].name
            dtype = context.dtype if all(branch.norm is None for branch in stage.branches) else x.dtype
            shared = x if stage.norm is None else normalize_into(dtype, getattr(self, f"{first}_norm"), x)
            for branch in stage.branches:
                norm = None if branch.norm is None else getattr(self, f"{branch.name}_norm")
                body, y = getattr(self, branch.name), normalize_into(context.dtype, norm, shared)
                if branch.output_norm is None and branch.scale == 1:
                    x = body(y, context, residual=x)
                else:
                    x += self._normalize(f"{branch.name}_output_norm", body(y, context)) * branch.scale
            x = self._normalize(f"{first}_post_norm", x)
        return x

    def _normalize(self, name: str, x: jax.Array) -> jax.Array:
        return normalize(getattr(self, name, None), x)


def _build(body: specs.Body, width: int, slot: str) -> nnx.Module:
    match body:
        case specs.SelfAttention():
            return SelfAttention(body, width, slot)
        case specs.CrossAttention():
            return CrossAttention(body, width, slot)
        case specs.FeedForward():
            return FeedForward(body, width)
        case specs.Experts():
            return Experts(body, width)
        case specs.GatedConvolution():
            return GatedConvolution(body, width)
