"""What a training loop does around a call. `compile` is the identity for eager."""

import copy

import torch
from torch.utils.checkpoint import checkpoint


def plain(program, compile):
    fast = compile(program)
    return fast, lambda inputs, other_inputs: fast(*inputs)


def checkpointed(program, compile):
    """Another call comes between the forward pass and its recomputation, and may compile anew."""
    fast = compile(program)

    def call(inputs, other_inputs):
        outputs = checkpoint(fast, *inputs, use_reentrant=False)
        try:
            fast(*other_inputs())
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            if type(error).__module__.startswith("thunderlab"):
                raise
        return outputs

    return fast, call


def overwritten(program, compile):
    """The inputs change before the backward pass, in a way that autograd does not notice."""
    fast = compile(program)

    def call(inputs, other_inputs):
        outputs = fast(*inputs)
        for each in inputs:
            if each.requires_grad and each.is_contiguous():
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

    def call(inputs, other_inputs):
        original.shift.fill_(1)
        twin.shift.fill_(inputs[0].numel() + 2)
        return twin(*inputs)

    return twin.forward, call


SURROUNDINGS = {each.__name__: each for each in (plain, checkpointed, overwritten, copied)}
