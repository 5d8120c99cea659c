"""Cells with a training loop whose loader ends on a short batch."""

DEFINITIONS = """
    import time
    from torch.utils.data import DataLoader

    class Rows(torch.utils.data.Dataset):
        "Batches of 8 leave a last one of 2. The row at `bad` is negative."

        def __init__(self, count=82, delay=0.0, bad=None):
            self.count, self.delay, self.bad = count, delay, bad

        def __len__(self):
            return self.count

        def __getitem__(self, at):
            time.sleep(self.delay)
            return (torch.rand(16) + 1) * (-1 if at == self.bad else 1), torch.rand(4)

    class Net(nn.Module):
        def __init__(self, gain=1.0):
            super().__init__()
            self.hidden, self.drop, self.out = nn.Linear(16, 32), nn.Dropout(0.1), nn.Linear(32, 4)
            self.gain = nn.Parameter(torch.tensor(gain))

        def forward(self, x):
            features = torch.log(x) * self.gain.sqrt()
            return self.out(self.drop(torch.tanh(self.hidden(features)) * 2 + 1))
"""

_TRAINING = """%%thunder {options}
model = Net(gain=1.0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x, y in DataLoader(Rows({rows}), batch_size=8):
    loss = F.mse_loss(model(x), y)
    {check}
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
{after}
"""


def training(options="", rows="", check="", after=""):
    return _TRAINING.format(options=options, rows=rows, check=check, after=after)
