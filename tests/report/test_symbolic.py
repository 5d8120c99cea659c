"""Looking at a compilation whose sizes are symbols, which must leave it as general as it was."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.integrations.tiny_models import prompts, tiny_model
from tests.report.programs import Stack, facts, randn, text_of
from thunderlab import extend
from thunderlab.ir import symbols_in
from thunderlab.report.export.redaction import redacted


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


def look_at_everything(fast, folder):
    constraints = constraints_of(fast)
    before, view = list(constraints), thunderlab.explore(fast)
    assert facts(view.report)["Results"]["value"] == "match eager"
    assert view.diagnose()["problem"] == "none"
    assert view.weigh("int8")["on"]["peak"] > 0
    assert any(symbol.name in view.graph().source for symbol in constraints.symbols)
    assert view.timings("line").data
    view.save(folder / "report.json")
    saved = json.loads(json.dumps(redacted(view.report)))
    assert thunderlab.load(folder / "report.json").report == saved
    for subject in (None, view.report["kernels"][0]["name"]):
        thunderlab.save_script(fast, folder / "script.py", subject, real_inputs=True)
        runpy.run_path(str(folder / "script.py"), run_name="__main__")
    executors = view.function.executors
    for toggle in (
        lambda: view.unfuse(view.report["kernels"][0]["node"]),
        view.fuse_again,
        lambda: view.set_executors(["torch"]),
        lambda: view.set_executors(executors),
    ):
        toggle()
        assert view.report["comparison"]["compiled"]["median"] > 0
        assert facts(view.report)["Results"]["value"] == "match eager"
    for transforms in (["int8"], ["autocast"], []):
        view.set_transforms(transforms)
        assert view.report["timings"]
    assert [str(each) for each in constraints if each not in before] == []


@pytest.mark.parametrize("make", [pytest.param(Stack, marks=pytest.mark.slow), lambda _: attends])
def test_every_look_works_and_adds_no_constraint(make, tmp_path):
    fast, result = resized(make(1), (2, 5, 16), (3, 7, 16), grad=True)
    (result if torch.is_tensor(result) else result[1]).backward()
    look_at_everything(fast, tmp_path)
    version = constraints_of(fast).version
    assert thunderlab.examine(fast, randn(4, 9, 16, grad=True)).total > 0
    assert constraints_of(fast).version == version
    assert thunderlab.cache_misses(fast) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("family", "cache"), [("gpt2", None), ("llama", "static")])
def test_prefill_and_decode(family, cache, tmp_path):
    model = tiny_model(family)
    fast = thunderlab.jit(model, fallback=False, dynamic=True)
    settings = {"max_new_tokens": 6, "cache_implementation": cache}
    for length in (5, 9):
        fast.generate(**prompts(length), **settings)
    misses, phases = thunderlab.cache_misses(fast), thunderlab.explore(fast).calls
    modes = [each["mode"] for each in phases[0].current()["calls"]]
    assert modes[0] == "decode" and set(modes[1:]) == {"prefill"}
    for phase in phases[:2]:
        look_at_everything(phase, tmp_path)
    inputs = prompts(7)
    assert torch.equal(fast.generate(**inputs, **settings), model.generate(**inputs, **settings))
    assert thunderlab.cache_misses(fast) == misses


def test_bytes_are_those_at_the_usual_sizes():
    fast, _ = resized(
        lambda x: (x * 2).tanh(), *[(n, 8) for n in (4, 9, 6, 6, 100)], executors=["c"]
    )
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
    diagnosis = view.diagnose()
    assert (diagnosis["problem"], diagnosis["phase"]) == ("nonfinite", "backward")
    assert "sqrt" in text_of(view.current(), diagnosis["target"]["line"])
    assert constraints_of(fast).version == version


def test_searching_for_a_transform_and_weighing_it_pin_nothing():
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


def test_the_script_of_a_kernel_that_was_built_for_other_sizes(tmp_path, capsys):
    for rows in (3, 40):
        fast, _ = resized(lambda x: (x * 3).cos(), (rows, 8), executors=["c"], dynamic=True)
    thunderlab.save_script(fast, tmp_path / "script.py")
    runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "C agrees with torch" in printed and "[40, 8]" in printed


def test_a_cache_that_has_filled_up_since_can_be_measured():
    cache, position = torch.zeros(2, 4), torch.zeros(1, dtype=torch.int64)

    def append(row):
        cache.index_copy_(0, position, row * 2)
        position.add_(1)

    fast, _ = resized(append, (1, 4), (1, 4))
    assert facts(thunderlab.explore(fast).report)["Results"]["value"] == "match eager"
    assert position.item() == 2


def test_symbols_constraints_and_pins_are_reported_with_their_lines(tmp_path):
    def function(x, y):
        if x.shape[0] > 2:
            x = x + y
        return sum(x[:, at] for at in range(x.shape[1]))

    fast = thunderlab.jit(function, fallback=False, dynamic=True)
    fast(randn(5, 3, 1), randn(5, 3, 1))
    thunderlab.explore(fast).save(tmp_path / "report.json")
    view = thunderlab.load(tmp_path / "report.json")
    report = view.report
    assert report["symbols"] == [
        {"name": "batch", "source": "x.shape[0]", "value": 5, "from_data": False},
        {"name": "seq", "source": "x.shape[1]", "value": 3, "from_data": False, "equals": "3"},
    ]
    pin, branch, *_ = report["constraints"]
    assert (pin["text"], pin["pins"]) == ("seq == 3", True)
    assert "range(x.shape[1])" in text_of(report, pin["line"])
    assert (branch["text"], branch["pins"]) == ("batch >= 3", False)
    assert text_of(report, branch["line"]) == "if x.shape[0] > 2:"
    assert not any("pins" in each["message"] for each in report["findings"])
    assert "batch = 5, seq = 3" in str(view)


def test_a_compilation_whose_only_symbol_is_pinned_still_says_so():
    fast, _ = resized(lambda x: torch.stack([row.tanh() for row in x]), (2, 4), (3, 4))
    report = thunderlab.explore(fast).current()
    assert [each["text"] for each in report["constraints"] if each["pins"]] == ["batch == 3"]
    fast(randn(5, 4))
    assert "pins batch == 5" in thunderlab.explore(fast).current()["findings"][0]["message"]


def test_a_divisibility_is_no_pin_and_fixed_sizes_have_no_symbols():
    fast, _ = resized(lambda x: x.view(-1, 4).sum(1), (8,), dynamic=True)
    constraints = thunderlab.explore(fast).current()["constraints"]
    assert any("==" in each["text"] for each in constraints)
    assert not any(each["pins"] for each in constraints)
    assert "symbols" not in thunderlab.explore(resized(torch.tanh, (8,))[0]).current()
