"""`torch.utils.checkpoint`, inside the captured call and around it.

Eager's backward pass runs a checkpointed function again, side effects included, and by default
stops it at the last operator that saves a tensor. A trace can do neither, so where a program could
tell the difference, capture ends.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from thunderlab import _torch
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.rules.output_rules import filters_mutated, warn_from
from thunderlab.capture.tracing.eager_saves import Moment
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.vm import attributes
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.ir import Kind

_MODULE = torch.utils.checkpoint
top_saved_tensor_hooks = _torch.top_saved_tensors_default_hooks


def enclosing_checkpoint() -> tuple[Any, Any]:
    """The frame of the non-reentrant checkpoint that saved tensors now go to, or None.

    The second result identifies the recomputation under way, and is None in the forward pass.
    """
    hooks = top_saved_tensor_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != _MODULE.__name__:
        return None, None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    return cells["target_frame_ref"].cell_contents(), cells["gid"].cell_contents


def may_be_stopped_early() -> bool:
    frame, _ = enclosing_checkpoint()
    return frame is not None and bool(frame.early_stop)


def _has_side_effects(capture: Capture, start: Moment, stop: Moment, *, since: Moment) -> bool:
    """Whether that stretch of the call changes something older than the moment `since`."""
    effects = capture.side_effects.deferred[start.effects : stop.effects]
    if any(effect.function not in (warn_from, filters_mutated) for effect in effects):
        return True
    nodes = capture.tensors.builder.nodes
    writes = [node for node in nodes[start.nodes : stop.nodes] if node.op.kind is Kind.WRITE]
    younger = set(nodes[since.nodes :]) if writes else set()
    return any(view_chain(node.args[0])[-1].producer not in younger for node in writes)


class Checkpoints(RuleState):
    def before_epilogue(self) -> None:
        _guard_early_stop(self.capture)


def _guard_early_stop(capture: Capture) -> None:
    """At the end of the call: a checkpoint around it would not repeat its last side effects."""
    saves = capture.saves
    if not capture.tensors.differentiable:
        return
    if _has_side_effects(capture, saves.last, saves.now(), since=Moment(0, 0)):
        ask, found = capture.guards.scope.constant(may_be_stopped_early), may_be_stopped_early()
        capture.guards.equals(f"{ask}()", found, "being inside a checkpoint")
        if found:
            raise GraphBreak(
                "the call is inside a checkpoint, whose recomputation stops before the call's "
                "last side effects",
                "Move them out of the function, or give the checkpoint `early_stop=False`.",
            )


@contextlib.contextmanager
def _recomputed(capture: Capture, *, preserves_rng: bool, stops_early: bool) -> Iterator[None]:
    """The operations are marked in their origins, and the backward pass recomputes them."""
    saves = capture.saves
    outer = saves.checkpoint
    saves.checkpoints_so_far += 1
    saves.checkpoint = outer or saves.checkpoints_so_far
    start, saved_before = saves.now(), saves.last
    try:
        yield
    finally:
        saves.checkpoint = outer
    if stops_early and saves.last is saved_before:
        return
    stop = saves.last if stops_early else saves.now()
    if _has_side_effects(capture, start, stop, since=start):
        raise GraphBreak(
            "a checkpointed function has side effects, which the backward pass repeats",
            "Compile the function inside the checkpoint instead.",
        )
    nodes = capture.tensors.builder.nodes[start.nodes : stop.nodes]
    if not preserves_rng and any(node.op.random for node in nodes):
        raise GraphBreak(
            "a checkpointed function draws random numbers, which the backward pass draws anew",
            "Leave `preserve_rng_state` on.",
        )


def reentrant_checkpoint(capture: Capture, function: Any, preserves_rng: Any, *args: Any) -> Any:
    """Stands for `CheckpointFunction.apply`."""
    capture.call(_MODULE.check_backward_validity, (args,))
    has_grad = any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
    if not (has_grad and torch.is_grad_enabled()):
        with torch.no_grad():
            return capture.call(function, args)
    with _recomputed(capture, preserves_rng=bool(preserves_rng), stops_early=False):
        result = capture.call(function, args)
    capture.saves.note([each for each in args if isinstance(each, torch.Tensor)], ())
    return result


@instead_of(
    _MODULE.__name__,
    "_checkpoint_without_reentrant_generator",
    "_checkpoint_without_reentrant_generator_impl",  # Torch 2.14 calls this one.
)
def non_reentrant_checkpoint(
    capture: Capture, generator: Any, /, *args: Any, **kwargs: Any
) -> Iterator[None]:
    """Every form of `checkpoint` calls the function between this generator's two steps."""
    bound = native(inspect.signature(generator).bind, *args, **kwargs)
    bound.apply_defaults()
    options = bound.arguments
    if options["context_fn"] is not _MODULE.noop_context_fn:
        raise GraphBreak("the program gives `checkpoint` a `context_fn`")
    if options["determinism_check"] not in _MODULE._allowed_determinism_checks_to_fns:
        raise GraphBreak("the program gives `checkpoint` an unknown `determinism_check`")
    if not torch.is_grad_enabled():
        yield
        return
    overriding = attributes.get(capture, _MODULE, "_enable_checkpoint_early_stop")
    stops_early = options["early_stop"] if overriding is None else overriding
    preserves_rng = bool(options["preserve_rng_state"])
    with _recomputed(capture, preserves_rng=preserves_rng, stops_early=bool(stops_early)):
        yield
