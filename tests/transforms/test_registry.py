import pytest

from thunderlab.executors.registry import NAMES, all_executors, resolve


def test_every_executor_loads_under_its_name():
    assert [executor.name for executor in all_executors().values()] == list(NAMES)


def test_torch_comes_last_and_cudagraphs_before_it():
    assert resolve(["torch", "cudagraphs", "c", "c"]) == ("c", "cudagraphs", "torch")
    assert resolve([]) == ("torch",)


def test_the_environment_sets_the_default(monkeypatch):
    monkeypatch.setenv("THUNDERLAB_EXECUTORS", "c, torch")
    assert resolve(None) == ("c", "torch")
    monkeypatch.setenv("THUNDERLAB_EXECUTORS", "cc")
    with pytest.raises(ValueError, match=r"THUNDERLAB_EXECUTORS: unknown executor 'cc'.*gemm, c, "):
        resolve(None)
