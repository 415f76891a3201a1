"""How much main memory is free. In a container psutil tells the host's, and a process that believes it is killed."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For versions 2 and 1 of Linux's control groups, by controller: the limit, the use, and the prefix of the statistics.
FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_main_memory() -> int:
    return min([psutil.virtual_memory().available, *_left_in_groups()])


def _left_in_groups() -> Iterator[int]:
    """Each group above the process's own counts too. A container may see only its own, in the place of the top one."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, own = line.split(":", 2)
        for group in (PurePosixPath(own), *PurePosixPath(own).parents) if controller in FILES else ():
            with suppress(OSError, ValueError):  # no such group here, or a limit of "max"
                yield _left_in(GROUPS / controller / group.relative_to("/"), *FILES[controller])


def _left_in(group: Path, limit: str, use: str, prefix: str) -> int:
    left = int((group / limit).read_text()) - int((group / use).read_text())
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    cached_files = sum(int(statistics.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return max(left + cached_files, 0)
