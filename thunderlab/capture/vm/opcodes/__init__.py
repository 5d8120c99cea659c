"""What each instruction does to the stack. Guards and side effects sit behind the verbs."""

from thunderlab.capture.vm.opcodes import (
    control_flow,  # noqa: F401
    exceptions,  # noqa: F401
    matching,  # noqa: F401
    natively,  # noqa: F401
    objects,  # noqa: F401
    variables,  # noqa: F401
)
