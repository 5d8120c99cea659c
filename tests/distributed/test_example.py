import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import thunderlab

SCRIPT = Path(__file__).parents[2] / "docs" / "train_on_ranks.py"
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ddp", "fsdp", "tensor"])
def test_the_example_trains_under_torchrun(how, tmp_path):
    run = subprocess.run(
        [*TORCHRUN, str(SCRIPT), how, "--reports", str(tmp_path)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", run.stdout)]
    assert len(losses) == 20
    assert losses[-1] < 0.75 * losses[0]
    assert "19 of 20 steps reused a compilation" in run.stdout
    for rank in range(2):
        assert thunderlab.load(tmp_path / f"rank{rank}.json").report
