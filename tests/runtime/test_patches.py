"""Torch is as it was once the last user of a patch has ended."""

import gc
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import optimizer as optimizers

import thunderlab
from tests.distributed.support import Ranks
from thunderlab.distributed import activity
from thunderlab.runtime import patches


def patched_places():
    places = [(owner, name) for owner, name, _ in patches._RECORDED]
    places += [(sys.modules[f"torch.optim.{name}"], name) for name in ("adam", "sgd")]
    places += [(nn.Module, "_compiled_call_impl")]
    hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    return [*(vars(owner)[name] for owner, name in places), *map(len, hooks)]


def test_nested_recordings_put_everything_back_even_after_an_error():
    before = patched_places()
    with pytest.raises(KeyError), thunderlab.record():
        with thunderlab.record():
            pass
        assert all(now != was for now, was in zip(patched_places(), before, strict=True))
        raise KeyError
    assert patched_places() == before


def test_somebody_elses_patch_stays(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", torch.cuda.synchronize)
    with thunderlab.record():
        torch.cuda.synchronize = theirs = lambda: None
    assert torch.cuda.synchronize is theirs


def test_a_module_with_the_name_of_a_step_is_no_optimizer():
    model = type("AdamStep", (nn.Linear,), {})(2, 2)
    with thunderlab.record(executors=["torch"]) as view, torch.no_grad():
        model(torch.ones(2))
    assert [each["mode"] for each in view.current()["calls"]] == ["eval"]


def is_hooked():
    return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")


def called():
    fast = thunderlab.jit(lambda x: x.sin(), executors=["torch"])
    fast(torch.ones(2))
    return fast


def hooks_come_and_go():
    seen = {"at first": is_hooked()}
    first, second = called(), called()
    del first
    gc.collect()
    seen["with a function"] = is_hooked()
    del second
    gc.collect()
    seen["after the functions"] = is_hooked()
    with thunderlab.record():
        seen["in a recording"] = is_hooked()
    seen["after the recording"] = is_hooked()

    alive, witness = [called()], activity.current.witness
    activity.native_collectives.witness_with(lambda c: (alive.clear(), gc.collect(), witness(c)))
    dist.all_reduce(total := torch.ones(1))
    seen["after a function died in a collective"] = is_hooked()

    fast = called()
    seen["with a later function"] = is_hooked()
    dist.destroy_process_group()
    gc.collect()
    seen["after the group"] = is_hooked()
    assert total.item() == 2 and fast(torch.zeros(2)).tolist() == [0, 0]
    return [when for when, hooked in seen.items() if hooked]


@pytest.mark.slow
def test_the_hooks_on_collectives_last_as_long_as_their_users():
    with Ranks(2) as fresh:
        found = fresh.run(hooks_come_and_go)
    assert found == [["with a function", "in a recording", "with a later function"]] * 2
