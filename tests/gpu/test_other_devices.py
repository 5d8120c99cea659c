"""What differs on GPUs that are not NVIDIA's."""

import pytest
import torch

import thunderlab
from thunderlab import _torch
from thunderlab.util.rng import default_generator


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_capture_puts_the_devices_generator_back(device, monkeypatch):
    """The operator stands for one of that device, which draws from the device's own generator."""
    generator = torch.Generator()
    if device == "mps":
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(_torch, "get_default_mps_generator", lambda: generator)
    else:
        monkeypatch.setattr(torch.xpu, "default_generators", (generator,))
    assert default_generator(torch.device(device, 0)) is generator
    with _torch.scoped_library(f"on_{device}", "DEF") as library:
        library.define("noise(Tensor x) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
        library.impl("noise", lambda x: x + torch.rand(x.shape, generator=generator), "CPU")
        noise = getattr(torch.ops, f"on_{device}").noise
        draws = []
        for function in (noise, thunderlab.jit(lambda x: noise(x), fallback=False)):
            generator.manual_seed(0)
            draws.append(torch.stack([function(torch.zeros(4)) for _ in range(3)]))
    assert torch.equal(*draws)
