"""A new process, with other addresses and hashes, runs no pass and gets the same bits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import hashlib, json, math, sys, torch, thunderlab
from thunderlab.executors.gemm import executor, tuning
from thunderlab.runtime import stages
from thunderlab.runtime.store import entries, environment

environment._IMPORT_STARTED, entries.MIN_NODES = math.inf, 0  # The checkout may be new.
tuning._autotune = lambda *_: (tuning.Provider.OWN, True)  # The machine may be busy.
executor.MIN_WORK = 1
executor.MIN_FOR_EPILOGUE.update(dict.fromkeys(executor.MIN_FOR_EPILOGUE, 1))
claimed, run = [], stages.PassContext.run
def noting(context, trace, *groups):
    claimed.extend([trace.name] * ("claiming" in groups))
    return run(context, trace, *groups)
stages.PassContext.run = noting
clutter = [object() for _ in range(int(sys.argv[2]) * 1001)]  # moves every later address
torch.manual_seed(0)
if sys.argv[1] == "layers":
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 8))
    inputs = lambda rows=iter(range(5, 99)): {"input": torch.randn(max(next(rows), 6), 16)}
else:
    from tests.models.architectures import ARCHITECTURES
    model, inputs = ARCHITECTURES[sys.argv[1]]()
optimizer = torch.optim.AdamW(model.parameters())
fast, step = (thunderlab.jit(each, fallback=False) for each in (model, optimizer.step))
bits = hashlib.sha256()
for _ in range(3):
    result = fast(**inputs())
    result = result if isinstance(result, torch.Tensor) else result[0]
    result.square().mean().backward()
    step()
    for tensor in (result, *model.parameters()):
        bits.update(tensor.detach().contiguous().numpy().tobytes())
print(json.dumps([claimed, bits.hexdigest()]))
assert "gemm_" in str(thunderlab.last_traces(fast)[-1])
"""


def run(model, cache, process):
    settings = {"THUNDERLAB_CACHE_DIR": str(cache), "PYTHONHASHSEED": str(process)}
    finished = subprocess.run(
        [sys.executable, "-c", PROGRAM, model, str(process)],
        env=os.environ | settings | {"THUNDERLAB_STORE": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["layers", "llama"])
def test_it_loads_forward_backward_and_optimizer(model, tmp_path):
    (claimed, bits), second = (run(model, tmp_path, process) for process in (1, 2))
    assert "backward" in claimed and len(claimed) >= 3
    assert second == [[], bits]
