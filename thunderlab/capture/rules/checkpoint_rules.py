"""`torch.utils.checkpoint`, inside the captured call and around it.

Eager's backward pass runs a checkpointed function again, side effects included, and by default
stops it at the last operator that saves a tensor. A trace can do neither, so where a program could
tell the difference, that is a graph break. A plain store, as in `self.last = y.detach()`, is none.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from thunderlab import _torch
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.effects.side_effects import Effect, put_item
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.native_calls import call_untraced
from thunderlab.capture.rules.output_rules import filters_mutated, warn_from
from thunderlab.capture.tracing.eager_saves import Moment
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.vm import attributes
from thunderlab.capture.vm.atoms import MISSING, is_constant
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.ir import Kind
from thunderlab.ops.opaque import tensors_in
from thunderlab.util.backward_hooks import CheckpointToken, before_backward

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
    """As the forward pass found it: the runtime clears the flag while it recomputes a call."""
    frame, _ = enclosing_checkpoint()
    return frame is not None and vars(frame).setdefault("thunderlab_stops", bool(frame.early_stop))


def unless_stopped(store: Callable[..., None], *args: Any) -> None:
    """A store after the call's last save, which a recomputation that is complete does not reach."""
    frame, recomputation = enclosing_checkpoint()
    if recomputation is None or frame.recomp_counter[recomputation] < len(frame.weak_holders):
        store(*args)


def _effects_between(capture: Capture, start: Moment, stop: Moment) -> dict[int, Effect]:
    """By position. Warnings are left out, since a repeated one is not shown."""
    effects = enumerate(capture.side_effects.deferred[start.effects : stop.effects], start.effects)
    return {at: each for at, each in effects if each.function not in (warn_from, filters_mutated)}


def _writes_tensors(capture: Capture, start: Moment, stop: Moment, *, since: Moment) -> bool:
    """Whether that part of the call writes to a tensor older than the moment `since`."""
    nodes = capture.tensors.builder.nodes
    writes = [node for node in nodes[start.nodes : stop.nodes] if node.op.kind is Kind.WRITE]
    younger = set(nodes[since.nodes :]) if writes else set()
    return any(view_chain(node.args[0])[-1].producer not in younger for node in writes)


def _is_plain_store(capture: Capture, effect: Effect) -> bool:
    """Whether it sets an attribute or item, to tensors or constants, without reading it first."""
    if effect.function is not put_item:
        return False
    mapping, key, value = effect.args
    source = capture.sources.by_id[id(mapping)]
    is_read = source.length_seen or key in source.reads or (MISSING, key) in source.reads
    items = value if type(value) is tuple else (value,)
    return (
        not is_read
        and all(
            isinstance(each, torch.Tensor) or type(each) in VARYING or is_constant(each)
            for each in items
        )
        and value is not MISSING
    )


def _changes_nothing_if_repeated(capture: Capture, effect: Effect, since: Moment) -> bool:
    """Whether, when the call returns, the place still holds what the effect stored there."""
    if not _is_plain_store(capture, effect):
        return False
    mapping, key, value = effect.args
    for other in capture.side_effects.deferred:
        is_same_owner = other is not effect and other.args and other.args[0] is mapping
        if is_same_owner and (other.function is not put_item or other.args[1] == key):
            return False
    tensors = capture.tensors
    stored = map(tensors.known_value, tensors_in((value,)))
    writes = (node for node in tensors.builder.nodes[since.nodes :] if node.op.kind is Kind.WRITE)
    written = {view_chain(node.args[0])[-1] for node in writes}
    return written.isdisjoint(view_chain(each)[-1] for each in stored if each is not None)


def _repeats_side_effects() -> GraphBreak:
    return GraphBreak(
        "a checkpointed function has side effects, which the backward pass repeats",
        "Compile the function inside the checkpoint instead.",
    )


class Checkpoints(RuleState):
    """Checks the side effects that a recomputation would repeat, or would stop before."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.repeated: list[tuple[Effect, Moment]] = []  # Each with the end of its recomputation.
        self.under_way: list[Generator[Any]] = []
        self._may_be_stopped_early = may_be_stopped_early()  # Capture's own hooks will hide it.

    def discard(self) -> None:
        for real in reversed(self.under_way):
            real.close()

    def on_return(self) -> None:
        if not all(_changes_nothing_if_repeated(self.capture, *each) for each in self.repeated):
            raise _repeats_side_effects()

    def before_epilogue(self) -> None:
        """A checkpoint around the call would not repeat what follows the call's last save."""
        capture = self.capture
        if not capture.tensors.differentiable:
            return
        last, now = capture.saves.last, capture.saves.now()
        late = _effects_between(capture, last, now)
        writes = _writes_tensors(capture, last, now, since=Moment(0, 0))
        if not late and not writes:
            return
        ask, found = capture.guards.scope.constant(may_be_stopped_early), self._may_be_stopped_early
        capture.guards.equals(f"{ask}()", found, "being inside a checkpoint")
        if not found:
            return
        if writes or not all(_is_plain_store(capture, each) for each in late.values()):
            raise GraphBreak(
                "the call is inside a checkpoint, whose recomputation stops before the call's "
                "last side effects",
                "Move them out of the function, or give the checkpoint `early_stop=False`.",
            )
        for at, effect in late.items():
            store = functools.partial(unless_stopped, effect.function)
            capture.side_effects.deferred[at] = effect._replace(function=store)


@contextlib.contextmanager
def _recomputed(
    capture: Capture, real: Generator[Any], *, preserves_rng: bool, stops_early: bool
) -> Iterator[None]:
    """The operations are marked in their origins, and the backward pass recomputes them.

    `real` is torch's own generator, which sees to that for the graph of the capturing call.
    """
    saves, state = capture.saves, capture.state(Checkpoints)
    outer, under_way = saves.checkpoint, state.under_way
    saves.checkpoints_so_far += 1
    saves.checkpoint = outer or saves.checkpoints_so_far
    start, saved_before = saves.now(), saves.last
    under_way.append(real)
    try:
        call_untraced(capture, next, real)
        yield
        native(next, real, None)
    finally:
        saves.checkpoint = outer
        under_way.remove(real)
        real.close()
    if not capture.is_live or (stops_early and saves.last is saved_before):
        return
    stop = saves.last if stops_early else saves.now()
    effects = _effects_between(capture, start, stop).values()
    are_stores = all(_is_plain_store(capture, each) for each in effects)
    nodes = capture.tensors.builder.nodes[start.nodes : stop.nodes]
    if not are_stores or _writes_tensors(capture, start, stop, since=start):
        capture.breaks.stop(_repeats_side_effects())
    elif not preserves_rng and any(node.op.random for node in nodes):
        reason = "a checkpointed function draws random numbers, which the backward pass draws anew"
        capture.breaks.stop(GraphBreak(reason, "Leave `preserve_rng_state` on."))
    state.repeated += [(each, stop) for each in effects]


def reentrant_checkpoint(capture: Capture, function: Any, preserves_rng: Any, *args: Any) -> Any:
    """Stands for `CheckpointFunction.apply`."""
    capture.call(_MODULE.check_backward_validity, (args,))
    has_grad = any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
    if not (has_grad and torch.is_grad_enabled()):
        with torch.no_grad():
            return capture.call(function, args)
    preserves_rng = bool(preserves_rng)
    options = preserves_rng, _MODULE.noop_context_fn, "default", False, False
    has_token = False

    def recompute(*again: Any) -> None:
        function(*again)
        if has_token:
            CheckpointToken()

    real = _torch.checkpoint_without_reentrant_generator(recompute, *options, *args)
    with _recomputed(capture, real, preserves_rng=preserves_rng, stops_early=False):
        result = capture.call(function, args)
        # It may have communicated. Then it has to recompute first, as it does on a native rank.
        if has_token := not capture.is_live:
            before_backward(tensors_in((result,)), CheckpointToken().unpack)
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
        return _around(contextlib.nullcontext())
    overriding = attributes.get(capture, _MODULE, "_enable_checkpoint_early_stop")
    stops_early = bool(options["early_stop"] if overriding is None else overriding)
    preserves_rng, real = bool(options["preserve_rng_state"]), generator(*args, **kwargs)
    return _around(_recomputed(capture, real, preserves_rng=preserves_rng, stops_early=stops_early))


def _around(context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    with context:
        yield
