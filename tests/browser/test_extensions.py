"""A kernel or a transform written in one cell, on an unmodified Llama."""

import re

import pytest
from playwright.sync_api import expect

LLAMA = """
    from transformers import LlamaConfig, LlamaForCausalLM
    config = LlamaConfig(
        vocab_size=128, hidden_size=64, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=4,
    )
    model, ids = LlamaForCausalLM(config), torch.randint(128, (2, 32))
    fast = thunderlab.jit(model, fallback=False)

    def step(function):
        loss = function(input_ids=ids.random_(128), labels=ids).loss
        return loss, torch.autograd.grad(loss, [*model.parameters()])

    def assert_as_eager():
        results = [(torch.manual_seed(1), step(each))[1] for each in (fast, model)]
        torch.testing.assert_close(*results)

    step(fast)
    thunderlab.explore(fast)
"""

SWIGLU = '''
    from thunderlab import extend

    forward = extend.c_elementwise("a, b -> y", "y = a / (1 + expf(-a)) * b;")
    backward = extend.c_elementwise("grad, a, b -> da, db", """
        float s = 1 / (1 + expf(-a));
        da = grad * b * s * (1 + a * (1 - s));
        db = grad * a * s;
    """)
    extend.executor(lambda a, b: F.silu(a) * b, forward, backward=backward, name="swiglu");
'''


def card(view, name):
    return view.main.get_by_role("group", name=name, exact=True)


def with_swiglu(lab):
    view = lab.view(LLAMA)
    assert len(SWIGLU.strip().splitlines()) <= 15
    lab.run(SWIGLU)
    view.tab("Executors")
    expect(view.switch("swiglu")).not_to_be_checked()
    expect(card(view, "swiglu")).to_contain_text("2 matches")
    expect(card(view, "swiglu")).to_contain_text("model.layers.0.mlp")
    view.switch("swiglu").click()
    expect(card(view, "swiglu").locator("tr", has_text="Time")).to_contain_text(re.compile("[µm]s"))
    view.settle()
    return view


@pytest.mark.slow
def test_a_fused_swiglu_is_matched_in_llama_forward_and_backward_and_timed(lab):
    view = with_swiglu(lab)
    for phase in ("forward", "backward"):
        expect(card(view, "swiglu")).to_contain_text(f"The {phase} kernel matches eager")
    expect(view.fact("Results")).to_contain_text("match eager")
    for name in ("swiglu_0", "swiglu_backward_1"):
        view.search(name)
        expect(view.inspector).to_contain_text(re.compile(r"\d [µm]s"))
    expect(view.inspector.locator(".tl-generated")).to_contain_text("tl_chunk")
    assert lab.printed("assert_as_eager(); thunderlab.cache_misses(fast)") == "1"


def test_the_same_kernel_scaled_by_five_percent_is_caught(lab):
    view = with_swiglu(lab)
    lab.run(SWIGLU.replace("* b;", "* b * 1.05f;"))
    caught = re.compile(r"forward kernel (of swiglu )?was dropped: .*relative error 0\.05")
    expect(card(view, "swiglu")).to_contain_text(caught)
    view.settle()
    expect(view.fact("Results")).to_contain_text("match eager")
    expect(view.tab("Overview").locator(".tl-finding").first).to_contain_text(caught)
    lab.run("assert_as_eager()")

    lab.run(SWIGLU)
    view.tab("Executors")
    expect(card(view, "swiglu")).to_contain_text("The forward kernel matches eager")
    view.settle()


@pytest.mark.slow
def test_a_transform_is_weighed_and_then_switched_on(lab):
    view = lab.view("""
        def activate(x):
            return F.gelu(x) * 2
        x = torch.randn(256, 256)
        fast = thunderlab.jit(activate, fallback=False)
        fast(x)
        thunderlab.explore(fast)
    """)
    lab.run("""
        @thunderlab.extend.transform(F.gelu)
        def rough(x):
            "A <b>cheap</b> GELU"
            return x * torch.sigmoid(1.702 * x)
    """)
    view.tab("Transforms")
    rough = card(view, "rough")
    expect(rough).to_contain_text("1 matchA <b>cheap</b> GELU")
    rough.get_by_role("button", name="Measure its effect").click()
    expect(rough.locator("tr", has_text="Error of results")).to_contain_text("beyond rounding")
    is_exact = "torch.allclose(fast(x), activate(x), atol=1e-4)"
    assert lab.printed(is_exact) == "True"

    lab.sidebar().locator(".tl-card", has_text="activate").get_by_role(
        "switch", name="rough"
    ).click()
    expect(view.root.locator(".tl-compared")).to_contain_text("You switched rough on")
    view.settle()
    expect(rough).to_contain_text("beyond rounding")
    rough.get_by_role("button", name="1 edit").click()
    expect(view.line("sigmoid(t")).to_be_visible()
    assert lab.printed(is_exact) == "False"
