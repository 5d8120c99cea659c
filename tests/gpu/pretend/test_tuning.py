"""The GPU's candidates, under torch's real choice of attention kernels. Timings mean nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import thunderlab
from tests.gpu.support import assert_ran_on
from thunderlab import ops

BACK_ENDS = {
    "sdpa_cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa_flash": SDPBackend.FLASH_ATTENTION,
    "sdpa_efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def query(**options):
    return torch.zeros(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16, **options)


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


@pytest.mark.parametrize("name", BACK_ENDS)
def test_torch_chooses_the_back_end_that_is_asked_for(monkeypatch, name):
    chosen = []

    def run(q, k, v, *settings):
        chosen.append(torch._fused_sdp_choice(q, k, v))
        return q * 1

    monkeypatch.setattr(ops.attention, "run", run)
    fast = thunderlab.jit(attend, executors=[name], fallback=False)
    fast(query(requires_grad=True))
    assert chosen[-1] == int(BACK_ENDS[name])
    assert_ran_on(fast, name)


def test_tuning_builds_and_runs_graphs_and_back_ends():
    fast = thunderlab.jit(lambda q: attend(q.sin() * 2).exp() + 1, executors=["torch"])
    fast(query())
    names = ["sdpa_flash", "sdpa_efficient", "cudagraphs"]  # cuDNN needs a real device.
    tuned = thunderlab.explore(fast).tune(600, executors=names, transforms=())
    timed = {each["label"] for each in tuned.report["trials"] if each["time"]}
    assert timed >= {f"{name} on" for name in names}, str(tuned)
