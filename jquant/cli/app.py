import contextlib
import functools
import gc
import importlib
import pkgutil
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from jquant.cli import commands

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
# A program that embeds `app` keeps its own settings.
_owns_process = False


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"jquant {metadata.version('jquant')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run PyTorch checkpoints in Flax, quantized."""


def _add_command(command: Callable[..., None]) -> None:
    @app.command()
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from jquant.errors import JQuantError

        try:
            with _cache_compiled_programs() if _owns_process else contextlib.nullcontext():
                command(**arguments)
        except JQuantError as error:
            print("jquant:", *str(error).split(), file=sys.stderr)
            raise typer.Exit(1) from error


def _cache_compiled_programs() -> contextlib.AbstractContextManager[None]:
    import jax

    from jquant.checkpoints.configs import own_transformers
    from jquant.programs import cached_programs
    from jquant_kernels.disk_cache import cache_folder

    own_transformers()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_folder() / "programs"
        # It holds code that runs, and JAX would leave its permissions to the umask.
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        # A cache that cannot be used only costs time.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    return cached_programs()


for _module in pkgutil.iter_modules(commands.__path__):
    _add_command(getattr(importlib.import_module(f"{commands.__name__}.{_module.name}"), _module.name))


def main() -> None:
    global _owns_process
    _owns_process = True
    # Imports make some 300,000 lasting objects, and searching them for garbage takes a tenth of a short run.
    gc.set_threshold(100_000)
    try:
        app(prog_name="jquant")
    finally:
        gc.freeze()
