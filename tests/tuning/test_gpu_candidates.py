"""CUDA graphs and the attention back ends as candidates, with the CPU standing in for a GPU."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import thunderlab
from tests.gpu.support import assert_matches, with_gradients
from tests.gpu.test_cudagraphs import PretendRecorder, chain
from tests.tuning.planted import USUAL, kernels, outcomes, tune, viewed
from thunderlab import _torch, ops
from thunderlab.executors import cudagraphs, sdpa

BACK_ENDS = ("sdpa_cudnn", "sdpa_flash", "sdpa_efficient")


@pytest.fixture
def preferred(monkeypatch, clock):
    """The back end that came first at each attention. Efficient wins here, and cuDNN loses."""
    monkeypatch.setattr(sdpa.AttentionExecutor, "device_type", "cpu")
    monkeypatch.setattr(ops.attention, "training_rule", None)  # On a GPU torch differentiates it.
    seen, attend = [], ops.attention.run
    costs = {int(SDPBackend.EFFICIENT_ATTENTION): -0.5, int(SDPBackend.CUDNN_ATTENTION): 0.5}

    def run(*args):
        seen.append(_torch.get_sdp_priority_order()[0])
        clock.now += USUAL * costs.get(seen[-1], 0.0)
        return attend(*args)

    monkeypatch.setattr(ops.attention, "run", run)
    return seen


def attend(q, k):
    return F.scaled_dot_product_attention(q, k, k, is_causal=True)


@pytest.mark.parametrize("trains", [False, True])
def test_the_fastest_attention_back_end_is_kept(preferred, trains):
    def inputs():
        return [torch.randn(1, 2, 4, 8, requires_grad=trains) for _ in "qk"]

    order = _torch.get_sdp_priority_order()
    fast, view = viewed(attend, *inputs())
    found = outcomes(tune(view, *BACK_ENDS))
    assert [found[f"{name} on"] for name in BACK_ENDS] == ["slower", "same", "faster"]
    assert kernels(fast) == ["sdpa_efficient_0"]
    preferred.clear()
    for given in (inputs(), inputs()):
        assert_matches(with_gradients(fast(*given), given), with_gradients(attend(*given), given))
    assert preferred == [int(SDPBackend.EFFICIENT_ATTENTION)] * 2
    assert _torch.get_sdp_priority_order() == order
    assert all(each["matches"] for each in view.report["numerics"])
    assert view.diagnose()["problem"] == "none"


def test_a_script_runs_attention_whose_back_end_was_chosen(monkeypatch, tmp_path):
    monkeypatch.setattr(sdpa.AttentionExecutor, "device_type", "cpu")
    q = torch.randn(1, 2, 4, 8)
    fast, _ = viewed(attend, q, q + 1, executors=["sdpa_flash"])
    thunderlab.save_script(fast, tmp_path / "script.py")
    script = runpy.run_path(str(tmp_path / "script.py"))
    assert_matches(script["sdpa_flash_0"](q, q + 1), [attend(q, q + 1)])


@pytest.mark.parametrize(("error", "outcome"), [(0.0, "faster"), (0.1, "wrong")])
def test_a_cuda_graph_is_judged_by_its_replays(clock, monkeypatch, error, outcome):
    class Recorder(PretendRecorder):
        def record(self, *runs):
            replay, outputs = super().record(*runs)

            def quick_replay():
                clock.now -= USUAL / 2
                replay()
                outputs[0].data.add_(error)

            return quick_replay, outputs

    monkeypatch.setattr(cudagraphs.EXECUTOR, "_device_type", "cpu")
    monkeypatch.setattr(cudagraphs.EXECUTOR, "_recorder", Recorder)
    fast, view = viewed(chain, torch.randn(5, 3))
    assert outcomes(tune(view, "cudagraphs")) == {"cudagraphs on": outcome}
    for x in torch.randn(5, 5, 3):
        assert_matches(fast(x), chain(x))
    assert kernels(fast) == ([] if error else ["cudagraphs_graph_0"])
