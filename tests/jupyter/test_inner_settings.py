import torch


def test_an_inner_transform_holds_in_a_cell(shell):
    shell.run_cell(
        "inner = thunderlab.jit(nn.Linear(64, 64), transforms=['int8'])\n"
        "model, x = nn.Sequential(nn.Tanh(), inner), torch.randn(4, 64)"
    ).raise_error()
    shell.run_cell("%%thunder --strict\ny = model(x) * 2").raise_error()
    x, y, inner = (shell.user_ns[name] for name in ("x", "y", "inner"))
    torch.testing.assert_close(y, inner(x.tanh()) * 2)
    assert not torch.allclose(y, inner._original(x.tanh()) * 2, atol=1e-4)


def test_autocast_leaves_a_cells_disabled_block_in_f32(shell):
    shell.run_cell("x, w, layer = torch.randn(4, 32), torch.randn(32, 32), nn.Linear(32, 32)")
    shell.run_cell(
        "%%thunder --transforms autocast\n"
        "rounded = x @ w\n"
        "with torch.autocast('cpu', enabled=False):\n"
        "    exact = layer(x @ w)"
    ).raise_error()
    x, w, layer = (shell.user_ns[name] for name in ("x", "w", "layer"))
    assert torch.equal(shell.user_ns["exact"], layer(x @ w))
    assert not torch.allclose(shell.user_ns["rounded"], x @ w, atol=1e-4)


def test_a_value_check_names_the_cell(shell):
    shell.run_cell(
        "def branch(x):\n    return x + 1 if x.sum() > 0 else x\n"
        "fast = thunderlab.jit(branch)\nfast(x)\ntext = str(thunderlab.last_traces(fast)[0])",
        store_history=True,
    ).raise_error()
    assert "the value of a tensor at Cell [" in shell.user_ns["text"]
