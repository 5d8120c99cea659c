"""Saves the report when a signal or `os._exit` is about to end the process without unwinding.

The script must not notice. It is shown the default action where our handler stands in, since
frameworks call whichever handler they find before their own. And the process still dies of the
signal, running no `finally` and no `atexit`, even if the main thread is stuck in a collective.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from thunderlab.runtime import patches

# What terminals and schedulers send. SIGQUIT is left alone, as a way to leave at once.
_SIGNALS = {
    signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU,
}  # fmt: skip
# Together they stay under the 30 s after which torchrun, Slurm and Kubernetes send SIGKILL.
MAX_BUSY_SECONDS, MAX_SAVING_SECONDS = 10.0, 15.0


class ExitGuard:
    """Inside `with`, `save` is called before a sudden end, with the error that stands for it.

    After a signal that happens on a thread of its own, since the main one may be blocked in C, or
    under capture's modes. The main thread is paused meanwhile, but not for as long as `is_busy()`.
    """

    def __init__(self, save: Callable[[BaseException], None], is_busy: Callable[[], bool]) -> None:
        self._save, self._is_busy = save, is_busy
        self._set, self._get, self._exit = signal.signal, signal.getsignal, os._exit
        self._patch = patches.process_exits(self._set_handler, self._get_handler, self._exit_now)
        self._reader, self._writer = os.pipe()
        self._lock = threading.RLock()  # over the pipe's content together with the handlers
        self._forking = threading.local()
        self._is_on = False
        self._fatal = 0  # the signal that is ending the process

    def __enter__(self) -> None:
        self._is_on = True
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        # Python writes a signal's number here at once, but calls handlers between bytecodes.
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        threading.Thread(target=self._watch, name="thunderlab signals", daemon=True).start()
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._in_child
        )
        for number in _SIGNALS:
            if self._get(number) is signal.SIG_DFL:
                self._set(number, self._handle)
        self._patch.hold()

    def __exit__(self, *error: object) -> None:
        self._switch_off()
        self._patch.release()
        if self._fatal:
            _pause()

    def _switch_off(self) -> None:
        if not self._is_on:
            return
        self._is_on = False
        if (scripts := signal.set_wakeup_fd(-1)) != self._writer:
            signal.set_wakeup_fd(scripts)
        for number in _SIGNALS:
            if self._get(number) == self._handle:
                self._set(number, signal.SIG_DFL)

    def _block(self) -> None:
        """Until a new child has its own handlers, its signals would go down the parent's pipe."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _in_child(self) -> None:
        self._fatal = 0
        self._switch_off()
        self._unblock()

    def _get_handler(self, signalnum: int, /) -> Any:
        return self._as_shown(self._get(signalnum))

    def _set_handler(self, signalnum: int, handler: Any) -> Any:
        if not (self._is_on and signalnum in _SIGNALS and handler == signal.SIG_DFL):
            return self._as_shown(self._set(signalnum, handler))
        with self._lock:
            self._arrived()  # Those that the script's own handler has had are not for ours.
            return self._as_shown(self._set(signalnum, self._handle))

    def _as_shown(self, handler: Any) -> Any:
        return signal.SIG_DFL if handler == self._handle else handler

    def _exit_now(self, status: int) -> NoReturn:
        try:
            if self._is_on:
                self._save_in_time(SystemExit(status))
        finally:
            self._exit(status)

    def _handle(self, number: int, frame: object) -> None:
        self._fatal = self._fatal or number
        with contextlib.suppress(OSError):  # asyncio may have taken the wakeup descriptor.
            os.write(self._writer, bytes([number]))
        if not self._is_busy():
            _pause()

    def _arrived(self) -> bytes:
        try:
            return os.read(self._reader, 2**16)
        except BlockingIOError:
            return b""

    def _watch(self) -> None:
        while not self._fatal:
            select.select([self._reader], [], [])
            with self._lock:
                for number in self._arrived():
                    if self._get(number) == self._handle:
                        self._fatal = self._fatal or number
        self._die_of(signal.Signals(self._fatal))

    def _die_of(self, number: signal.Signals) -> NoReturn:
        try:
            deadline = time.monotonic() + MAX_BUSY_SECONDS
            while self._is_busy() and time.monotonic() < deadline:
                time.sleep(0.005)
            signal.pthread_kill(threading.main_thread().ident or 0, number)  # It can pause now.
            self._save_in_time(type(number.name, (BaseException,), {})())
        finally:
            # `signal.signal` refuses to run on this thread.
            ctypes.pythonapi.PyOS_setsig(number.value, None)
            signal.raise_signal(number)
            self._exit(128 + number)  # A container's first process survives default actions.

    def _save_in_time(self, error: BaseException) -> None:
        saving = threading.Thread(target=self._save, args=(error,), daemon=True)
        saving.start()
        saving.join(MAX_SAVING_SECONDS)


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Ctrl-C is often pressed twice, or passed on by a launcher too. It waits for the block."""
    handler, deadline = signal.getsignal(signal.SIGINT), time.monotonic() + MAX_SAVING_SECONDS
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    deferred: list[int] = []

    def defer(number: int, frame: Any) -> None:
        if time.monotonic() > deadline:
            handler(number, frame)
        else:
            deferred.append(number)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if deferred:
        handler(signal.SIGINT, None)


def _pause() -> NoReturn:
    while True:
        # Other handlers still run. A DataLoader's raises, since its workers get the signal too.
        with contextlib.suppress(BaseException):
            time.sleep(60)
