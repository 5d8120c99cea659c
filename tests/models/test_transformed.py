"""The built-in transforms on unmodified language models."""

import copy
import runpy

import pytest
import torch
import transformers

import thunderlab
from tests.support import kernels


def llama():
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=160, num_hidden_layers=2,
        num_attention_heads=4, tie_word_embeddings=False, eos_token_id=None,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=2, n_head=4, tie_word_embeddings=False,
        bos_token_id=None, eos_token_id=None,
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(config).eval()


def with_rounded_weights(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if (axis := {"Linear": 1, "Conv1D": 0}.get(type(module).__name__)) is not None:
            scales = module.weight.data.abs().amax(axis, keepdim=True) / 127
            module.weight.data = (module.weight.data / scales).round() * scales
    return twin


def generated(model, ids):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    return torch.stack(model.generate(ids, max_new_tokens=4, **options).logits)


@pytest.mark.parametrize(("make", "layers"), [(llama, 15), (gpt2, 9)])
def test_int8_generates_as_the_rounded_model_does(make, layers):
    model, ids = make(), torch.randint(96, (1, 7))
    fast = thunderlab.jit(model, transforms=["int8"], fallback=False)
    torch.testing.assert_close(generated(fast, ids), generated(with_rounded_weights(model), ids))
    claimed = [node.op.name for kernel in kernels(fast, "gemm") for node in kernel.region.nodes]
    assert claimed.count("int8_linear") == layers


@pytest.mark.slow
@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("names", ["autocast", "autocast,int8,recompute", "int8,autocast"])
def test_they_combine_in_generation_and_training(make, names):
    model, ids = make(), torch.randint(96, (2, 24))
    fast = thunderlab.jit(model, transforms=names, fallback=False)
    ours, theirs = generated(fast, ids)[0], generated(model, ids)[0]
    assert 0 < (ours - theirs).norm() < 0.03 * theirs.norm()
    ours, theirs = (
        torch.autograd.grad(each(ids, labels=ids).loss, model.parameters())
        for each in (fast, model)
    )
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other).norm() < 0.05 * other.norm()


@pytest.mark.slow
@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_training_step_runs_as_a_script(make, tmp_path):
    model, ids = make().train(), torch.randint(96, (2, 24))
    fast = thunderlab.jit(model, transforms=["int8", "recompute"], fallback=False)
    torch.manual_seed(0)
    loss = fast(ids, labels=ids, use_cache=False).loss
    loss.backward()
    thunderlab.save_script(fast, forward := tmp_path / "forward.py", real_inputs=True)
    torch.testing.assert_close(runpy.run_path(str(forward))["main"]()[0], loss)
    final = thunderlab.last_backward_traces(fast)[-1]
    thunderlab.save_script(fast, backward := tmp_path / "backward.py", final)
    runpy.run_path(str(backward), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autocast", "int8", "recompute"])
def test_they_leave_sizes_symbolic(name):
    model = llama()
    fast = thunderlab.jit(model, transforms=[name], dynamic=True, fallback=False)
    for shape in [(3, 24), (2, 9), (5, 31)]:
        ids = torch.randint(96, shape)
        ours, theirs = (
            torch.autograd.grad(each(ids, labels=ids, use_cache=False).loss, model.parameters())
            for each in (fast, model)
        )
        for one, other in zip(ours, theirs, strict=True):
            assert (one - other).norm() < (1e-5 if name == "recompute" else 0.05) * other.norm()
    assert thunderlab.cache_misses(fast) == 1
