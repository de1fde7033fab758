"""The few shapes that generation compiles for."""

from jquant_kernels import BackendName

_CHUNKS = (16, 32, 64, 256)
_ACCELERATOR_CHUNKS = (64, 256, 1024)
# With more rows than this, spare slots cost more than compiling for another capacity does.
_FEW_ROWS = 8
# A queue is long, so it would soon outgrow less.
LEAST_QUEUE_CAPACITY = 256


def is_accelerator(backend: BackendName) -> bool:
    return backend in ("gpu", "tpu")


def cache_capacity(length: int, rows: int) -> int:
    power = 1 << (length - 1).bit_length()
    if rows > _FEW_ROWS:
        return max(64, power)
    return 256 if length <= 256 else max(1024, power)


def first_capacity(prompt_length: int, new_tokens: int, rows: int) -> int:
    """The cache starts with room for only so many new tokens and grows, so a generous limit costs no memory."""
    return cache_capacity(prompt_length + min(new_tokens, 32 if rows > _FEW_ROWS else 512), rows)


def prefill_chunk(length: int, batch: int, backend: BackendName) -> int:
    """The chunk size that gets through a prompt soonest, padding included."""
    # A pass over the weights costs as much as `overhead` tokens.
    chunks: tuple[int, ...] = _ACCELERATOR_CHUNKS
    overhead = 256
    if not is_accelerator(backend):
        # A call cannot be interrupted, and a processor gains nothing from more tokens at once.
        chunks, overhead = tuple(chunk for chunk in _CHUNKS if batch * chunk <= _CHUNKS[-1]) or _CHUNKS[:1], 12
    return min(chunks, key=lambda chunk: -(-length // chunk) * (batch * chunk + overhead))


def source_length(length: int) -> int:
    """The padded length of an encoder's input: powers of two, and halfway between them."""
    step = max(16, 1 << max((length - 1).bit_length() - 2, 0))
    return -(-length // step) * step
