"""An ordinary training script, which knows nothing of thunderlab."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=256)
width = parser.parse_args().width

inputs = torch.randn(2560, 64)
model = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 64))
optimizer = torch.optim.AdamW(model.parameters())
for x, y in DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=64):
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.4f}")
