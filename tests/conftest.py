import os

import pytest
import torch

os.environ["THUNDERLAB_VALIDATE"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
