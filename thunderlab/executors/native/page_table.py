"""Asks Linux which of this process's pages have been written. All ranges are whole pages.

Tracking is userfaultfd's asynchronous write protection (Linux 6.7): the first write to a page takes
a minor fault, which the kernel notes and resolves by itself. No thread or signal is involved.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import struct
import sys

# From linux/userfaultfd.h and linux/fs.h.
_USERFAULTFD_SYSCALL = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API_VERSION, _WP_UNPOPULATED, _WP_ASYNC = 1, 0xAA, 1 << 13, 1 << 15
_API, _REGISTER, _UNREGISTER, _WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_PAGEMAP_SCAN, _SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2
_SCAN_ARGUMENT = struct.Struct("12Q")
# The top byte of an entry in /proc/self/pagemap, for a page that is present and is a file's.
_FILE_PAGE = 0xA0
_FILE_PAGES = bytes(byte for byte in range(256) if byte & _FILE_PAGE == _FILE_PAGE)

_found = (ctypes.c_uint64 * 3)()  # A scan needs room for one `page_region`, which is never read.

if sys.platform == "linux":
    from fcntl import ioctl


@functools.cache
def _pagemap() -> int:
    return os.open("/proc/self/pagemap", os.O_RDONLY)


@functools.cache
def _userfaultfd() -> int | None:
    """None where the kernel is too old, or a container forbids the call."""
    number = _USERFAULTFD_SYSCALL.get(platform.machine()) if sys.platform == "linux" else None
    flags = os.O_CLOEXEC | _USER_MODE_ONLY if number else 0
    if number is None or (descriptor := int(ctypes.CDLL(None).syscall(number, flags))) < 0:
        return None
    try:
        ioctl(descriptor, _API, struct.pack("3Q", _API_VERSION, _WP_ASYNC | _WP_UNPOPULATED, 0))
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def track_writes(start: int, end: int) -> bool:
    """Clears the record of writes to these pages. Returns whether new ones will be recorded."""
    if (descriptor := _userfaultfd()) is None:
        return False
    try:
        ioctl(descriptor, _REGISTER, struct.pack("4Q", start, end - start, _REGISTER_MODE_WP, 0))
        protection = struct.pack("3Q", start, end - start, _WRITEPROTECT_MODE_WP)
        ioctl(descriptor, _WRITEPROTECT, protection)
    except OSError:
        return False
    return True


def stop_tracking(start: int, end: int) -> None:
    if (descriptor := _userfaultfd()) is not None:
        with contextlib.suppress(OSError):  # The pages may be unmapped by now.
            ioctl(descriptor, _UNREGISTER, struct.pack("2Q", start, end - start))


def is_unwritten(start: int, end: int) -> bool:
    """Whether all these pages are tracked, and none was written since `track_writes`."""
    where = _SCAN_ARGUMENT.size, _SCAN_CHECK_WPASYNC, start, end, 0
    one_page = ctypes.addressof(_found), 1, 1
    scan = _SCAN_ARGUMENT.pack(*where, *one_page, 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)
    try:
        return ioctl(_pagemap(), _PAGEMAP_SCAN, bytearray(scan)) == 0
    except OSError:
        return False


def shows_its_file(start: int, end: int) -> bool:
    """A written page of a private mapping leaves its file. Slower, but needs no tracking."""
    count = (end - start) // mmap.PAGESIZE
    entries = os.pread(_pagemap(), 8 * count, 8 * (start // mmap.PAGESIZE))
    return len(entries) == 8 * count and not entries[7::8].translate(None, _FILE_PAGES)


def files_mapped_privately(start: int, end: int) -> list[str] | None:
    """The files behind these pages. None if another process could change a page unseen."""
    paths = []
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            low, high = (int(each, 16) for each in line.partition(" ")[0].split("-"))
            if low < end and start < high:
                _, permissions, _, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
                if not permissions.endswith("p"):
                    return None
                if int(inode):
                    if not path or os.stat(path[0]).st_ino != int(inode):
                        return None
                    paths.append(path[0])
    return list(dict.fromkeys(paths))


def _after_fork() -> None:
    """The inherited descriptors refer to the parent's memory."""
    _pagemap.cache_clear()
    _userfaultfd.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
