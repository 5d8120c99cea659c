"""How much memory this process may use: the machine's, or its container's if that is less."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")  # cgroup v2, v2 and v1


@functools.cache
def memory_limit() -> int:
    """In bytes. Zero where the system does not say."""
    if os.name != "posix":
        return 0
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError, ValueError):  # There are cgroups only on Linux.
        for file in (folder / name for folder in _cgroup_folders() for name in _LIMIT_FILES):
            with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
                limits.append(int(file.read_text()))
    return min(limits)


def _cgroup_folders() -> Iterator[Path]:
    """This process's memory cgroups and all above them, whose limits bind it too."""
    groups = {}
    for line in (_PROCESS / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (_PROCESS / "mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        if (group := groups.get(filesystem.partition(" ")[0])) is not None:
            # A container may see only its own part of the tree, which starts at `root`.
            root, folder = mount.split()[3:5]
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder, each) for each in (inside, *inside.parents))
