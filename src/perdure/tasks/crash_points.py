"""Named points at which a worker can be made to crash, to show that nothing is doubled or lost."""

import os
import signal
from collections.abc import Callable
from enum import StrEnum


class Point(StrEnum):
    """The moments around an effect and a checkpoint at which a crash matters."""

    BEFORE_INTENT = "before_intent"
    AFTER_INTENT = "after_intent"
    AFTER_CALL = "after_call"
    AFTER_RECEIPT = "after_receipt"
    BEFORE_CHECKPOINT = "before_checkpoint"
    AFTER_CHECKPOINT = "after_checkpoint"


CrashHook = Callable[[Point, str], None]
"""Gets each point, with the effect's or node's name. Raising `Abort` ends the attempt as a crash would."""


def real_crash(wanted: str | None) -> CrashHook:
    """Return a hook that SIGKILLs this process at `wanted`: PERDURE_CRASH_AT's POINT or POINT:NAME."""

    def reach(point: Point, name: str) -> None:
        if wanted in (point.value, f"{point.value}:{name}"):
            os.kill(os.getpid(), signal.SIGKILL)

    return reach
