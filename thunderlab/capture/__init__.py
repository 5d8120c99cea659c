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
from thunderlab.capture import (  # noqa: F401
    builtin_rules,
    cache_rules,
    dynamo_functions,
    foreach_rules,
    generation_rules,
    iteration_rules,
    library_rules,
    matching,
    method_rules,
    module_hooks,
    opcodes,
    operator_rules,
    profiler_rules,
)
from thunderlab.capture.decoder import NEWEST_PYTHON
from thunderlab.capture.eager_saves import Differentiation
from thunderlab.capture.generated import GeneratedFunction
from thunderlab.capture.generators import default_generators
from thunderlab.capture.guards import Prologue, describe
from thunderlab.capture.history import History

__all__ = [
    "NEWEST_PYTHON",
    "Captured",
    "Differentiation",
    "Ended",
    "GeneratedFunction",
    "History",
    "Prologue",
    "Raised",
    "capture_call",
    "default_generators",
    "describe",
    "generated_origins",
    "is_capturing",
]
