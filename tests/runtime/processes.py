"""Other threads, other processes and signals."""

import multiprocessing
import os
import signal
import threading
from contextlib import contextmanager

import pytest


@contextmanager
def meanwhile(work):
    """Another thread does the work over and over."""
    done = threading.Event()
    thread = threading.Thread(target=lambda: [work() for _ in iter(done.is_set, True)])
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@contextmanager
def interrupted():
    """Gives a function that presses Ctrl-C after so many seconds."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield lambda seconds: threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()
    finally:
        signal.signal(signal.SIGINT, previous)
