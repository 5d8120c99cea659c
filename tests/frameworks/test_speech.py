"""NeMo 3's Conformer, as shipped and with its type checks on."""

import pytest
import torch

import thunderlab
from tests.frameworks import running, stubs
from tests.frameworks.checking import assert_follows_eager, cases

stubs.for_speech()


@cases({"nemo_conformer": running.record})
def test_training(program, way, steps):
    assert_follows_eager(program, way, steps, opens_on="EncDecCTCModel.training_step")


def test_a_type_check_still_refuses_after_a_compilation():
    from nemo.collections.asr.modules import ConvASRDecoder
    from nemo.core.neural_types import LabelsType, NeuralType

    decoder = thunderlab.jit(ConvASRDecoder(feat_in=4, num_classes=3), fallback=False)
    for x in torch.randn(3, 1, 4, 5):
        assert decoder(encoder_output=x).neural_type == decoder.output_types["logprobs"]
    assert thunderlab.cache_hits(decoder)  # The first check of a process stores its types.
    x.neural_type = NeuralType(("B", "D", "T"), LabelsType())
    with pytest.raises(TypeError, match="Input type expected"):
        decoder(encoder_output=x)
