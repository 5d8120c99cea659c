"""The guard that a backward pass would run nobody's hooks, and would end at the call's inputs."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch.utils.hooks import RemovableHandle

from thunderlab.capture.training.eager_graph import node_of

_FACTS = operator.attrgetter("is_leaf", "grad_dtype")
_own_hooks = 0


def _hooks_so_far() -> int:
    """Torch numbers all the hooks that Python registers, on a tensor, a node or a module."""
    return RemovableHandle.next_id - _own_hooks


def is_hooked(tensor: torch.Tensor) -> bool:
    """Whether Python code runs when the tensor's gradient arrives."""
    global _own_hooks
    if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        return True
    # A leaf's autograd node holds the leaf, and lives only as long as somebody holds it in turn.
    if not (tensor.is_leaf and tensor.requires_grad) or tensor._use_count() == 1:  # type: ignore[attr-defined]
        return False
    node = node_of(tensor)
    for register in (node.register_prehook, node.register_hook):
        with register(is_hooked) as handle:  # A node shows its hooks only to one who adds another.
            _own_hooks += 1
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


class PlainLeaves:
    """Called with `leaves` as the prologue finds them. The first `targets` must have no hooks."""

    def __init__(self, leaves: Sequence[torch.Tensor], targets: int) -> None:
        self._facts, self._targets = list(map(_FACTS, leaves)), targets
        # Until another hook is registered, no tensor at one of these addresses can have any.
        self._unhooked: tuple[int, frozenset[int]] = -1, frozenset()

    def __call__(self, *leaves: torch.Tensor) -> bool:
        if list(map(_FACTS, leaves)) != self._facts:
            return False
        targets, now = leaves[: self._targets], _hooks_so_far()
        then, known = self._unhooked
        if now == then and known.issuperset(map(id, targets)):
            return True
        if any(is_hooked(each) for each in targets if now != then or id(each) not in known):
            return False
        self._unhooked = now, frozenset(map(id, targets))
        return True
