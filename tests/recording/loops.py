"""Training loops with planted times and faults."""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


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
