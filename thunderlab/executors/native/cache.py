"""A disk cache that may be missing, read-only, full, corrupt or shared between processes.

It is kept below a size by removing the entries that were used longest ago.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MAX_BYTES = 512 << 20
_TRIMS_PER_TURNOVER = 16
_DISK_BLOCK = 4096
_ABANDONED_AFTER = 24 * 3600  # seconds, for a draft whose writer was killed
# The user may name a folder that holds other things, and those are not ours to remove.
_FOLDERS = ("native", "validated", "autotune")
_ENTRY = re.compile(r"[0-9a-f]{32}(\.so)?")
_DRAFT = re.compile(r"[0-9a-f]{32}(\.so)?\.\w+\.part")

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


def read(name: str) -> bytes | None:
    """What `write` stored under `name`, a relative path. None if it is absent or damaged."""
    path = directory() / name
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    content = stored[:-_CHECKSUM_BYTES]
    return content if stored[-_CHECKSUM_BYTES:] == _checksum(name, content) else None


def write(name: str, content: bytes) -> None:
    """Store `content` if the disk allows. A reader sees all of it or none."""
    root = directory()
    path, size = root / name, _on_disk(len(content) + _CHECKSUM_BYTES)
    if _room.get(root, 0) < size:
        _room[root] = max(_MAX_BYTES // _TRIMS_PER_TURNOVER, size)
        _trim(root, _MAX_BYTES - _room[root])
    _room[root] -= size
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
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
