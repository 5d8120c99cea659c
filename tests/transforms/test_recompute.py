import copy

import pytest
import torch
from torch import nn

import thunderlab
from thunderlab.transforms.recompute import Recompute


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(32), nn.Linear(32, 96)
        self.up, self.down, self.drop = nn.Linear(32, 128), nn.Linear(128, 32), nn.Dropout(dropout)

    def forward(self, x):
        heads = self.mix(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.drop(self.down(nn.functional.gelu(self.up(x))))


def blocks(count=4, dropout=0.0):
    return nn.Sequential(*(Block(dropout) for _ in range(count)))


def trained(model, *transforms):
    """It has given eager's gradients twice."""
    twin, fast = copy.deepcopy(model), thunderlab.jit(model, transforms=transforms, fallback=False)
    for seed in range(2):
        x, found = torch.randn(4, 64, 32), []
        for each in (fast, twin):
            torch.manual_seed(seed)
            found.append(torch.autograd.grad(each(x).square().mean(), list(each.parameters())))
        torch.testing.assert_close(*found)
    return fast


def saved_bytes(fast):
    (forward,) = (trace for trace in thunderlab.last_traces(fast) if trace.stage == "forward")
    return sum(v.type.nbytes for v in forward.outputs[1:] if v.producer and v.type)


@pytest.mark.parametrize("share", [0.8, 0.5, 0.25])
def test_it_saves_within_one_of_four_blocks_of_its_share(share):
    usual = saved_bytes(trained(blocks()))
    assert (
        (share - 0.25) * usual < saved_bytes(trained(blocks(), Recompute(share))) <= share * usual
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_under_autocast_it_saves_no_rounded_copy_of_a_weight():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    fast = thunderlab.jit(model, transforms=["autocast", Recompute(0.25)], fallback=False)
    for _ in range(2):
        x = torch.randn(32, 64, requires_grad=True)
        ours, eager = (torch.autograd.grad(each(x).sum(), x)[0] for each in (fast, model))
        assert 0 < (ours - eager).norm() / eager.norm() < 0.02
    assert saved_bytes(fast) < 32 * 256 * 2


def test_a_budget_in_bytes():
    assert 400_000 < saved_bytes(trained(blocks(), Recompute(max_bytes=600_000))) <= 600_000


def test_a_budget_that_is_met_already_changes_nothing():
    assert saved_bytes(trained(blocks(1), Recompute(1))) == saved_bytes(trained(blocks(1)))


def test_random_draws_are_not_repeated():
    fast = trained(blocks(2, dropout=0.3), "recompute")
    assert saved_bytes(fast) <= saved_bytes(trained(blocks(2, dropout=0.3))) / 2
    assert not any(node.op.random for node in thunderlab.last_backward_traces(fast)[-1].nodes)


def test_layers_come_back_one_stretch_at_a_time():
    def backward_peak(fast):
        trace = thunderlab.last_backward_traces(fast)[0]
        last_read = {value: node for node in trace.nodes for value in node.inputs}
        alive, peak = {value for value in trace.inputs if value.ndim > 2}, 0
        for node in trace.nodes:
            alive |= {v for v in node.outputs if node.op.kind.value != "view"}
            peak = max(peak, sum(value.type.nbytes for value in alive))
            alive = {value for value in alive if last_read.get(value, node) is not node}
        return peak

    assert backward_peak(trained(blocks(8), Recompute(0))) < backward_peak(trained(blocks(8))) * 0.6


def test_a_budget_out_of_reach_is_reported():
    with pytest.warns(RuntimeWarning, match="cannot meet its budget of 100 bytes"):
        trained(blocks(2, dropout=0.3), Recompute(max_bytes=100))


@pytest.mark.parametrize(
    "budget", [{"share": 2**20}, {"max_bytes": -1}, {"share": 1, "max_bytes": 1}]
)
def test_a_senseless_budget_is_refused(budget):
    with pytest.raises(ValueError, match="max_bytes"):
        Recompute(**budget)


def test_a_loss_that_recomputes_returned_logits_copies_no_weight():
    body, head = blocks(2), nn.Linear(32, 4096)

    def loss_and_logits(x):
        logits = head(body(x))
        return nn.functional.cross_entropy(logits[0], torch.arange(16)), logits

    fast = thunderlab.jit(loss_and_logits, transforms=[Recompute(0.3)], fallback=False)
    for _ in range(2):
        x, weights = torch.randn(1, 16, 32), [*body.parameters(), *head.parameters()]
        torch.testing.assert_close(
            *(torch.autograd.grad(each(x)[0], weights) for each in (fast, loss_and_logits))
        )
    saved = thunderlab.last_traces(fast)[-1].outputs[2:]
    assert 0 < sum(v.type.nbytes for v in saved if v.producer) < head.weight.nbytes / 2
