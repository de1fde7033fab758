"""What to do to each layer of a model."""

import dataclasses
import fnmatch
from collections.abc import Iterable

from jquant.errors import SchemeError
from jquant.nn.layer import Layer
from jquant_kernels import Activations, QFormat


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How one matrix is stored and multiplied.

    Attributes:
        table: the 16 ascending values of a table format.
        activations: see `jquant.nn.matmul`.
    """

    format: QFormat
    table: tuple[float, ...] | None = None
    activations: Activations = "auto"

    def __post_init__(self) -> None:
        if (self.table is not None) != (self.format.kind == "table"):
            raise SchemeError("A recipe has a `table` if its format's kind is 'table', and not otherwise.")
        if self.table is not None and (len(self.table) != 16 or list(self.table) != sorted(set(self.table))):
            raise SchemeError(f"A table needs 16 ascending values, not {self.table}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scheme:
    """A recipe for each role that a matrix can have; None leaves it float.

    Attributes:
        head: for the output head, and for an embedding table that doubles as one.
        rules: pairs of a glob over layer paths and a recipe. The first match overrides the role.
    """

    dense: Recipe | None
    embedding: Recipe | None
    head: Recipe | None
    rules: tuple[tuple[str, Recipe | None], ...] = ()

    def recipe(self, path: str, layer: Layer) -> Recipe | None:
        if layer.role is None:
            return None
        matches = (recipe for pattern, recipe in self.rules if fnmatch.fnmatchcase(path, pattern))
        return next(matches, getattr(self, layer.role))

    def check_rules(self, layers: Iterable[tuple[str, Layer]]) -> None:
        paths = [path for path, layer in layers if layer.role is not None]
        for pattern, _ in self.rules:
            if not any(fnmatch.fnmatchcase(path, pattern) for path in paths):
                raise SchemeError(f"The rule {pattern!r} matches no layer that can be quantized, such as {paths[:3]}.")

    def with_float_activations(self) -> "Scheme":
        """The same weights, with no rounding of activations on any backend."""

        def exact(recipe: Recipe | None) -> Recipe | None:
            return recipe and dataclasses.replace(recipe, activations="float")

        rules = tuple((pattern, exact(recipe)) for pattern, recipe in self.rules)
        return Scheme(dense=exact(self.dense), embedding=exact(self.embedding), head=exact(self.head), rules=rules)


# Fitted by Lloyd's algorithm to groups of 32 draws from Student's t (8 degrees of freedom), with searched scales. On
# trained weights its squared error is a fifth below that of even steps. Whole numbers let kernels look up bytes.
_BELL_TABLE = (-127, -97, -75, -58, -43, -31, -20, -10, 0, 10, 20, 31, 44, 59, 77, 104)

_INT8 = Recipe(format=QFormat(bits=8, group_size=32))
_INT4 = Recipe(format=QFormat(bits=4, kind="table", group_size=32), table=_BELL_TABLE)
# A head's errors go straight into the logits, and a few of its inputs can be a hundred times larger than the rest.
_HEAD = dataclasses.replace(_INT8, activations="float")

SCHEMES = {
    "int8": Scheme(dense=_INT8, embedding=_INT8, head=_HEAD),
    "int4": Scheme(dense=_INT4, embedding=_INT4, head=_HEAD),
}
FLOAT = Scheme(dense=None, embedding=None, head=None)


def resolve_scheme(scheme: str | Scheme | None) -> Scheme:
    """The scheme that a short name stands for."""
    if scheme is None or isinstance(scheme, Scheme):
        return scheme or FLOAT
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise SchemeError(f"Unknown quantization scheme {scheme!r}; use {', '.join(SCHEMES)} or a jquant.Scheme.")
    return SCHEMES[scheme]
