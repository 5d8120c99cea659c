"""Stable Diffusion and NeVA from NeMo 2.2."""

from tests.frameworks import running, stubs
from tests.frameworks.checking import assert_follows_eager, cases

stubs.for_multimodal()


@cases({"nemo_diffusion": running.jit, "nemo_neva": running.record}, (running.jit, running.record))
def test_training(program, way, steps):
    assert_follows_eager(program, way, steps, opens_on=("LatentDiffusion", "Neva"))
