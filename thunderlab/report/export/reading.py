"""The bytes of a report or a profile, plain or gzipped, in chunks and within a limit."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO

LARGEST_PROFILE = 2**30

# `read(n)` reserves n bytes, so a small file stays cheap only if n is small.
_CHUNK = 2**16
_GZIP = b"\x1f\x8b"
# Byte order marks, the zeros of UTF-16, and white space.
_BEFORE_JSON = b"\xef\xbb\xbf\xfe\xff\0 \t\r\n"
# What people take for a profile, by how it starts, and what to do with it.
_OTHER_KINDS = {
    rb"PK\x03\x04": "a zip archive: unpack it",
    rb"(?s).{257}ustar": "a tar archive: unpack it",
    _GZIP: "gzipped twice: unzip it once",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "compressed, and not with gzip: unpack it",
    rb"version https://git-lfs": "a pointer of Git LFS: run `git lfs pull`",
}


def too_large(path: Path, noun: str, limit: int) -> ValueError:
    return ValueError(f"{path} is too large: {noun} has at most {limit // 2**20:,} MiB, unzipped")


def json_chunks(path: Path) -> Generator[bytes, None, None]:
    """A file that is too large, or damaged as a gzip, is refused before any of it is kept."""
    with path.open("rb") as file, _unzipping(path):
        if file.peek(len(_GZIP)).startswith(_GZIP):
            # A pipe cannot be read twice.
            source = file if file.seekable() else io.BytesIO(b"".join(_chunks(path, file)))
            for _ in _json(path, gzip.GzipFile(fileobj=source)):
                pass
            source.seek(0)
            yield from _chunks(path, gzip.GzipFile(fileobj=source))
        elif path.stat().st_size > LARGEST_PROFILE:
            raise too_large(path, "a profile", LARGEST_PROFILE)
        else:
            yield from _json(path, file)


@contextlib.contextmanager
def _unzipping(path: Path) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise ValueError(
            f"{path} is damaged: its gzip is cut short. Was it copied whole?"
        ) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: it cannot be unzipped ({error})") from None


def _chunks(path: Path, file: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    size = 0
    for chunk in iter(functools.partial(file.read, _CHUNK), b""):
        if (size := size + len(chunk)) > LARGEST_PROFILE:
            raise too_large(path, "a profile", LARGEST_PROFILE)
        yield chunk


def _json(path: Path, file: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    for position, chunk in enumerate(_chunks(path, file)):
        if position == 0:
            _check_start(path, chunk)
        yield chunk


def _check_start(path: Path, chunk: bytes) -> None:
    start = chunk.lstrip(_BEFORE_JSON)[:1]
    if start == b"<":
        raise ValueError(f"{path} is HTML or SVG: open it in a browser. load() reads .json files")
    if start not in (b"{", b"[") and not chunk.isspace():
        for pattern, kind in _OTHER_KINDS.items():
            if re.match(pattern, chunk):
                raise ValueError(f"{path} is {kind}")
        raise ValueError(
            f"{path} is not a thunderlab report or a profile from torch.profiler: "
            "both are JSON, plain or gzipped"
        )
