"""Routing operators are differentiated by formulas, with no graph of torch's."""

import pytest
import torch
from torch.autograd import grad

import thunderlab
from tests.training.steps import follows_eager_on

ROWS = torch.tensor([2, 0, 2])
PICKS = {
    "topk": lambda x: x.topk(2).values,
    "topk of columns": lambda x: x.topk(2, 0, largest=False).values,
    "sort": lambda x: x.sort(descending=True).values,
    "stable sort with ties": lambda x: (x - x.detach()).sort(stable=True, dim=0).values,
    "kthvalue": lambda x: x.kthvalue(2).values,
    "max": lambda x: x.max(0).values,
    "min with ties": lambda x: (x - x.detach()).min(-1, keepdim=True).values,
    "index_add": lambda x: x.exp().index_add(0, ROWS, x[1:].sin()),
    "index_add_": lambda x: torch.zeros_like(x).index_add_(-1, ROWS, x[:, :3]),
}


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("name", PICKS)
def test_a_step_follows_eager(name, twice):
    def step(x):
        picked = PICKS[name](x)
        loss = (picked + torch.arange(picked.numel()).view_as(picked)).sin().sum()
        if twice:
            loss = grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        return picked.detach()

    fast = follows_eager_on(step, (4, 5))
    assert twice or "autograd" not in str(thunderlab.last_traces(fast)[-1])


def test_other_forms_are_left_to_torch():
    follows_eager_on(lambda x: x.index_add(0, ROWS, x[1:], alpha=2).sin().sum().backward(), (4, 5))
    follows_eager_on(lambda x: x.t().sort().values.cumsum(0).sin().sum().backward(), (4, 5))
