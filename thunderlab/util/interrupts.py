"""Tells an exception that came from a signal handler from one that the running code raised."""

from __future__ import annotations

import traceback
from types import FrameType

from thunderlab.util.paths import GENERATED_CODE, OUR_FOLDER

_OURS = OUR_FOLDER, GENERATED_CODE


def _is_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it has interrupted, which is also its caller."""
    if (caller := frame.f_back) is None or frame.f_code.co_filename.startswith(_OURS):
        return False
    arguments = (
        item
        for value in frame.f_locals.values()
        for item in (value if type(value) is tuple else (value,))
    )
    return any(each is caller for each in arguments)


def is_interrupt(error: BaseException) -> bool:
    """A handler can raise any class, at any point. What it raises always belongs to the caller."""
    if isinstance(error, KeyboardInterrupt):
        return True
    return any(_is_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def pass_on_interrupt(error: BaseException) -> None:
    """For each `except` clause that recovers from whatever it catches."""
    if is_interrupt(error):
        raise error
