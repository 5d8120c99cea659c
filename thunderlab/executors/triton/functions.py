"""What generated kernels import. Triton's interpreter needs its own form of each."""

from __future__ import annotations

import triton
import triton.language as tl

__all__ = ["bfloat16", "check_index", "libdevice", "max_along", "maximum", "min_along", "minimum"]


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


if triton.knobs.runtime.interpret:
    from thunderlab.executors.triton.interpreted import (
        bfloat16,
        check_index,
        libdevice,
        max_along,
        min_along,
    )
    from thunderlab.executors.triton.interpreted import loop_range as range

    __all__ += ["range"]
else:
    from triton.language.extra import libdevice  # type: ignore[no-redef]

    # `tl.max` and `tl.min` skip NaN, which torch passes on.
    @triton.jit
    def max_along(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
        return tl.reduce(x, axis, maximum, keep_dims=True)

    @triton.jit
    def min_along(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
        return tl.reduce(x, axis, minimum, keep_dims=True)

    @triton.jit
    def bfloat16(x: tl.tensor) -> tl.tensor:
        return x.to(tl.bfloat16)

    @triton.jit
    def check_index(is_bad: tl.tensor) -> None:
        tl.device_assert(is_bad == 0, "index out of range")
