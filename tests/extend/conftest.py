import pytest

from thunderlab.executors.registry import EXECUTORS
from thunderlab.transforms.registry import TRANSFORMS


@pytest.fixture(autouse=True)
def forgetting_extensions():
    yield
    for registry in (EXECUTORS, TRANSFORMS):
        for name in registry.loaded.keys() - registry.built_in.keys():
            del registry.loaded[name]
