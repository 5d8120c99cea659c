"""`torch.compile(model, backend="thunderlab")`: each of Dynamo's graphs goes through `jit`."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from thunderlab import _torch
from thunderlab.capture import generated_origins
from thunderlab.executors.registry import resolve
from thunderlab.integrations import dynamo_functions  # noqa: F401
from thunderlab.ir import Origin, SourceLine
from thunderlab.runtime import hooks
from thunderlab.runtime.compiled import CompiledFunction, Options

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_traced: weakref.WeakKeyDictionary[CompiledFunction, list[CodeType]] = weakref.WeakKeyDictionary()


def _origin(node: torch.fx.Node) -> Origin:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    stack = tuple(SourceLine(file, int(line), name) for file, line, name in frames)
    modules = tuple(
        (re.sub(r"^L\['\w+'\]\.?|_modules\['|'\]", "", path), getattr(kind, "__name__", str(kind)))
        for path, kind in node.meta.get("nn_module_stack", {}).values()
    )
    return Origin(stack, modules)


def backend(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may hold `executors`."""
    options = dict(options or {})
    executors = resolve(options.pop("executors", None))
    if options:
        raise ValueError(f"unknown option {next(iter(options))!r}; the only one is 'executors'")
    for node in graph.graph.nodes:
        # Dynamo's marker leaves replaying the random draws to a pass that only Inductor runs.
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            node.target, node.kwargs = checkpoint, {**node.kwargs, "use_reentrant": False}
    graph.recompile()
    graph.code  # noqa: B018  A lazy graph module generates its `forward` on this access.
    forward, nodes = graph.forward, list(graph.graph.nodes)
    first_line = graph._prologue_start or 0
    generated_origins[forward.__code__] = {
        first_line + line: _origin(nodes[index])
        for line, index in (graph._lineno_map or {}).items()
        if index is not None
    }
    codes = list(_torch.TracingContext.get_traced_code() or ())
    compiled = CompiledFunction(codes[0].co_qualname if codes else "graph", Options(executors))
    _traced[compiled] = codes
    return lambda *args: compiled.call(forward, args, {})


def compiled_graph(fast: Any) -> CompiledFunction | None:
    """The latest graph that Dynamo made from what `torch.compile` was given, if any."""
    module = getattr(fast, "_orig_mod", None)
    original = (
        getattr(fast, "_torchdynamo_orig_callable", None) if module is None else module.forward
    )
    functions = (original, inspect.unwrap(original)) if callable(original) else ()
    codes = {getattr(function, "__code__", None) for function in functions}
    matches = [each for each, traced in list(_traced.items()) if not codes.isdisjoint(traced)]
    return max(matches, key=lambda each: each.key, default=None)


hooks.finders.append(compiled_graph)
