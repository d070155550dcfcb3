"""Spreading work that releases the interpreter's lock, such as compiling, hashing and copying, over the cores."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from planish.system import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], most_threads: int) -> list[Result]:
    """Map a function over items, in their order. The caller works too, so it is done even if no thread can start."""
    waiting = list(enumerate(items))[::-1]
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            while taken := take():
                results[taken[0]] = work(taken[1])
        except BaseException as error:
            waiting.clear()
            errors.append(error)

    def take() -> tuple[int, Item] | None:
        with suppress(IndexError):
            return waiting.pop()
        return None

    helpers = []
    with suppress(RuntimeError):  # memory is short, or the interpreter is ending
        for _ in range(min(most_threads, len(waiting), usable_cores()) - 1 if len(waiting) > 1 else 0):
            (helper := threading.Thread(target=drain, name="planish")).start()
            helpers.append(helper)
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors.pop(0)
    return [results[number] for number in range(len(results))]
