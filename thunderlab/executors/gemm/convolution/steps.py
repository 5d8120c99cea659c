"""A kernel that is several launches, such as copies of its operands and then the convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from thunderlab import ops
from thunderlab.executors.gemm.launching import Plan, launcher
from thunderlab.executors.kernel.launcher import evaluator
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Value
from thunderlab.ops.layout import strides_with_innermost


def dense_like(value: Value, channels_last: bool) -> Value:
    strides = strides_with_innermost(value.shape, (1,) if channels_last else ())
    return Value(replace(value.tensor_type, strides=strides))


class Steps:
    """A function of `inputs` that runs one launch after another."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self.values = list(inputs)
        self.calls: list[tuple[Run, list[int]]] = []

    def add(self, run: Run, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.calls.append((run, list(map(self.values.index, inputs))))
        self.values += outputs

    def launch(
        self, entry: object, plan: Plan, tensors: Sequence[Value | None], outputs: Sequence[Value]
    ) -> None:
        inputs = list(self.values)
        self.add(launcher(entry, plan, tensors, inputs, outputs), inputs, outputs)

    def copy(self, value: Value, channels_last: bool) -> Value:
        """A dense copy that torch makes."""
        copy = dense_like(value, channels_last)
        strides = evaluator(copy.strides)
        self.add(lambda x: [ops.clone.run(x, strides())], [value], [copy])
        return copy

    def pad(self, image: Value, before: int, after: int) -> Value:
        """A channels-last copy with zeros at the ends of each row."""
        shape = (*image.shape[:-1], before + image.shape[-1] + after)
        padded = Value(
            replace(image.tensor_type, shape=shape, strides=strides_with_innermost(shape, (1,)))
        )
        sizes = evaluator((shape, padded.strides, before))

        def run(x: torch.Tensor) -> list[torch.Tensor]:
            shape, strides, start = sizes()
            result = x.new_empty_strided(shape, strides).zero_()
            result.narrow(-1, start, x.shape[-1]).copy_(x)
            return [result]

        self.add(run, [image], [padded])
        return padded

    def function(self, outputs: Sequence[Value]) -> Run:
        calls, positions = self.calls, list(map(self.values.index, outputs))
        if len(calls) == 1:
            return calls[0][0]

        def run(*arguments: torch.Tensor) -> list[torch.Tensor]:
            tensors = list(arguments)
            for call, reads in calls:
                tensors += call(*(tensors[at] for at in reads))
            return [tensors[at] for at in positions]

        return run
