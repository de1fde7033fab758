"""What all decoders share: settings, a layer's stored tensors, and checked construction of the result."""

import abc
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, NoReturn, Self

import jax.numpy as jnp
import numpy as np
import pydantic
import regex

from jquant.checkpoints import limits
from jquant.checkpoints.tensors import LazyTensor
from jquant.errors import CheckpointError, UnsupportedModelError
from jquant.nn.rounding import Grid, StaticRounding
from jquant.nn.weights import HostWeight
from jquant_kernels import QArray, QFormat
from jquant_kernels.bits import packed_width

Size = Annotated[int, pydantic.Field(ge=1, le=1 << 24)]
type Shape = tuple[int | None, ...]


class Settings(pydantic.BaseModel, frozen=True, defer_build=True):
    """Part of a JSON file. Its `Literal` fields list the variants that are implemented."""

    @classmethod
    def parse(cls, content: Any, what: str) -> Self:
        try:
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key, value = ".".join(map(str, problem["loc"])), f"{problem['input']!r:.80}"
            if problem["type"] == "missing":
                raise CheckpointError(f"{what} has no {key}.") from error
            if problem["type"] in ("literal_error", "none_required"):
                supported = problem.get("ctx", {}).get("expected", "none")
                raise UnsupportedModelError(
                    f"{what} sets {key} to {value}, which is not supported. Supported: {supported}."
                ) from error
            raise CheckpointError(f"{what} sets {key} to {value}. {problem['msg']}.") from error


class Stored:
    """The tensors of one layer, by what follows its name. Each must be read, or the config has overlooked it.

    Attributes:
        inputs: how many the model's layer has, if that is known.
    """

    def __init__(self, name: str, tensors: Mapping[str, LazyTensor]) -> None:
        self.name = name
        self.inputs: int | None = None
        self._tensors, self._unread = tensors, set(tensors)

    @classmethod
    def claim(cls, name: str, suffixes: Iterable[str], tensors: dict[str, LazyTensor]) -> Self:
        """Takes the layer's tensors out of `tensors`."""
        names = {suffix: f"{name}.{suffix}" for suffix in suffixes}
        return cls(name, {suffix: tensors.pop(full) for suffix, full in names.items() if full in tensors})

    def __contains__(self, suffix: str) -> bool:
        return suffix in self._tensors

    def read(self, suffix: str, dtype: str | None = None, shape: Shape | None = None) -> np.ndarray:
        """`dtype` may be "float". None in `shape` is any size; a shape without one may differ in its axes of size 1."""
        if suffix not in self:
            raise CheckpointError(f"The checkpoint is missing {self.name}.{suffix}.")
        self._unread.discard(suffix)
        array = self._tensors[suffix].read()
        is_float = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize > 1
        if dtype not in (None, array.dtype.name, "float" if is_float else None):
            self.contradicts(f"{suffix} has dtype {array.dtype} in place of {dtype}")
        if shape is not None and None not in shape and array.squeeze().shape == tuple(n for n in shape if n != 1):
            array = array.reshape([size or 1 for size in shape])
        elif shape is not None and (
            array.ndim != len(shape) or any(n not in (None, size) for n, size in zip(shape, array.shape, strict=True))
        ):
            self.contradicts(f"{suffix} has shape {array.shape} in place of {shape}".replace("None", "any"))
        return array.astype(np.float32) if array.dtype == np.float64 else array

    def contradicts(self, detail: str) -> NoReturn:
        raise CheckpointError(f"The tensors of {self.name} are damaged or contradict the config: {detail}.")

    def refuse(self, variant: str) -> NoReturn:
        raise UnsupportedModelError(f"{self.name} is quantized with {variant}, which is not supported.")

    def check_all_read(self) -> None:
        if self._unread:
            self.contradicts(f"{', '.join(sorted(self._unread))} would be unused")

    def matrix(
        self,
        stream: np.ndarray,
        columns: int,
        scale: np.ndarray,
        format: QFormat,
        *,
        zero: np.ndarray | None = None,
        order: np.ndarray | None = None,
        table: np.ndarray | None = None,
    ) -> QArray:
        """The portable array whose rows are the bit streams `[N, bytes]`, in the simplest format that holds it."""
        shape, middle = (len(stream), columns), 1 << (format.bits - 1)
        if format.zero == "point" and zero is not None:
            if not jnp.issubdtype(zero.dtype, jnp.integer) or zero.min() < 0 or int(zero.max()) >= 2 * middle:
                self.refuse(f"zero points that are no {format.bits}-bit integers")
            zero = None if (zero == middle).all() else zero.astype(np.uint8)
        # Widened, since NumPy is slow with 16-bit floats.
        if not all(np.isfinite(leaf.astype(np.float32)).all() for leaf in (scale, zero, table) if leaf is not None):
            self.contradicts("its scales are not finite")
        group_size = format.group_size if (format.group_size or columns) < columns else None
        format = QFormat(
            bits=format.bits, kind=format.kind, group_size=group_size, zero=None if zero is None else format.zero
        )
        return QArray(
            codes=np.ascontiguousarray(stream[:, : packed_width(columns, format.bits)]),
            scale=np.broadcast_to(scale, format.scale_shape(shape)).copy(),
            zero=None if zero is None else np.broadcast_to(zero, format.scale_shape(shape)).copy(),
            order=order,
            table=table,
            format=format,
            shape=shape,
        )

    def static_rounding(self, grid: Grid, scale: str, zero: str | None = None, *, size: int = 1) -> StaticRounding:
        """The rounding of `size` features by one stored scale, and by the zero point if the layer has it."""
        step = self.read(scale, "float", (1,)).astype(np.float32)
        point = self.read(zero, shape=(1,)).astype(np.float32) if zero is not None and zero in self else np.zeros(1)
        if not (0 < step[0] < np.inf and abs(point[0]) <= (255 if "int" in grid else 0)):
            self.contradicts(f"{scale} is {step[0]} with the zero point {point[0]}")
        return StaticRounding(grid=grid, scale=step.repeat(size), zero=point.repeat(size) if point.any() else None)


class Format(Settings, abc.ABC, frozen=True):
    """A quantizer's settings, and the decoder of the layers that it writes.

    Attributes:
        suffixes: the tensors that it adds to a layer. A layer that has none of them is float.
        keeps_rounded_inputs: whether a layer uses an input that is already rounded as it comes, not its own scale.
    """

    suffixes: ClassVar[tuple[str, ...]]
    keeps_rounded_inputs: ClassVar[bool] = False

    @abc.abstractmethod
    def decode(self, layer: Stored) -> HostWeight: ...

    def tidy(self, tensors: Mapping[str, LazyTensor]) -> Mapping[str, LazyTensor]:
        """The checkpoint's tensors, ready to be sorted into layers."""
        return tensors


def matches(pattern: str, name: str) -> bool:
    """Whether a config's regular expression matches from the start of a layer's name."""
    try:
        # A large repeat count is unrolled as the pattern is compiled, which no timeout covers.
        if (
            len(pattern) > 10_000
            or len(repeats := regex.findall(r"\{[\d,]+\}", pattern)) > 3
            or any(regex.search(r"\d{3}", repeat) for repeat in repeats)
        ):
            raise regex.error("it is too large")
        return regex.match(pattern, name, timeout=limits.PATTERN_SECONDS) is not None
    except (regex.error, RecursionError, TimeoutError) as error:
        raise CheckpointError(f"The quantization config has the unusable pattern {pattern!r:.80}: {error}") from error
