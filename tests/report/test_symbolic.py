"""Looking at a compilation whose sizes are symbols, which must leave it as general as it was."""

import json

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.report.programs import Stack, facts, randn
from thunderlab import extend
from thunderlab.ir import symbols_in


def resized(function, *shapes, grad=False, **options):
    fast = thunderlab.jit(function, fallback=False, **options)
    for shape in shapes:
        result = fast(randn(*shape, grad=grad))
    return fast, result


def constraints_of(fast):
    captured = thunderlab.last_traces(fast)[0]
    return symbols_in(captured.inputs, captured.nodes)[0].owner


def attends(x):
    heads = x.view(x.shape[0], x.shape[1], 2, 8).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    positions = torch.arange(x.shape[1] + 1)[1:, None]
    return (mixed.transpose(1, 2).flatten(2) / x.shape[1] + positions).square().mean()


@pytest.mark.parametrize("make", [lambda: Stack(1), lambda: attends])
def test_every_look_works_and_adds_no_constraint(make, tmp_path):
    fast, result = resized(make(), (2, 5, 16), (3, 7, 16), grad=True)
    (result if torch.is_tensor(result) else result[1]).backward()
    constraints = constraints_of(fast)
    version, view = constraints.version, thunderlab.explore(fast)
    assert facts(view.report)["Results"]["value"] == "match eager"
    assert view.diagnose()["problem"] == "none"
    assert view.weigh("int8")["on"]["peak"] > 0
    assert "[batch, seq, 16]" in view.graph().source
    view.timings("line")
    view.save(tmp_path / "report.json")
    assert thunderlab.load(tmp_path / "report.json").report == json.loads(json.dumps(view.report))
    thunderlab.save_script(
        fast, tmp_path / "script.py", view.report["kernels"][0]["name"], real_inputs=True
    )
    assert thunderlab.examine(fast, randn(4, 9, 16, grad=True)).total > 0
    assert constraints.version == version
    assert thunderlab.cache_misses(fast) == 2


def test_bytes_are_those_at_the_sizes_of_the_capture():
    fast, _ = resized(lambda x: (x * 2).tanh(), (4, 8), (6, 8), (100, 8), executors=["c"])
    report = thunderlab.explore(fast).report
    assert [kernel["bytes"] for kernel in report["kernels"]] == [2 * 6 * 8 * 4]
    assert report["memory"]["peak"] == 2 * 6 * 8 * 4
    assert [(node["bytes"], node["flops"]) for node in report["timings"]["nodes"]] == [(384, 96)]


def test_a_replay_on_other_data_leaves_a_pending_backward_pass_its_sizes():
    def positives(x):
        return x[x > 0].exp()

    fast = thunderlab.jit(positives, fallback=False, dynamic=True)
    first = torch.tensor([1.0, 2, -1, -2, -3], requires_grad=True)
    later = torch.tensor([1.0, 2, 3, 4, -3], requires_grad=True)
    pending = fast(first)
    fast(later)
    assert facts(thunderlab.explore(fast).report)["Results"]["value"] == "match eager"
    pending.sum().backward()
    torch.testing.assert_close(first.grad, torch.autograd.grad(positives(first).sum(), first)[0])
    assert thunderlab.cache_misses(fast) == 1


def test_a_nan_in_a_gradient_is_found():
    fast, _ = resized(lambda x: (x * 0).sqrt().sum(), (4, 3), (5, 3), grad=True)
    view = thunderlab.explore(fast)
    view.current()
    version = constraints_of(fast).version
    assert "sqrt" in str(view.diagnose()) or view.diagnose()["phase"] == "backward"
    assert constraints_of(fast).version == version


def test_searching_for_a_transform_and_weighing_it_pin_nothing(isolated_registries):
    def row_by_row(x):
        return torch.stack([row.tanh() for row in x])

    extend.transform(torch.tanh, row_by_row, name="rows")
    fast, _ = resized(lambda x: x.tanh() + 1, (4, 3), (5, 3))
    version, view = constraints_of(fast).version, thunderlab.explore(fast)
    (entry,) = [each for each in view.current()["extensions"] if each["name"] == "rows"]
    assert len(entry["matches"]) == 1
    assert view.weigh("rows")["on"]["error"] < 1e-6
    assert constraints_of(fast).version == version
    fast(randn(9, 3))
    assert thunderlab.cache_misses(fast) == 2
