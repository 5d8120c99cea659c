"""A trace or a kernel's region as a script that needs only torch, for bug reports."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from thunderlab.ir import Kernel, Node, Trace, Value
from thunderlab.ir.interpreter import Observer
from thunderlab.ir.symbolic.bindings import Sizes, concrete
from thunderlab.ops.autograd_operators import CALL_HOOK, CUSTOM_BACKWARD
from thunderlab.ops.differentiation import takes_gradients
from thunderlab.report.profile.profiling_run import ProfilingRun, outside_effect, profiling
from thunderlab.report.scripts.writing import Script, form_of
from thunderlab.runtime.cache_entry import CacheEntry
from thunderlab.runtime.pipeline import Program


def script_text(
    program: Program, subject: Trace | Node, sizes: Sizes, data: str | None = None
) -> str:
    """`subject` is a stage of `program`, or a kernel's node. `data` names a file of inputs.

    A backward stage runs after the forward pass, which makes what it saved.
    """
    captured = program.forward_stages[0]
    script, name = Script(captured, sizes, has_real_inputs=data is not None), captured.name
    if isinstance(subject, Node):
        assert isinstance(subject.op, Kernel)
        inputs = subject.op.region.inputs
        alone = Node(subject.op, inputs, {}, [Value(v.type) for v in subject.outputs], unpacks=True)
        trace = Trace("region", inputs, (alone,), alone.outputs)
        body = [f"outputs = {script.function(trace)}(*inputs)"]
        return script.text(f"The kernel {subject.op.name} of {name}.", inputs, data, body)
    if takes_gradients(subject):
        raise ValueError(
            "this stage calls torch's autograd; save 'inline gradients' or a later one"
        )
    if subject in program.forward_stages:
        body = [f"outputs = {script.function(subject)}(*inputs)"]
        return script.text(f"The stage '{subject.stage}' of {name}.", subject.inputs, data, body)
    if any(node.op in (CALL_HOOK, CUSTOM_BACKWARD) for node in subject.nodes):
        raise ValueError(
            "this backward pass calls a hook or an `autograd.Function` of yours, which a script "
            "cannot hold; the forward stages and single kernels can still be saved"
        )
    forward = program.forward_stages[-1]
    saved = [f"saved[{position}]" for position in range(len(forward.outputs))]
    arguments = program.backward_arguments(
        subject, saved, lambda v: f"made_up({form_of(v, sizes)})"
    )
    body = [f"saved = {script.function(forward)}(*inputs)"]
    body += [f"outputs = {script.function(subject)}(", *(f"    {a}," for a in arguments), ")"]
    title = f"The backward stage '{subject.stage}' of {name}, with made-up output gradients."
    return script.text(title, forward.inputs, data, body)


def save_script(
    cache_entry: CacheEntry, path: str | os.PathLike[str], of: Trace | str | None, real_inputs: bool
) -> None:
    path, subject = Path(path), _subject(cache_entry.program, of)
    if path.suffix != ".py":
        raise ValueError(f"a script's name must end in .py, unlike {path.name!r}")
    data = path.with_suffix(".pt")
    text = script_text(
        cache_entry.program, subject, cache_entry.sizes(), data.name if real_inputs else None
    )
    if real_inputs:
        torch.save(_real_inputs(cache_entry, subject), data)
    path.write_text(text, encoding="utf-8")


def _subject(program: Program, of: Trace | str | None) -> Trace | Node:
    if of is None:
        return program.forward_stages[-1]
    if isinstance(of, Trace):
        if of not in program.forward_stages and of not in program.backward_stages():
            raise ValueError("that trace is not a stage of this function's latest call")
        return of
    if not isinstance(of, str):
        raise TypeError(f"`of` must be a trace or a kernel's name, not a {type(of).__name__}")
    kernels: dict[str, Node] = {}
    for stages in (lambda: program.forward_stages, program.backward_stages):
        for node in (node for stage in stages()[-1:] for node in stage.nodes):
            if isinstance(node.op, Kernel):
                kernels.setdefault(node.op.name, node)
        if of in kernels:
            return kernels[of]
    raise ValueError(f"no kernel is named {of!r}; there are: {', '.join(kernels) or 'none'}")


def _real_inputs(cache_entry: CacheEntry, subject: Trace | Node) -> list[Any]:
    program, kept = cache_entry.program, cache_entry.example_inputs.inputs()
    if kept is None:
        raise ValueError("the call's inputs are no longer kept; call the function again")
    if isinstance(subject, Node):
        if effect := outside_effect(program):
            raise ValueError(f"finding a kernel's inputs would run {effect.op.name} again")
        if cache_entry.communicates:
            raise ValueError("finding a kernel's inputs would need the other ranks")
        with profiling(program, kept) as profiling_run:
            return _arguments_of(subject, profiling_run)
    tensors = [each.detach() if isinstance(each, torch.Tensor) else None for each in kept]
    # A joint trace takes the outputs' gradients as well.
    further = subject.inputs[len(kept) :] if subject in program.forward_stages else ()
    return tensors + [
        torch.ones(concrete(v.shape, cache_entry.sizes()), dtype=v.dtype, device=v.device)
        for v in further
    ]


class _Reached(Exception):
    """Holds the arguments of the node that was looked for."""


def _arguments_of(wanted: Node, profiling_run: ProfilingRun) -> list[Any]:
    class Watcher(Observer):
        def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            if node is wanted:
                raise _Reached(*args)
            return super().call(node, args, kwargs)

    try:
        profiling_run.stepwise(Watcher())
    except _Reached as reached:
        return [each.detach() for each in reached.args]
    finally:
        profiling_run.reset()
    raise ValueError(f"a replay does not reach {wanted.op.name}, so its real inputs are unknown")
