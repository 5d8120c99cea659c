"""A disk cache that may be missing, read-only, full, corrupt or shared between processes.

It is kept below a size by removing the entries that were used longest ago. It holds code
that will be run, so a folder or a file that another user can write to is never used.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MAX_BYTES = 512 << 20
_TRIMS_PER_TURNOVER = 16
_DISK_BLOCK = 4096
_ABANDONED_AFTER = 24 * 3600  # seconds, for a draft whose writer was killed
# The user may name a folder that holds other things, and those are not ours to remove.
_FOLDERS = ("native", "validated", "autotune", "programs")
_ENTRY = re.compile(r"[0-9a-f]{32}(\.so)?")
_DRAFT = re.compile(r"[0-9a-f]{32}(\.so)?\.\w+\.part")

_OPEN_FILES = Path("/proc/self/fd")

_room: dict[Path, int] = {}  # what this process may still write there before it trims again


def directory() -> Path:
    if chosen := os.environ.get("THUNDERLAB_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "thunderlab")


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _is_own_group(group: int) -> bool:
    """Many systems give each user a group, and let it write to all that the user makes."""
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        user, found = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(group)
        return group != 0 and found.gr_name == user and set(found.gr_mem) <= {user}
    return False


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user and root can write to it."""
    if os.name != "posix":  # No C is built or loaded there.
        return True
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        return False
    return not status.st_mode & stat.S_IWGRP or _is_own_group(status.st_gid)


@functools.cache
def _warn_once(folder: Path) -> None:
    warnings.warn(
        f"thunderlab does not use its cache in {folder}, as other users can write there, so each "
        "process builds its kernels anew. Run `chmod go-w` on that folder, or name one of your "
        "own in THUNDERLAB_CACHE_DIR.",
        RuntimeWarning,
        stacklevel=2,
    )


def _require_private(folder: Path, status: os.stat_result) -> None:
    if not _is_private(status):
        _warn_once(folder)
        raise PermissionError(f"other users can write to {folder}")


@contextlib.contextmanager
def private_path(name: str, *, create: bool = False) -> Iterator[Path]:
    """Where the entry `name` is, for use inside the block. Raises OSError."""
    root = directory()
    path = root / name
    for folder in (root, path.parent):
        if create:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        # In a sticky folder such as /tmp, nobody else can move or replace ours.
        if folder is not root or not status.st_mode & stat.S_ISVTX:
            _require_private(folder, status)
    if not _OPEN_FILES.is_dir():
        yield path
        return
    # Held open, the folder cannot be swapped by someone who can write to one above it.
    handle = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _require_private(path.parent, os.fstat(handle))
        yield _OPEN_FILES / str(handle) / path.name
    finally:
        os.close(handle)


def read_at(path: Path, name: str) -> bytes | None:
    """As `read`, from the entry's `private_path`. Raises OSError."""
    with path.open("rb") as file:
        if not _is_private(os.fstat(file.fileno())):
            return None
        stored = file.read()
    with contextlib.suppress(OSError):
        os.utime(path)
    content = stored[:-_CHECKSUM_BYTES]
    return content if stored[-_CHECKSUM_BYTES:] == _checksum(name, content) else None


def read(name: str) -> bytes | None:
    """What `write` stored under `name`, a relative path. None if it is absent or damaged."""
    with contextlib.suppress(OSError), private_path(name) as path:
        return read_at(path, name)
    return None


def write(name: str, content: bytes) -> None:
    """Store `content` if the disk allows. A reader sees all of it or none."""
    root, size = directory(), _on_disk(len(content) + _CHECKSUM_BYTES)
    with contextlib.suppress(OSError), private_path(name, create=True) as path:
        if _room.get(root, 0) < size:
            _room[root] = max(_MAX_BYTES // _TRIMS_PER_TURNOVER, size)
            _trim(root, _MAX_BYTES - _room[root])
        _room[root] -= size
        handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content + _checksum(name, content))
            os.replace(draft, path)
        except BaseException:
            os.unlink(draft)
            raise


def _on_disk(nbytes: int) -> int:
    return nbytes + -nbytes % _DISK_BLOCK


def _trim(root: Path, most_bytes: int) -> None:
    """A library that a process has loaded keeps working when its file is removed."""
    entries, doomed = [], []
    long_ago = time.time() - _ABANDONED_AFTER
    for folder in _FOLDERS:
        with contextlib.suppress(OSError), os.scandir(root / folder) as files:
            for file in files:
                with contextlib.suppress(OSError):  # Another process may be trimming too.
                    status = file.stat(follow_symlinks=False)
                    if _ENTRY.fullmatch(file.name):
                        entries.append((status.st_mtime_ns, _on_disk(status.st_size), file.path))
                    elif _DRAFT.fullmatch(file.name) and status.st_mtime < long_ago:
                        doomed.append(file.path)
    for _, size, path in sorted(entries, reverse=True):
        most_bytes -= size
        if most_bytes < 0:
            doomed.append(path)
    for path in doomed:
        with contextlib.suppress(OSError):
            os.unlink(path)
