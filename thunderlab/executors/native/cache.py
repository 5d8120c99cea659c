"""A disk cache that may be missing, read-only, full, corrupt or shared between processes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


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
    try:
        stored = (directory() / name).read_bytes()
    except OSError:
        return None
    content = stored[:-_CHECKSUM_BYTES]
    return content if stored[-_CHECKSUM_BYTES:] == _checksum(name, content) else None


def write(name: str, content: bytes) -> None:
    """Store `content` if the disk allows. A reader sees all of it or none."""
    path = directory() / name
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content + _checksum(name, content))
            os.replace(draft, path)
        except BaseException:
            os.unlink(draft)
            raise
