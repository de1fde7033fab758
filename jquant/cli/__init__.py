"""The `jquant` command. Commands import JAX only when they run, so that `--help` is quick."""

from jquant.cli.app import main

__all__ = ["main"]
