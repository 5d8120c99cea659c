"""Python to trace: the interpreter, guards and side effects."""

from thunderlab.capture.driver import capture_call
from thunderlab.capture.outcomes import Captured, EagerFallback, Raised
from thunderlab.capture.session import CaptureOptions, is_capturing
from thunderlab.capture.tracing.origins import generated_origins

# isort: split
# These register their instructions and rules.
from thunderlab.capture.automatic_dynamic import AutomaticDynamic
from thunderlab.capture.breaks import (  # noqa: F401
    carried_sizes,
    changing_values,
    custom_operators,
)
from thunderlab.capture.guards.prologue import Prologue, describe
from thunderlab.capture.rules import (
    builtin_rules,  # noqa: F401
    cache_rules,  # noqa: F401
    foreach_rules,  # noqa: F401
    iteration_rules,  # noqa: F401
    library_rules,  # noqa: F401
    method_rules,  # noqa: F401
    module_hooks,  # noqa: F401
    operator_rules,  # noqa: F401
    profiler_rules,  # noqa: F401
    thread_rules,  # noqa: F401
)
from thunderlab.capture.tracing.eager_saves import Differentiation
from thunderlab.capture.training import gradient_rules, optimizer_rules  # noqa: F401
from thunderlab.capture.vm import (
    opcodes,  # noqa: F401
)
from thunderlab.capture.vm.decoder import NEWEST_PYTHON
from thunderlab.util.generated_code import GeneratedFunction

__all__ = [
    "NEWEST_PYTHON",
    "AutomaticDynamic",
    "CaptureOptions",
    "Captured",
    "Differentiation",
    "EagerFallback",
    "GeneratedFunction",
    "Prologue",
    "Raised",
    "capture_call",
    "describe",
    "generated_origins",
    "is_capturing",
]
