"""What may happen to a call at any of its points: another thread runs, or a signal arrives."""

import contextlib
import dis
import signal
import sys
import threading

import torch


class Interrupt(BaseException):
    pass


def _polls(frame):
    """Closing a generator enters it too, but CPython runs no handler and no other thread there."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["RESUME"]


@contextlib.contextmanager
def at_points(points, action):
    """Run `action` as thunderlab enters its n-th function, for each n. Gives the results."""
    count, results = 0, []

    def watch(frame, event, argument):
        nonlocal count
        if event == "call" and "thunderlab" in frame.f_code.co_filename and _polls(frame):
            count += 1
            if count in points:
                results.append(None)
                results[-1] = action()

    sys.setprofile(watch)
    try:
        yield results
    finally:
        sys.setprofile(None)


def random_points(rng, count):
    """As many in a cache hit, which enters few functions, as in a capture, which enters many."""
    return {int(2 ** rng.uniform(0, 14)) for _ in range(count)}


def on_another_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()))
    thread.start()
    thread.join()
    return results[0]


def interrupt():
    def handler(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise Interrupt

    if signal.getsignal(signal.SIGUSR1) in (signal.SIG_DFL, signal.SIG_IGN):
        signal.signal(signal.SIGUSR1, handler)
    signal.raise_signal(signal.SIGUSR1)


def assert_torch_works():
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert not torch.is_inference_mode_enabled() and not torch._C._len_torch_dispatch_stack()
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert (torch.ones(1, requires_grad=True) * 2).grad_fn is not None
