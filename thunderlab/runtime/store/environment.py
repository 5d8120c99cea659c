"""What the passes depend on beside their arguments: code, versions, the machine and settings."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import time
from pathlib import Path

import torch

from thunderlab.capture.guards.backend_flags import flag_state
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.executors import native
from thunderlab.executors.native.memory import memory_limit
from thunderlab.util.paths import OUR_FOLDER, TORCH_FOLDER

_SOURCE_SUFFIXES = (".py", ".c", ".h")
# This module is imported a moment after the package's first.
_IMPORT_STARTED = time.time() - 3
_WITHOUT_EFFECT = ("THUNDERLAB_CACHE_DIR", "THUNDERLAB_CC_TIMEOUT", "THUNDERLAB_STORE")


def _source_files(folder: str) -> list[os.DirEntry[str]]:
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(_SOURCE_SUFFIXES):
                found.append(entry)
            elif entry.name != "__pycache__" and entry.is_dir():
                found += _source_files(entry.path)
    return found


def _is_as_imported(files: list[os.DirEntry[str]]) -> bool:
    """Unlike the time of modification, `st_ctime` is not carried over by a copy or an install."""
    return bool(files) and all(each.stat().st_ctime < _IMPORT_STARTED for each in files)


def is_source_as_imported() -> bool:
    """Else this process may run old code, or a mix, which no digest of the files would name."""
    try:
        return _is_as_imported(_source_files(OUR_FOLDER))
    except OSError:
        return False


@functools.cache
def source_digest() -> str | None:
    """Of the contents, as a version number says nothing of an editable install.

    Of the paths too: stored code names its file, by which it is told from the user's.
    """
    digest = hashlib.sha256()
    try:
        for path in sorted(each.path for each in _source_files(OUR_FOLDER)):
            content = Path(path).read_bytes()
            digest.update(f"{path!a} {len(content)}".encode() + content)
    except OSError:
        return None
    return digest.hexdigest() if is_source_as_imported() else None


@functools.cache
def _cpu_caches() -> list[str]:
    """Virtual machines give CPUs that differ in these one name."""
    try:
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return [each.read_text() for each in sorted(sizes)]
    except OSError:
        return []


@functools.cache
def _torch_build() -> list[tuple[int, int]]:
    """Builds of one version may differ, as in whose random numbers they draw."""
    files = sorted(Path(TORCH_FOLDER, "lib").glob("libtorch_cpu*"))
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def environment() -> str:
    variables = sorted(
        (name, os.environ[name])
        for name in os.environ
        if name.startswith(("THUNDERLAB_", "TRITON_INTERPRET")) and name not in _WITHOUT_EFFECT
    )
    versions = source_digest(), sys.version, torch.__version__, torch.version.git_version
    machine = native.machine_key(), _cpu_caches(), memory_limit()
    settings = (
        torch.backends.cpu.get_cpu_capability(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
        [None if flag is MISSING else flag for flag in flag_state()],
        sys.float_info.min / 2 == 0,  # `torch.set_flush_denormal` changes folded constants.
    )
    return repr((versions, _torch_build(), machine, settings, variables))
