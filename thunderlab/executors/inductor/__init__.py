"""Hands each region to `torch.compile`, to set Inductor's kernel beside ours."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Sequence

import torch

from thunderlab.executors.fusion import Region
from thunderlab.executors.kernel.buckets import BucketsByOnes
from thunderlab.executors.kernel.executor import FusingExecutor, device_refusal
from thunderlab.executors.kernel.launcher import conform
from thunderlab.executors.kernel.reference import Run, Tensors, as_results, result_types
from thunderlab.executors.kernel.validation import Candidate
from thunderlab.ir import Node, Symbol, Trace, current_sizes, for_each_size, symbols_in, text_of
from thunderlab.ir.printing import print_trace
from thunderlab.ir.symbolic.bindings import read_sizes


def _taking_sizes(region: Trace, names: dict[Symbol, str]) -> Run:
    """The region as a function of its symbols and then its tensors, which Dynamo can follow."""
    listing = print_trace(dataclasses.replace(region, name="region"), annotate=False)
    tensors = [f"tensor{number}" for number in range(len(region.inputs))]
    values = ", ".join(f"{symbol.name!r}: {name}" for symbol, name in names.items())
    lines = [
        f"torch._check({tensor}.size({dim}) == {text_of(size, names)})"
        for tensor, value in zip(tensors, region.inputs, strict=True)
        for dim, size in enumerate(value.shape)
    ]
    for reader in (name for name, bound in listing.namespace.items() if bound is read_sizes):
        lines += [
            f"def {reader}(*names):",
            f"    values = [{{{values}}}[name] for name in names]",
            "    return values if len(values) > 1 else values[0]",
        ]
    lines += [listing.text, f"return {listing.function_name}({', '.join(tensors)})"]
    head = f"def sized_region({', '.join([*names.values(), *tensors])}):\n"
    text = head + textwrap.indent("\n".join(lines), "    ")
    return dataclasses.replace(listing, text=text, function_name="sized_region").load()


class _InductorCandidate(Candidate):
    def prepare(self, inputs: Tensors) -> Run:
        from unittest import mock

        from thunderlab._torch import GraphLowering

        names = {s: f"symbol{n}" for n, s in enumerate(symbols_in(self.region.nodes))}
        function = _taking_sizes(self.region, names) if names else self.region.to_callable()
        compiled = torch.compile(function, fullgraph=True, dynamic=bool(names))
        expected = for_each_size([value.tensor_type for value in self.region.inputs], list)
        types = result_types(self.region)

        def run(*tensors: torch.Tensor) -> Tensors:
            laid_out = [conform(t.detach(), e) for t, e in zip(tensors, expected(), strict=True)]
            if any(tensor is None for tensor in laid_out):
                return self.reference(*tensors)
            sizes = [current_sizes()[symbol.name] for symbol in names]
            # Dynamo would compile again for each grad mode.
            with torch.no_grad():
                return as_results(compiled(*sizes, *laid_out), types(), tensors)

        sources: list[str] = []
        # Torch's own helper for this, `run_and_get_code`, drops all that Dynamo has compiled.
        with mock.patch.object(GraphLowering, "save_output_code", sources.append):
            run(*inputs)
        self.sources["inductor"] = "\n".join(sources)
        return run


class InductorExecutor(FusingExecutor):
    name = "inductor"
    description = "Compiles the same regions with torch.compile, for comparison"

    def tensors_refusal(self, node: Node) -> str | None:
        return device_refusal(node, "cpu", "cuda")

    def operator_refusal(self, node: Node) -> str | None:
        if node.op.may_raise:
            return "Inductor does not raise torch's error for an index out of range"
        return None

    def build(self, regions: Sequence[Region]) -> list[Candidate | str]:
        return [
            BucketsByOnes(region, lambda trace, _: _InductorCandidate(trace))
            if region.symbols
            else _InductorCandidate(region.trace)
            for region in regions
        ]


EXECUTOR = InductorExecutor()
