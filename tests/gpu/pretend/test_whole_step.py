"""Forward, backward and the optimizer in one compiled call, on torch's own graphs."""

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.gpu.pretend.device import work_of
from tests.gpu.support import assert_ran_on, kernels_of
from thunderlab.executors.updates import early


class Block(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.norm = torch.nn.Embedding(32, 64), torch.nn.LayerNorm(64)
        self.projection, self.head = torch.nn.Linear(64, 192), torch.nn.Linear(64, 32)
        self.dropout = dropout

    def forward(self, ids):
        x = self.embedding(ids)
        query, key, value = self.projection(self.norm(x))[:, None].chunk(3, -1)
        attended = F.scaled_dot_product_attention(query, key, value, None, self.dropout, True)
        return self.head(x + F.dropout(attended[:, 0], self.dropout))


@pytest.mark.parametrize(
    ("dropout", "options", "clears_first"),
    [(0.0, {}, False), (0.1, {"fused": True}, False), (0.0, {}, True)],
    ids=["plain", "dropout and fused", "zero_grad first"],
)
def test_a_step_replays_as_one_graph(dropout, options, clears_first):
    model = Block(dropout).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(ids):
        if clears_first:
            optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if not clears_first:
            optimizer.zero_grad()
        return loss.detach()

    fast = thunderlab.jit(step, executors=["c", "triton", "cudagraphs"], fallback=False)
    batches = [torch.zeros(2, 16, dtype=torch.long, device="cuda") for _ in range(13)]
    eager = work_of(step, batches.pop())
    for ids in batches:
        work = work_of(fast, ids)
        schedule.step()
    assert (work.graph_launches, work.synchronizations, work.graph_nodes) == (1, 0, 0)
    assert work.launches <= 10 < eager.launches / 5  # They copy the batch, the loss and numbers.
    (graph,) = kernels_of(fast, "cudagraphs")
    assert graph.region.nodes[-1].op.name == "triton_update"
    assert_ran_on(fast, "cudagraphs")
    assert_ran_on(fast, "triton")


def test_attention_and_dropout_hold_back_no_early_update(monkeypatch):
    for limit in ("_MIN_BYTES", "_MIN_SAVED_BYTES"):
        monkeypatch.setattr(early, limit, 1024)
    model = Block(0.1).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    @thunderlab.jit(executors=["c", "triton"], fallback=False)
    def step(ids):
        F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(4):
        work = work_of(step, torch.zeros(1, 4, dtype=torch.long, device="cuda"))
    names = [node.op.name for node in thunderlab.last_traces(step)[-1].nodes]
    assert names.index("triton_update") < names.index("autograd_backward")
    assert work.synchronizations == 0
    assert_ran_on(step, "triton")
