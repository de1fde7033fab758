"""The few shapes that generation compiles for."""

from jquant_kernels import BackendName

_CHUNKS = (16, 64, 256)
_ACCELERATOR_CHUNKS = (64, 256, 1024)


def is_accelerator(backend: BackendName) -> bool:
    return backend in ("gpu", "tpu")


def cache_capacity(length: int) -> int:
    return 256 if length <= 256 else max(1024, 1 << (length - 1).bit_length())


def prefill_chunk(length: int, batch: int, backend: BackendName) -> int:
    """The chunk size that gets through a prompt soonest, padding included."""
    # A pass over the weights costs as much as this many tokens.
    chunks, overhead = (_ACCELERATOR_CHUNKS, 256) if is_accelerator(backend) else (_CHUNKS, 12)
    return min(chunks, key=lambda chunk: -(-length // chunk) * (batch * chunk + overhead))


def source_length(length: int) -> int:
    """The padded length of an encoder's input: powers of two, and halfway between them."""
    step = max(16, 1 << max((length - 1).bit_length() - 2, 0))
    return -(-length // step) * step
