import functools
import importlib.metadata
import pkgutil
import sys
from collections.abc import Callable
from typing import Annotated, Any

import platformdirs
import typer

from jquant.cli import commands

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"jquant {importlib.metadata.version('jquant')}")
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

        _cache_compiled_programs()
        try:
            command(**arguments)
        except JQuantError as error:
            print("jquant:", *str(error).split(), file=sys.stderr)
            raise typer.Exit(1) from error


def _cache_compiled_programs() -> None:
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("jquant") / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


for _module in pkgutil.iter_modules(commands.__path__):
    _add_command(getattr(importlib.import_module(f"{commands.__name__}.{_module.name}"), _module.name))


def main() -> None:
    app(prog_name="jquant")
