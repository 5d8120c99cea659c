import mmap
import platform
import re
import sys

import numpy as np
import pytest
import torch

from thunderlab.executors.native import buffers
from thunderlab.executors.native.spare_pages import HUGE_PAGE, SparePages

_RELEASE = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or _RELEASE < (5, 7), reason="pages move only on Linux 5.7 and later"
)


def filled(pages, byte):
    memory = np.frombuffer(mmap.mmap(-1, pages * HUGE_PAGE, mmap.MAP_PRIVATE), np.uint8)
    memory[:] = byte
    return memory


def test_pages_move_and_the_bytes_around_them_stay():
    old, new, spare = filled(5, 1), filled(4, 2), SparePages()
    spare.take_from(old.ctypes.data + 64, old.nbytes - 128)
    taken = spare.nbytes
    assert taken >= 3 * HUGE_PAGE and np.count_nonzero(old == 0) == taken
    spare.give_to(new.ctypes.data + 64, new.nbytes - 128)
    assert np.count_nonzero(new == 1) == taken - spare.nbytes >= 2 * HUGE_PAGE
    assert old[:64].all() and old[-64:].all() and (new[:64] == 2).all() and (new[-64:] == 2).all()
    spare.trim(0)
    assert spare.nbytes == 0


def test_each_phase_gets_the_pages_of_the_last_and_a_kept_result_keeps_its_own():
    buffers.release()
    kept = buffers.allocator((3 * HUGE_PAGE,), (1,), torch.uint8)().fill_(99)
    for phase, (count, pages) in enumerate([(1, 24), (3, 8), (2, 12), (1, 24)], 1):
        new = buffers.allocator((pages * HUGE_PAGE,), (1,), torch.uint8)
        results = [new() for _ in range(count)]
        if phase > 1:
            assert sum((each[::4096] == phase - 1).float().mean() for each in results) > count / 2
        assert all(each.fill_(phase).min() == phase for each in results)
        assert buffers.held_bytes() <= 1.05 * 27 * HUGE_PAGE
        del results
    assert kept.min() == kept.max() == 99
    buffers.release()
