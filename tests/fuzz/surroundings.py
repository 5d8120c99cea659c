"""What a training loop does around a call. `compile` is the identity for eager.

Each returns what it compiled, and a call. `inputs_of(n)` makes the inputs of the n-th next call.
"""

import contextlib
import copy
from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint

from thunderlab.executors.command_buffers import warming


@contextlib.contextmanager
def early_command_buffers():
    """Gives the list of the buffers so far, which are made at a trace's second run."""
    found, plan = [], warming.with_command_buffers

    def planning(*args, **kwargs):
        trace, buffers = plan(*args, **kwargs)
        found.extend(buffers)
        return trace, buffers

    with mock.patch.multiple(warming, WARM_AT=2, with_command_buffers=planning):
        yield found


def plain(program, compile):
    fast = compile(program)
    return fast, lambda inputs, inputs_of: fast(*inputs)


def checkpointed(program, compile):
    """Another call comes between the forward pass and its recomputation, and may compile anew."""
    fast = compile(program)

    def call(inputs, inputs_of):
        outputs = checkpoint(fast, *inputs, use_reentrant=False)
        try:
            fast(*inputs_of(1))
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            if type(error).__module__.startswith("thunderlab"):
                raise
        return outputs

    return fast, call


def _unsaved(program, inputs):
    """The positions of the inputs that eager's backward pass does not read."""
    saved = set()

    def pack(tensor):
        saved.add(tensor.untyped_storage().data_ptr())
        return tensor.detach()

    with torch.random.fork_rng(), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        program(*inputs)
    return [at for at, each in enumerate(inputs) if each.untyped_storage().data_ptr() not in saved]


def overwritten(program, compile):
    """Inputs change before the backward pass, in a way that autograd does not notice."""
    fast = compile(program)

    def call(inputs, inputs_of):
        free = [inputs[at] for at in _unsaved(program, inputs_of(0))]
        outputs = fast(*inputs)
        for each in free:
            if each.is_floating_point() and each.is_contiguous():
                each.data.add_(0.25)
        return outputs

    return fast, call


class Holder(torch.nn.Module):
    def __init__(self, program, compile):
        super().__init__()
        self.program, self.shift = program, torch.nn.Buffer(torch.zeros(()))
        self.forward = compile(self.forward)

    def forward(self, *inputs):
        return [*self.program(*inputs), self.shift * 1]


def copied(program, compile):
    """A deep copy of a module with a compiled method has to read its own state."""
    original = Holder(program, compile)
    twin = copy.deepcopy(original)

    def call(inputs, inputs_of):
        original.shift.fill_(1)
        twin.shift.fill_(inputs[0].numel() + 2)
        return twin(*inputs)

    return twin.forward, call


SURROUNDINGS = {each.__name__: each for each in (plain, checkpointed, overwritten, copied)}
