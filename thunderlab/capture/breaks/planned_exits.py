"""Side exits that a capture finds it should have taken. The next capture takes them."""

from __future__ import annotations

from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.context import Capture
from thunderlab.capture.fallback import Site
from thunderlab.capture.vm.decoder import decode
from thunderlab.ir import SourceLine


def plan_exit(capture: Capture, site: Site, reason: str) -> bool:
    """Returns whether that is news."""
    known = capture.breaks.known
    if known is None or not site or site in known.unresumable or site in known.sites:
        return False
    (code, position), planned = site[-1], side_exit(reason)
    line = decode(code).instructions[position].line
    planned.site, planned.is_placed = site, True
    planned.line = SourceLine(code.co_filename, line, code.co_name)
    known.learn(planned)
    return True
