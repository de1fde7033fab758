"""Run PyTorch checkpoints in Flax, quantized."""

import time

import lazy_loader

# Source files that change after this may differ from the code that is running.
_IMPORTED_AT = time.time()

# Names are imported on first use, from the list in `__init__.pyi`, so that the command line starts without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
