"""Rotations that depend on a sequence's length, so that keys in a cache do not stay right for ever."""

import dataclasses
from typing import Any

import numpy as np

from jquant import specs
from jquant.generation.history import namespace

_NEVER = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contexts:
    """Attributes:
    switches: the lengths past which a sequence rotates all of its tokens by other frequencies.
    steady: the length past which each further token changes the frequencies.
    """

    switches: tuple[int, ...]
    steady: int

    @classmethod
    def of(cls, spec: specs.ModelSpec) -> "Contexts":
        assert spec.decoder is not None
        switches, steady = set(), _NEVER
        for block in spec.decoder.blocks:
            for branch in block.branches:
                if isinstance(branch.body, specs.SelfAttention) and isinstance(branch.body.position, specs.Rotary):
                    match branch.body.position.long_context:
                        case specs.LongFrequencies(context=context):
                            switches.add(context)
                        case specs.GrowingBase(context=context):
                            steady = min(steady, context)
        return cls(switches=tuple(sorted(switches)), steady=steady)

    def share_keys(self, one: int, other: int) -> bool:
        """Whether sequences of these lengths have the same keys for the tokens with which both begin."""
        shorter, longer = sorted((one, other))
        return longer <= self.steady and not any(shorter <= switch < longer for switch in self.switches)

    def next_refill(self, prompt_lengths: Any, step: Any, last: int) -> Any:
        """The next step at which a row passes a switch, so that all its keys are stale; or else the `last` step."""
        xp = namespace(prompt_lengths, step)
        crossings = xp.asarray(self.switches, np.int32)[:, None] + 1 - prompt_lengths
        return xp.min(crossings, where=crossings > step, initial=last)
