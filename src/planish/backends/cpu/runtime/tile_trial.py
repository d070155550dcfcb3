"""Code that uses AMX brings a trial with it, which it must pass before it first runs in a process."""

import ctypes
import threading
from enum import IntEnum

from planish.backends.cpu.runtime.image import Image, load
from planish.errors import TargetDropped
from planish.system.features import TILE_FEATURES
from planish.system.processor import drop_features

TRIAL = "try_tiles"


class Verdict(IntEnum):
    """Any other number means that the trial was ended by a signal."""

    NOT_STARTED = -1
    PASSED = 0
    REFUSED = 1
    DIFFERS = 2


_REASONS: dict[int, str] = {
    Verdict.NOT_STARTED: "no process could be started to try it",
    Verdict.REFUSED: "the system does not permit it, as when a thread has a small stack for signals",
    Verdict.DIFFERS: "it gave wrong results in a trial",
}
_passed = threading.Event()


def pass_trial(image: Image) -> None:
    """Get the permission that an image's code needs, if any, or else drop its target."""
    if _passed.is_set() or TRIAL not in dict(image.exports):
        return
    loaded = load(image)
    if (verdict := ctypes.CFUNCTYPE(ctypes.c_int64)(loaded[TRIAL])()) != Verdict.PASSED:
        drop_features(TILE_FEATURES)
        reason = _REASONS.get(verdict, "its instructions failed in a trial")
        raise TargetDropped(f"planish does without this processor's AMX, since {reason}.")
    _passed.set()
