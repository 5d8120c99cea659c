"""A script often ends by exporting its model, which is then still being recorded."""

import pytest
import torch

import thunderlab

EXPORTERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("how", EXPORTERS)
def test_an_exporter_sees_the_models_own_operators(how):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Tanh())
    x, other = torch.randn(2, 32, 64)
    with thunderlab.record() as view:
        model(x)
        exported = EXPORTERS[how](model, x)
    assert torch.equal(exported(other), model(other))
    assert [call["calls"] for call in view.current()["calls"]] == [1]
