"""A second process that trains the same model finds every kernel in the disk cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys, torch, thunderlab
from thunderlab.executors.native import toolchain

builds, finish = [], toolchain._finish
toolchain._finish = lambda *arguments: builds.append(arguments) or finish(*arguments)
clutter = [object() for _ in range(int(sys.argv[2]) * 1001)]  # moves every later address
torch.manual_seed(0)
if sys.argv[1] == "block":
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    inputs = lambda: {"src": torch.randn(2, 5, 16)}
else:
    from tests.models.architectures import ARCHITECTURES
    model, inputs = ARCHITECTURES[sys.argv[1]]()
optimizer = torch.optim.AdamW(model.parameters())
fast, step = (thunderlab.jit(each, fallback=False) for each in (model, optimizer.step))
for _ in range(2):
    result = fast(**inputs())
    (result if isinstance(result, torch.Tensor) else result[0]).square().mean().backward()
    step()
for traces in (thunderlab.last_traces(fast), thunderlab.last_backward_traces(fast)):
    assert "c_fusion" in str(traces[-1])
print(len(builds))
"""


def builds(model, cache, process):
    settings = {"THUNDERLAB_CACHE_DIR": str(cache), "PYTHONHASHSEED": str(process)}
    finished = subprocess.run(
        [sys.executable, "-c", PROGRAM, model, str(process)],
        env=os.environ | settings,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return int(finished.stdout.split()[-1])


LIBRARY_MODELS = ("llama", "convnext")


@pytest.mark.parametrize(
    "model", ["block", *(pytest.param(name, marks=pytest.mark.slow) for name in LIBRARY_MODELS)]
)
def test_a_second_process_builds_nothing(model, tmp_path):
    assert builds(model, tmp_path, 1) > 5
    assert builds(model, tmp_path, 2) == 0
