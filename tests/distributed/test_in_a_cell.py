import os
import sys
import tempfile
from unittest import mock

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from traitlets.config import Config

from tests.distributed.support import on_ranks
from tests.distributed.training import batch, fused_calls, llama, parallel_llama, sharded, whole
from thunderlab.jupyter import display

LOOP = """
for step in range(4):
    ids = batches[step]
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def trains_in_a_cell(wrap):
    shown = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, IPYTHONDIR=folder),
        mock.patch.object(display, "show", lambda view, measure: shown.append(view)),
    ):
        main = sys.modules["__main__"]
        shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        try:
            shell.run_cell("%load_ext thunderlab").raise_error()
            weights = []
            for magic in ("", "%%thunder"):
                model = wrap(llama())
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
                batches = [batch(step, 0 if wrap is parallel_llama else None) for step in range(4)]
                shell.user_ns.update(model=model, optimizer=optimizer, batches=batches)
                for _ in range(2):
                    shown.clear()
                    shell.run_cell(magic + LOOP).raise_error()
                weights.append([whole(each.detach()) for each in model.parameters()])
        finally:
            InteractiveShell.clear_instance()
            sys.modules["__main__"] = main
    assert_close(*weights)
    # The first step may be served by the capture of a larger span, which is then declined.
    assert fused_calls(shown[0]) >= 7


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded, parallel_llama])
def test_a_training_loop_follows_eager(wrap):
    on_ranks(2, trains_in_a_cell, wrap)
