"""The log of thunderlab's own faults, from which a call recovers. It has their tracebacks."""

from __future__ import annotations

import logging
import traceback

from thunderlab.util.interrupts import pass_on_interrupt

log = logging.getLogger("thunderlab.faults")


def log_fault(what: str, error: BaseException) -> None:
    """A signal handler's exception is no fault, and is raised again."""
    pass_on_interrupt(error)
    if log.isEnabledFor(logging.DEBUG):  # As text: a record would keep the frames' tensors alive.
        log.debug("%s\n%s", what, "".join(traceback.format_exception(error)))
