"""Keeping an encoder from taking over the machine."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def give_way() -> None:
    """For this thread and those that it starts. The model's threads wait for one another, so none should be held up."""
    if sys.platform == "linux":  # elsewhere this would lower the whole process
        with suppress(PermissionError):
            os.nice(5)


@contextmanager
def ordinary_priority() -> Iterator[None]:
    """Opened as root, SVT-AV1 gives the caller and its own threads top real-time priority, which starves all else."""
    if sys.platform != "linux" or os.sched_getscheduler(0) == os.SCHED_FIFO:
        yield
        return
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        for thread in map(int, os.listdir("/proc/self/task")):
            with suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread, policy, priority)
