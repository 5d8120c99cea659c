"""PyTorch's side of capture: what the dispatcher shows, and what it hides."""

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.support import assert_matches_eager, assert_same


def caught_failure(x):
    try:
        return torch.linalg.cholesky(x.diag())
    except torch.linalg.LinAlgError:
        return x


def own_generator(x):
    generator = torch.Generator().manual_seed(3)
    return x + torch.rand(4, generator=generator)


def forked(x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        noise = torch.randn(4)
    return x + noise + torch.rand(4)


def in_inference_mode(x):
    with torch.inference_mode():
        y = x * 2
    with torch.autocast("cpu"):
        return y[None] @ y[:, None]


def chosen_attention(x):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*[x.view(1, 1, 2, 2)] * 3)


def transposed_in_place(x):
    y = x.reshape(2, 2) + 0
    row = y[0]
    y.t_()[0].zero_()
    return y, row


def with_out(x):
    out = torch.empty(0)
    torch.sort(x, out=(out, torch.empty(4, dtype=torch.long)))
    return torch.add(out, 1, out=out)


PROGRAMS = {
    "tensor of tensors": lambda x: torch.tensor([[x[0], 1], [x.sum(), x[1].item()]]),
    "index list of tensors": lambda x: x[None][:, [x.argmax(), x.argmin()]],
    "split by a tensor": lambda x: x.tensor_split(x.argmax()[None]),
    "tolist": lambda x: [x[i] for i in x.argsort().tolist()],
    "mask": lambda x: x[x > 0].cumsum(0),
    "unique": lambda x: x.sign().unique(return_counts=True),
    "equal": lambda x: x + 1 if torch.equal(x.sign(), x.abs().sign()) else x - 1,
    "dtype view": lambda x: (x * 2).view(torch.int32) & 0,
    "strided window": lambda x: (x + 1).as_strided((2, 2), (1, 1), 1) * 2,
    "complex": lambda x: torch.fft.fft(x).conj().mul_(2).abs(),
    "foreach": lambda x: torch._foreach_add_([x, x * 2], 1),
    "operator by name": lambda x: torch.ops.aten.hardshrink.default(x) + torch.ops.aten.sinc(x),
    "dropout": lambda x: F.dropout(x.expand(3, 4).T, 0.5),
    "upsample": lambda x: F.interpolate(x.view(1, 1, 4), scale_factor=1.5),
    "masked": lambda x: torch.masked.amax(x, 0, mask=x > 0),
    "infinity": lambda x: x.masked_fill(x > 0, -torch.inf),
    "python max": lambda x: max(x) + sum(x),
    "grad mode": torch.no_grad()(lambda x: x.mul_(2)),
} | {
    each.__name__: each
    for each in (
        caught_failure,
        chosen_attention,
        own_generator,
        forked,
        in_inference_mode,
        transposed_in_place,
        with_out,
    )
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_eager_as_the_data_changes(name):
    rows = [[1.0, 2, 3, 4], [4.0, -3, 2, 1], [-1.0, 5, -2, 3], [1.5, 2.5, 3.5, 4.5]]
    fast = assert_matches_eager(PROGRAMS[name], *((torch.tensor(row),) for row in rows))
    assert thunderlab.cache_hits(fast) >= 1


def test_an_error_that_only_later_data_raises_reaches_the_programs_handler():
    def pick(x, index):
        try:
            return x[index] * 2
        except IndexError:
            return x

    calls = [(torch.randn(3), torch.tensor([at])) for at in (1, 7, 2, 9)]
    assert thunderlab.cache_misses(assert_matches_eager(pick, *calls)) == 2


def test_a_leaf_made_inside_lets_gradients_pass():
    def frozen_then_trained(x, weight):
        hidden = (x * 2).requires_grad_()
        return (hidden * weight).sum(), hidden.exp()

    fast = thunderlab.jit(frozen_then_trained, fallback=False)
    for _ in range(2):
        x, weight = torch.randn(3), torch.randn(3, requires_grad=True)
        results = fast(x, weight)
        assert_same(results, frozen_then_trained(x, weight))
        assert_same(torch.autograd.grad(results[0], weight), (x * 2,))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(x, limit, mask=None):
        return x.exp(), x.argmax(), limit

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(None, output[0])
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx, grad, *others):
        return (grad * ctx.saved_tensors[1]).clamp(max=ctx.limit), None, None


def test_a_custom_function_keeps_its_backward_to_the_second_order():
    def function(x):
        return Clipped.apply(x * 2, 3.0, None)[0].sum()

    fast = thunderlab.jit(function, fallback=False)
    for _ in range(2):
        x = torch.randn(5, requires_grad=True)
        assert_same(torch.autograd.grad(fast(x), x), torch.autograd.grad(function(x), x))
        slopes = [torch.autograd.grad(f(x), x, create_graph=True)[0] for f in (fast, function)]
        assert_same(*(torch.autograd.grad(slope.sum(), x) for slope in slopes))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_an_optimizer_step(kind):
    ours, theirs = (torch.nn.Parameter(torch.ones(4)) for _ in range(2))
    optimizers = [kind([p], lr=0.1, weight_decay=0.1) for p in (ours, theirs)]
    step = thunderlab.jit(optimizers[0].step, fallback=False)
    for _ in range(8):
        ours.grad = torch.randn(4)
        theirs.grad = ours.grad.clone()
        step()
        optimizers[1].step()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= 0.9
        assert_same(ours, theirs)
    assert thunderlab.cache_misses(step) <= 3


def test_retain_grad_is_not_lost():
    def function(x):
        hidden = x.sin()
        hidden.retain_grad()
        return hidden, hidden.square().sum()

    fast = thunderlab.jit(function)
    for _ in range(2):
        hidden, loss = fast(torch.randn(3, requires_grad=True))
        loss.backward()
        assert_same(hidden.grad, 2 * hidden.detach())


def test_an_operator_that_fills_its_result_through_a_pointer():
    def function(x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x * 2, lengths, enforce_sorted=False)
        return torch.nn.utils.rnn.pad_packed_sequence(packed)

    calls = [(torch.randn(3, 2), torch.tensor(lengths)) for lengths in ([3, 1], [2, 2], [3, 1])]
    assert thunderlab.cache_hits(assert_matches_eager(function, *calls)) == 1


def test_an_error_whose_message_shows_a_tensor_is_the_programs_own():
    def function(x):
        raise ValueError(f"bad {x}")

    with pytest.raises(ValueError, match=r"bad tensor\(\[1\.\]\)"):
        thunderlab.jit(function, fallback=False)(torch.ones(1))


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def defines_a_function(x):
    scale = x.detach().abs()

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: grad * scale)

    return Scaled.apply(x)


def removed_hook(x):
    y = x * 2
    y.register_hook(lambda grad: grad * 5)
    y.register_hook(lambda grad: grad * 0).remove()
    return y.sin()


@pytest.mark.parametrize(
    "function", [lambda x: Tripled.apply(x + 1) * x, removed_hook, defines_a_function]
)
def test_the_users_part_in_backward(function):
    fast = thunderlab.jit(function, fallback=False)
    for _ in range(2):
        x = torch.randn(3, requires_grad=True)
        assert_same(*(torch.autograd.grad(f(x).sum(), x) for f in (fast, function)))


class Tagged(torch.Tensor):
    pass


FALLBACKS = {
    "subclass": lambda f, x: f(x.as_subclass(Tagged)),
    "sparse": lambda f, x: f(x.to_sparse()).to_dense(),
    "vmap": lambda f, x: torch.vmap(f)(x),
    "grad": lambda f, x: torch.func.grad(lambda v: f(v).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "meta": lambda f, x: f(x.to("meta")).shape,
}


@pytest.mark.parametrize("name", FALLBACKS)
def test_what_is_not_compiled_gives_eagers_result(name):
    def function(x):
        return x.sin() * 2

    fast = thunderlab.jit(function)
    for _ in range(2):
        x = torch.randn(3, 2)
        assert_same(fast(x), function(x))
        assert_same(FALLBACKS[name](fast, x), FALLBACKS[name](function, x))
    assert [event.kind for event in fast._thunderlab.events] == ["fallback"]
    assert thunderlab.cache_hits(fast) == 1


def test_the_default_device_is_guarded():
    fast = thunderlab.jit(lambda: torch.ones(2) + 1)
    assert fast().device.type == "cpu"
    with torch.device("meta"):
        assert fast().device.type == "meta"
    with torch.device("cpu"):
        assert fast().tolist() == [2, 2]
