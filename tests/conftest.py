import os

import pytest
import torch

os.environ["THUNDERLAB_VALIDATE"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """Playwright keeps an event loop running until the end, which no other test may meet."""
    items.sort(key=lambda item: item.path.parent.name == "browser")
