"""Which recipe each layer of a model gets, and what calibration does."""

import dataclasses
import fnmatch
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from flax import nnx

from jquant.errors import SchemeError
from jquant.nn.layer import Layer, layers
from jquant.quantization.recipes import Recipe, Static
from jquant_kernels import OPTIONAL_ROUNDING


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByWidth:
    """One recipe for matrices whose number of inputs is a multiple of `multiple`, and one for the rest."""

    multiple: int
    then: Recipe
    otherwise: "Recipe | ByWidth"

    def __post_init__(self) -> None:
        has_recipes = isinstance(self.then, Recipe) and isinstance(self.otherwise, Recipe | ByWidth)
        if not has_recipes or not isinstance(self.multiple, int) or self.multiple < 1:
            raise SchemeError("ByWidth needs a positive whole `multiple`, and recipes for `then` and `otherwise`.")


Choice = Recipe | ByWidth | None
# For each layer's path, the checkpoint's tensors that it is made from.
type Sources = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmoothQuant:
    """Moves the share `alpha` of each feature's range from a norm's output into the matrices that read it."""

    alpha: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.alpha <= 1:
            raise SchemeError(f"SmoothQuant's alpha is {self.alpha}; use a value from 0 to 1.")


@dataclasses.dataclass(frozen=True)
class AWQ:
    """Enlarges the weights of large inputs, by the power of their size that gives the least error."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Equalization:
    """Shrinks the features that are large on made-up tokens, and enlarges the weights that read them. Needs no data.

    Attributes:
        power: that of a feature's mean square, over the median's, by which it shrinks. 0.5 would level them all.
    """

    power: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= self.power <= 0.5:
            raise SchemeError(f"Equalization's power is {self.power}; use a value from 0 to 0.5.")


Smoothing = Equalization | SmoothQuant | AWQ


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPTQ:
    """Rounds the weights of the largest inputs first, and lets the rest make up for their error and earlier layers'.

    Attributes:
        damping: the share by which each input's mean square is raised, which keeps weights near their float values.
            With the customary 0.01, errors move into inputs that are quiet only on text like the calibration's.
    """

    damping: float = 0.25

    def __post_init__(self) -> None:
        if not 0 < self.damping < math.inf:
            raise SchemeError(f"GPTQ's damping is {self.damping}; use a positive, finite value.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scheme:
    """A recipe for each role that a matrix can have; None leaves it float.

    Attributes:
        head: for the output head, and for an embedding table that doubles as one.
        rules: pairs of a glob and a recipe. The first that matches a layer, or a module around it, overrides the
            role. A glob sees paths and, while loading, the checkpoint's module names. A head is also `lm_head`.
        norm_outputs: rounds the output of each LayerNorm that only quantized matrices read.
        smoothing: rescales features before rounding. SmoothQuant and AWQ need calibration data.
        gptq: used if there is calibration data. Without it the data only weights the range search.
        needs_calibration: refuses to run without data.
    """

    dense: Choice
    embedding: Choice = None
    head: Choice = None
    rules: tuple[tuple[str, Choice], ...] = ()
    norm_outputs: Static | None = None
    smoothing: Smoothing | None = None
    gptq: GPTQ | None = GPTQ()
    needs_calibration: bool = False

    def __post_init__(self) -> None:
        rules = tuple(self.rules.items() if isinstance(self.rules, Mapping) else self.rules)
        if not all(isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[0], str) for rule in rules):
            raise SchemeError(f"`rules` is {self.rules!r}; use pairs of a glob and a recipe or None.")
        object.__setattr__(self, "rules", tuple(map(tuple, rules)))
        for name, choice in (("dense", self.dense), ("embedding", self.embedding), ("head", self.head), *rules):
            if not isinstance(choice, Choice):
                raise SchemeError(f"The recipe for {name!r} is {choice!r}; use a jquant.Recipe or None.")
        for name, kind in (("norm_outputs", Static), ("smoothing", Smoothing), ("gptq", GPTQ)):
            if not isinstance(getattr(self, name), kind | None):
                raise SchemeError(f"A scheme's `{name}` cannot be {getattr(self, name)!r}; see jquant.Scheme.")

    def with_rules(self, rules: Mapping[str, Choice]) -> Self:
        """The same scheme, with these rules before its own."""
        return dataclasses.replace(self, rules=(*rules.items(), *self.rules))

    def with_float_activations(self) -> Self:
        """The same scheme, but CPU kernels round no activations of their own accord."""
        return self.map(
            lambda r: dataclasses.replace(r, activations="float") if r.activations in OPTIONAL_ROUNDING else r
        )

    def map(self, change: Callable[[Recipe], Recipe]) -> Self:
        """The same scheme with every recipe changed."""

        def changed(choice: Any) -> Any:
            if isinstance(choice, ByWidth):
                return dataclasses.replace(choice, then=change(choice.then), otherwise=changed(choice.otherwise))
            return choice and change(choice)

        rules = tuple((pattern, changed(choice)) for pattern, choice in self.rules)
        dense, embedding, head = map(changed, (self.dense, self.embedding, self.head))
        return dataclasses.replace(self, dense=dense, embedding=embedding, head=head, rules=rules)

    def check_data_free(self) -> None:
        """Raises unless the scheme can do without calibration data."""
        cure = "Pass `calibration=` token ids, or `--calibration FILE` to `jquant convert` or `jquant eval`"
        if self.needs_calibration:
            raise SchemeError(f"Without calibration this scheme ruins a model. {cure}; 'int2-rtn' rounds plainly.")
        choices = (self.dense, self.embedding, self.head, *(choice for _, choice in self.rules))
        if isinstance(self.smoothing, SmoothQuant | AWQ) or self.norm_outputs or any(map(_is_static, choices)):
            raise SchemeError(f"Smoothing and static activation scales are measured on data. {cure}.")

    def recipes(self, model: nnx.Module, sources: Sources | None = None) -> dict[str, Recipe]:
        """The recipe of each layer that gets one. Every rule must match a layer."""
        matrices = {path: layer for path, layer in layers(model) if layer.role is not None}
        modules = {path: [name.removesuffix(".weight") for name in (sources or {}).get(path, ())] for path in matrices}
        own = {path: (path, "lm_head") if layer.role == "head" else (path,) for path, layer in matrices.items()}
        for pattern, _ in self.rules:
            if not any(_matches(pattern, (*own[path], *modules[path])) for path in matrices):
                raise SchemeError(
                    f"The rule {pattern!r} matches no layer that can be quantized, such as {list(matrices)[:3]}."
                )
        found = {}
        for path, layer in matrices.items():
            recipe, *others = {self._recipe(layer, (*own[path], module)) for module in modules[path] or [path]}
            if others:
                raise SchemeError(f"{', '.join(modules[path][:3])} are fused into {path}; give them one recipe.")
            if recipe is not None:
                found[path] = recipe
        return found

    def _recipe(self, layer: Layer, names: Sequence[str]) -> Recipe | None:
        matches = (choice for pattern, choice in self.rules if _matches(pattern, names))
        choice = next(matches, getattr(self, str(layer.role)))
        while isinstance(choice, ByWidth):
            choice = choice.otherwise if layer.weight_shape[-1] % choice.multiple else choice.then
        return choice


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for name in names for glob in (pattern, f"{pattern}.*"))


def _is_static(choice: Choice) -> bool:
    if isinstance(choice, ByWidth):
        return choice.then.is_static or _is_static(choice.otherwise)
    return choice is not None and choice.is_static
