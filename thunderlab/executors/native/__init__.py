"""What the back ends that generate C share: the compiler, the disk cache, threads and buffers."""

from thunderlab.executors.native import buffers, cache
from thunderlab.executors.native.threads import PARALLEL_FOR
from thunderlab.executors.native.toolchain import (
    C_FLAGS,
    BuildError,
    FunctionAddress,
    build,
    build_all,
    build_early,
    finish_early_builds,
    identity_of,
    library_of,
    load_again,
    machine_key,
    record_of,
    unavailable_reason,
)

__all__ = [
    "C_FLAGS",
    "PARALLEL_FOR",
    "BuildError",
    "FunctionAddress",
    "buffers",
    "build",
    "build_all",
    "build_early",
    "cache",
    "finish_early_builds",
    "identity_of",
    "library_of",
    "load_again",
    "machine_key",
    "record_of",
    "unavailable_reason",
]
