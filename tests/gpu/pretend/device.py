"""The counters and settings of cuda.c."""

import ctypes
from typing import NamedTuple

library = ctypes.CDLL("libcuda.so.1")


def variable(name):
    return ctypes.c_long.in_dll(library, name)


def is_allocated(address):
    return bool(library.is_allocated(ctypes.c_uint64(address)))


class Work(NamedTuple):
    """A copy counts as a launch."""

    launches: int
    graph_launches: int
    synchronizations: int
    graph_nodes: int


def work_of(function, *args):
    before = [variable(name).value for name in Work._fields]
    function(*args)
    return Work(*(variable(n).value - b for n, b in zip(Work._fields, before, strict=True)))
