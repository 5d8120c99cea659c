"""One line that says what is being compiled, once the user has had to wait. It is then erased.

It appears in a terminal and in a notebook, and never in a file or a pipe.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter

_QUIET_SECONDS, _SECONDS_BETWEEN_UPDATES = 3.0, 0.25
# Without wrapping and with the cursor put back, so that a progress bar on the line stays whole.
_AT_THE_CURSOR = "\x1b7\x1b[?7l\x1b[K{}\x1b[?7h\x1b8"


class _Thread(threading.local):
    due: float | None = None  # When the line is next updated. None outside a compilation.
    show: Callable[[str], None] | None = None


_thread = _Thread()


def _in_terminal(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(_AT_THE_CURSOR.format(text), end="", file=sys.stderr, flush=True)


def _new_line() -> Callable[[str], None] | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None and hasattr(shell, "kernel"):
        if shell.displayhook.exec_result is None:  # No cell is running.
            return None
        handle = sys.modules["IPython.display"].display({}, raw=True, display_id=True)
        return lambda text: handle.update({"text/plain": text} if text else {}, raw=True)
    with contextlib.suppress(AttributeError, ValueError):  # It may be absent or closed.
        if sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb":
            return _in_terminal
    return None


def begin() -> None:
    if threading.current_thread() is threading.main_thread():
        _thread.due = perf_counter() + _QUIET_SECONDS


def report(step: str) -> None:
    """Not for capture, during which the user's own code prints."""
    if _thread.due is None or perf_counter() < _thread.due:
        return
    _thread.due = perf_counter() + _SECONDS_BETWEEN_UPDATES
    if (show := _thread.show or _new_line()) is not None:
        _thread.show = show
        show(f"thunderlab is compiling: {step}")


def end() -> None:
    show, _thread.show, _thread.due = _thread.show, None, None
    if show is not None:
        show("")
