"""What the back ends that generate C share: the compiler, the disk cache, threads and buffers."""

from thunderlab.executors.native import buffers, cache
from thunderlab.executors.native.threads import PARALLEL_FOR
from thunderlab.executors.native.toolchain import (
    C_FLAGS,
    BuildError,
    build,
    build_all,
    identity_of,
    machine_key,
    unavailable_reason,
)

__all__ = [
    "C_FLAGS",
    "PARALLEL_FOR",
    "BuildError",
    "buffers",
    "build",
    "build_all",
    "cache",
    "identity_of",
    "machine_key",
    "unavailable_reason",
]
