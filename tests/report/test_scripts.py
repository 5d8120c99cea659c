import gc
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlab
from tests.support import kernels
from thunderlab.ir import Sizes
from thunderlab.ops.definition import Defined
from thunderlab.report.scripts.definitions import Definitions

# Runs scripts where thunderlab cannot be imported, and keeps what each computes.
WITHOUT_THUNDERLAB = """
import runpy, sys, torch
sys.modules["thunderlab"] = None
for path in sys.argv[1:]:
    script = runpy.run_path(path)
    script["finish"](outputs := script["main"]())
    torch.save([x for x in outputs if isinstance(x, torch.Tensor)], path + ".out")
"""


def run_apart(*paths):
    command = [sys.executable, "-I", "-c", WITHOUT_THUNDERLAB, *map(str, paths)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=paths[0].parent)
    assert done.returncode == 0, done.stderr
    return done.stdout, [torch.load(f"{path}.out") for path in paths]


def run_here(fast, path, *args, **options):
    thunderlab.save_script(fast, path, *args, **options)
    return runpy.run_path(str(path))["main"]()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 64), nn.LayerNorm(64)
        self.up, self.register = nn.Linear(64, 128), nn.Buffer(torch.zeros(3, 128))

    def forward(self, ids, mask):
        x = self.norm(self.table(ids))
        if mask.any():
            x = F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)[0]
        sum = F.gelu(self.up(x)).cumsum(1) * torch.tensor([0.5, float("-inf")]).exp().sum()
        self.register[1] = sum.detach().mean((0, 1))
        return sum.masked_fill(mask[..., None], 0).softmax(-1).square().sum()


@pytest.fixture(scope="module")
def compiled():
    model = Network()
    fast = thunderlab.jit(model, fallback=False)
    arguments = torch.randint(50, (2, 9)), torch.arange(18).view(9, 2).T > 12
    fast(*arguments).backward()
    return fast, model, arguments


def test_scripts_give_eagers_results_without_thunderlab(compiled, tmp_path):
    fast, model, arguments = compiled
    subjects = {
        "final": None,
        "captured": thunderlab.last_traces(fast)[0],
        "backward": thunderlab.last_backward_traces(fast)[-1],
        "kernel": kernels(fast, backward=True)[0].name,
    }
    paths = [tmp_path / f"{name}.py" for name in subjects]
    for path, subject in zip(paths, subjects.values(), strict=True):
        thunderlab.save_script(fast, path, subject, real_inputs=True)
    printed, (final, captured, backward, _) = run_apart(*paths)
    loss = model(*arguments)
    torch.testing.assert_close((final[0], captured[0]), (loss, loss))
    expected = torch.autograd.grad(loss, list(model.parameters()))
    ours, theirs = (
        torch.cat([g.flatten() for g in each]).abs().sort()[0] for each in (backward, expected)
    )
    torch.testing.assert_close(ours / ours.max(), theirs / theirs.max())  # the seed is made up
    assert f"{subjects['kernel']}: C agrees with torch" in printed


@pytest.mark.slow
def test_every_stage_runs_on_made_up_inputs(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    fast = compiled[0]
    for trace in thunderlab.last_traces(fast) + thunderlab.last_backward_traces(fast):
        outputs = run_here(fast, tmp_path / "stage.py", trace)
        for found, value in zip(outputs, trace.outputs, strict=True):
            if value is not None and value.type is not None:
                assert (found.shape, found.dtype) == (value.shape, value.dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["stage.py"]


def test_a_wrong_kernel_fails_its_script(tmp_path):
    fast = thunderlab.jit(lambda x: (x * 1.5 + x.T).tanh().sum(0), fallback=False)
    fast(torch.randn(64, 128)[:, ::2])
    (kernel,) = kernels(fast)
    thunderlab.save_script(fast, path := tmp_path / "kernel.py", kernel.name)
    text, source = path.read_text(), kernel.sources["c"]
    assert runpy.run_path(str(path), run_name="__main__")["INPUTS"][0][:2] == ((64, 64), (128, 2))
    assert source in text and "1.5" in source
    path.write_text(text.replace(source, source.replace("1.5", "1.575")))
    with pytest.raises(SystemExit, match=kernel.name):
        runpy.run_path(str(path), run_name="__main__")


def test_every_operator_can_be_written_out():
    ours = [each for each in gc.get_objects() if type(each) is Defined]
    assert len(ours) > 100
    for op in ours:
        definitions = Definitions(Sizes())
        expression = definitions.expression(op.run)
        lines = [f"import {name}" for name in ("torch", *definitions.imports)]
        exec("\n".join([*lines, *definitions.blocks, f"run = {expression}"]), scope := {})
        assert callable(scope["run"])


def test_users_text_stays_text(tmp_path):
    def function(x):
        return x.cos() + 1  # """ \N{BULLET}

    function.__name__ = 'main"""\nraise SystemExit\n#'
    fast = thunderlab.jit(function, executors=["torch"], fallback=False)
    x = torch.randn(4)
    fast(x)
    (found,) = run_here(fast, tmp_path / "it's.py", real_inputs=True)
    torch.testing.assert_close(found, function(x))


def test_what_cannot_be_saved_is_named(compiled, tmp_path):
    def hooked(x):
        (y := x * 2).register_hook(lambda grad: grad + 1)
        return y.sin().sum()

    fast, path = thunderlab.jit(hooked, fallback=False), tmp_path / "script.py"
    with pytest.raises(ValueError, match="call the function first"):
        thunderlab.save_script(fast, path)
    fast(torch.randn(3, requires_grad=True))
    for subject, message in [
        (thunderlab.last_backward_traces(fast)[-1], "calls a hook"),
        (thunderlab.last_traces(compiled[0])[-1], "not a stage"),
        ("nothing", "there are: c_fusion_0"),
    ]:
        with pytest.raises(ValueError, match=message):
            thunderlab.save_script(fast, path, subject)
    with pytest.raises(ValueError, match=r"must end in \.py"):
        thunderlab.save_script(fast, tmp_path / "weights.pt", real_inputs=True)
    assert not list(tmp_path.iterdir())


def test_symbolic_sizes_are_the_usual_ones(tmp_path):
    def function(x):
        y = (x * x.shape[0]).softmax(0).cumsum(1).flatten()
        return y.new_ones(y.shape[0] // 2).sum() * y.sin().sum()

    fast, x = thunderlab.jit(function, dynamic=True, fallback=False), torch.randn(7, 12)
    fast(torch.randn(9, 5, requires_grad=True))
    for _ in range(2):
        fast(x.requires_grad_()).backward()
    fast(torch.randn(3, 4, requires_grad=True))
    assert thunderlab.cache_misses(fast) == 1
    path = tmp_path / "script.py"
    torch.testing.assert_close(run_here(fast, path, real_inputs=True)[0], function(x))
    assert "SIZES" in path.read_text()
    thunderlab.save_script(fast, path, thunderlab.last_backward_traces(fast)[-1])
    runpy.run_path(str(path), run_name="__main__")
    thunderlab.save_script(fast, path, kernels(fast)[0].name, real_inputs=True)
    runpy.run_path(str(path), run_name="__main__")
