"""Plugs what knows of collectives into the pipeline and the backward pass."""

from __future__ import annotations

import functools

from thunderlab.autodiff.segments import register_segment_cut
from thunderlab.distributed import activity
from thunderlab.distributed.passes.early_gradients import cut_into_buckets
from thunderlab.distributed.passes.overlap_collectives import overlap_collectives
from thunderlab.distributed.passes.sign_collectives import sign_collectives
from thunderlab.runtime.autograd.lazy_backward import SegmentFunction, register_backward_wrapper
from thunderlab.runtime.stages import register_pass


def _logged(function: SegmentFunction, name: str, just_compiled: bool) -> SegmentFunction:
    if (log := activity.current) is None:
        return function
    if just_compiled:
        log.note_compiling()
    return functools.partial(log.run, name, None, function)


register_segment_cut(cut_into_buckets)
register_pass("claiming", overlap_collectives)
register_pass("running", sign_collectives)
register_backward_wrapper(_logged)
