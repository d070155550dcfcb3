"""Ending a run early: by a flag, or by a signal, which Python handles on the main thread between native calls."""

import _thread
import ctypes
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

# A signal that lands on another thread does not wake the main one.
_POLL_SECONDS = 0.1


class Cancellation:
    """A flag that any thread may set. Each run that was given it then ends after the chunks that are under way."""

    def __init__(self) -> None:
        self.flag = ctypes.c_int64()

    def cancel(self) -> None:
        self.flag.value = 1


def handles_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def call_aside(native: Callable[[], int], memory: object) -> int:
    """Make a call on another thread, so that this one can handle signals meanwhile.

    If a handler raises, the call is left to end by itself. `memory` lives until then.
    """
    results = queue.SimpleQueue[int]()
    try:
        _thread.start_new_thread(lambda _: results.put(native()), (memory,))
    except RuntimeError:  # the system has no thread to spare
        return native()
    while True:
        with suppress(queue.Empty):
            return results.get(timeout=_POLL_SECONDS)
