"""Other threads, other processes and signals."""

import multiprocessing
import threading
from contextlib import contextmanager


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
