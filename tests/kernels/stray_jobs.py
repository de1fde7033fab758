"""Jobs for the benchmark's workers, in a module that is quick to import."""

import os
import signal
import time


def succeed(turn):
    def span():
        start = time.time()
        time.sleep(0.1)
        return start, time.time()

    working = span()
    with turn.quiet():
        return {"working": working, "timing": span()}


def fail(turn):
    raise ValueError("no lowering")


def crash(turn):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(turn):
    time.sleep(600)
