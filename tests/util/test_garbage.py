"""The garbage collector runs seldom while a thread compiles, and as before afterwards."""

import gc
import threading

import pytest

from thunderlab.util import phases


@pytest.fixture(autouse=True)
def usual():
    before = gc.get_threshold()
    gc.set_threshold(701)
    yield gc.get_threshold()
    gc.set_threshold(*before)


def test_only_while_compiling_and_even_after_an_error(usual):
    with pytest.raises(KeyError), phases.compiling():
        assert gc.get_threshold()[0] > usual[0] and gc.isenabled()
        with phases.running():
            assert gc.get_threshold() == usual
        raise KeyError
    assert gc.get_threshold() == usual


def test_the_last_thread_puts_it_back(usual):
    thread = threading.Thread(target=phases.compiling()(lambda: None))
    with phases.compiling():
        thread.start()
        thread.join()
        assert gc.get_threshold()[0] > usual[0]
    assert gc.get_threshold() == usual


@pytest.mark.parametrize("own", [0, 33, 10**6])
def test_the_users_own_threshold_stays(own):
    with phases.compiling():
        gc.set_threshold(own)
    assert gc.get_threshold()[0] == own
    with phases.compiling():
        assert bool(gc.get_threshold()[0]) == bool(own)
    assert gc.get_threshold()[0] == own
