"""Training loops with planted times and faults."""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import thunderlab


class Rows(Dataset):
    """Positive rows. The item at `bad` starts with `poison` instead."""

    def __init__(self, count, *, delay=0.0, bad=None, poison=-1.0):
        self.x, self.y, self.delay = torch.rand(count, 8) + 0.5, torch.randn(count, 1), delay
        if bad is not None:
            self.x[bad, 0] = poison

    def __len__(self):
        return len(self.x)

    def __getitem__(self, at):
        time.sleep(self.delay)
        return self.x[at], self.y[at]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 16), nn.Linear(16, 1)

    def forward(self, x):
        logarithm = x.log()
        return self.b(self.a(logarithm).tanh())


def train(model, rows, *, epochs=1, batch=4, loss_of=F.mse_loss, optimizer=None):
    optimizer = optimizer or torch.optim.RMSprop(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(epochs):
        for x, y in DataLoader(rows, batch_size=batch):
            loss = loss_of(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


def line_text(report, position):
    line = report["lines"][position]
    source = report["sources"][line["source"]]
    return source["text"].split("\n")[line["number"] - source["first_line"]].strip()


def fact(facts, label):
    return next(each for each in facts if each["label"] == label)


def broken_run():
    """Four steps of a function that three graph breaks divide into four parts."""
    first, second, third = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(nn.ModuleList([first, second, third]).parameters(), 0.01)

    def peek(h):
        after = h.detach().numpy()  # <b>bold</b>
        return after.size

    @thunderlab.jit(executors=["torch"])
    def step(x):
        h = first(x).tanh()
        before = h.detach().numpy().size
        h = second(h).sin()
        peek(h)
        loss = third(h).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return before

    with thunderlab.record() as view:
        for _ in range(4):
            step(torch.randn(3, 4))
    view.subject.kept_alive = step  # A replay refers to the weights weakly.
    return view


def one_call_with_effects():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    with thunderlab.record(executors=["torch"]) as view:
        model(torch.randn(3, 4)).sum().backward()
    return view
