"""Runs functions in processes of their own, since JAX fixes its number of devices when it starts."""

import functools
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import jax
from jaxlib import _jax

_SECONDS = 300


def on_eight_devices(function, *arguments, **options):
    """`function` must be importable without PyTorch. All calls share one process."""
    return _eight_devices().submit(function, *arguments, **options).result(_SECONDS)


def on_two_processes(function, *arguments):
    """The results of two processes with two devices each, joined over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    pools = [_process(_join, address, rank) for rank in range(2)]
    try:
        return [call.result(_SECONDS) for call in [pool.submit(function, *arguments) for pool in pools]]
    finally:
        _stop(pools)


def _stop(pools):
    """Processes that wait for each other would never end by themselves."""
    for pool in pools:
        for process in pool._processes.values():
            process.kill()
    for pool in pools:
        pool.shutdown()


@functools.cache
def _eight_devices():
    return _process(_start, 8)


def _process(start, *arguments):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, arguments)


def _start(devices):
    # Far fewer cores than devices is where collectives and kernels could wait for each other's threads.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)


def _join(address, rank):
    _start(2)
    # The collectives would otherwise listen on the host's own address.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
