"""Small programs with known answers, and ways to read those from a report."""

import torch
from torch import nn

import thunderlab
from thunderlab.report.document import wording


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        hidden = torch.tanh(self.linear(x))
        grown = torch.exp(hidden * self.gain)
        return x + grown / grown.sum(-1, keepdim=True)


class Stack(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x, x.square().mean()


def randn(*shape, grad=False):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).requires_grad_(grad)


def explored(function, *args, **options):
    fast = thunderlab.jit(function, **{"fallback": False, "executors": ["c"], **options})
    fast(*args)
    return thunderlab.explore(fast)


def text_of(report, line):
    return wording.line_text(report, line)


def facts(report):
    return {fact["label"]: fact for fact in report["verdict"]}


def node_of(report, node_id):
    return next(node for node in report["nodes"] if node["id"] == node_id)
