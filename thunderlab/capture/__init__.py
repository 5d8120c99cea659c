"""Python to trace: the interpreter, guards and the journal."""

from thunderlab.capture.session import (
    Captured,
    Ended,
    Raised,
    capture_call,
    generated_origins,
    is_capturing,
)

# isort: split
# These register their instructions and rules.
from thunderlab.capture import builtin_rules, library_rules, matching, opcodes  # noqa: F401
from thunderlab.capture.decoder import NEWEST_PYTHON
from thunderlab.capture.generated import GeneratedFunction
from thunderlab.capture.generators import default_generators
from thunderlab.capture.guards import Prologue, describe

__all__ = [
    "NEWEST_PYTHON",
    "Captured",
    "describe",
    "Ended",
    "GeneratedFunction",
    "Prologue",
    "Raised",
    "capture_call",
    "default_generators",
    "generated_origins",
    "is_capturing",
]
