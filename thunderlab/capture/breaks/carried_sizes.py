"""Tells the trace after a graph break which sizes were symbols before it.

It would otherwise be compiled twice, to find that out for itself. The sizes go by their values in
the present call, so a wrong guess costs a needless symbol and no more.
"""

from __future__ import annotations

from thunderlab.capture.breaks.resume_points import ResumePoint
from thunderlab.capture.context import RuleState
from thunderlab.ir import hint, is_symbolic


class CarriedSizes(RuleState):
    def on_call(self) -> None:
        known, sizes = self.capture.breaks.known, self.capture.sizes
        if known is not None and type(self.capture.function) is ResumePoint:
            sizes.carried = frozenset(known.symbolic_sizes)
        elif known is not None:
            known.symbolic_sizes.clear()

    def before_epilogue(self) -> None:
        known, tensors = self.capture.breaks.known, self.capture.tensors
        if known is None or not self.capture.sizes.shape_env.symbols:
            return
        values = (v for node in tensors.builder.nodes for v in node.outputs)
        forms = {each.type for each in (*tensors.inputs, *values) if each.type}
        sizes = self.capture.sizes.simplified([n for f in forms for n in (*f.shape, *f.strides)])
        known.symbolic_sizes.update(hint(size) for size in sizes if is_symbolic(size))
