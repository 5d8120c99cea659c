"""Random statements over the tensors that a program has so far, as Python source."""

import math
import re

import torch

UNARY = (
    *("-{}", "{}.abs()", "{}.sin()", "{}.cos()", "{}.tanh()", "{}.sigmoid()", "{}.relu()"),
    *("{}.clamp(-3, 3).exp()", "({}.abs() + 1).log()", "({}.square() + 1).rsqrt()", "{}.erf()"),
    *("({}.abs() + 0.5).sqrt()", "F.gelu({})", "F.silu({})", "F.softplus({})", "{}.floor()"),
    *("{}.sign()", "{} * 1", "{} + 0", "{} * 0.5", "2 - {}", "{} / 4", "{} ** 2", "{} * 3"),
    *("{}.clone()", "{}.contiguous()", "{}.detach()", "{}.clamp(min=0)", "{} > 0", "~{}"),
    *("{}.atan()", "{}.round()", "F.leaky_relu({})", "torch.zeros_like({})", "{} % 3"),
    *("F.dropout({0}, 0.5)", "{0} + torch.rand_like({0})", "{0}[{0} > 0].sum()", "{}.flatten()"),
    *("{}.tril()", "{}.squeeze()", "{}.float()", "{}.double()", "{}.bool()", "{}.sum()"),
    *("{}.clamp(-9, 9).long()", "{}.clamp(-9, 9).int()", "{}.diagonal(0, -2, -1)", "{}.mT"),
)
# Results and gradients at ties and bounds, branches on data, and sums that must stay exact.
UNARY += (
    *("{}.clamp(-1, 1)", "F.hardtanh({})", "F.relu6({} * 4)", "F.threshold({}, 0.5, 2)"),
    *("F.hardswish({} * 2)", "F.elu({})", "{}.clamp(max=0.5)", "{}.norm()", "{}.max()"),
    *("{0}.sin() if {0}.sum() > 0 else {0}.cos()", "{0} * {0} if {0}.any() else {0}"),
    *("F.rms_norm({0}, {0}.shape[-1:])", "F.group_norm({}, 1)", "F.normalize({})"),
    *("F.layer_norm({0}.masked_fill({0} > -9, -9999.9), {0}.shape[-1:])", "{} - 0.3", "1.001 - {}"),
    "F.conv2d({0}[None, None].expand(2, 32, -1, -1), {0}.new_ones(32, 32, 3, 3).triu() / 64)",
)
HALVES = ("{}.bfloat16()", "{}.clamp(-99, 99).half()")
BINARY = (
    *("{} + {}", "{} - {}", "{} * {}", "{} + {}", "{} * {}", "{} / ({}.abs() + 0.5)", "{} < {}"),
    *("torch.maximum({}, {})", "torch.minimum({}, {})", "{} == {}", "{} & {}", "{} @ {}"),
    *("torch.where({0} > 0, {0}, {1})", "{}.masked_fill({} > 0, 2)", "{} @ {}.mT"),
    *("torch.add({}, {}, alpha=2)", "F.linear({}, {})", "{}.type_as({} * 1.0)", "{}.expand_as({})"),
    *("F.mse_loss(*torch.broadcast_tensors({}, {}))", "torch.stack([{}, {}])"),
)
BINARY += ("{}.clamp(min={})", "torch.fmax({}, {})", "F.l1_loss(*torch.broadcast_tensors({}, {}))")
# On half types these round as eager's do, bit for bit. The last place takes a Python number.
WITH_NUMBERS = (
    *("{0} + {2}", "{0} - {2}", "{2} - {0}", "{0} * {2}", "{0} / {2}", "{0} * {1}", "{0} + {1}"),
    *("torch.add({0}, {1}, alpha={2})", "torch.sub({0}, {1}, alpha={2})", "{0}.clamp(min={2})"),
    *("({0} > {2}).to({0}.dtype)", "({0} == {2}).to({0}.dtype)", "{0}.masked_fill({1} > 0, {2})"),
    *("torch.where({0} > {2}, {1}, {2})", "F.leaky_relu({0}, {2})", "{0} * 0 + {2}"),
    *("{0}.clone().mul_({2}).add_({1}, alpha={2})", "F.threshold({0}, {2}, {2})", "{0}.fmod({2})"),
)
NUMBERS = (0.3, 0.3, 1.001, 0.999, 0.001, -0.7, 1 / 3, 3, 257, 0.25)
ALONG = (
    *("{}.sum({})", "{}.sum({}, keepdim=True)", "{}.mean({})", "{}.mean({}, keepdim=True)"),
    *("{}.amax({})", "{}.amin({}, keepdim=True)", "{}.softmax({})", "{}.log_softmax({})"),
    *("{}.cumsum({})", "{}.flip({})", "{}.unsqueeze({})", "{}.var({}, correction=0)", "{}.any({})"),
    *("{}.logsumexp({})", "{}.roll(1, {})", "{}.sort(dim={}, stable=True).values", "{}.argmax({})"),
    *("{}.chunk(2, {})[-1]", "{}.unbind({})[0]", "{}.movedim({}, 0)", "{}.unfold({}, 2, 1)"),
    *("{}.repeat_interleave(2, {})", "F.layer_norm({0}, {0}.shape[-1:])", "{}.max({}).values"),
)
WRITES = (
    *("{}.add_({})", "{}.mul_({})", "{}.copy_({})", "{}.sub_({}, alpha=2)", "{}.zero_()"),
    *("{}.fill_(2)", "{}.mul_(2)", "{}.relu_()", "{}.clamp_(-1, 1)", "{}.masked_fill_({} > 0, 1)"),
    *("{0}[{0} < 0] = 0", "{}[..., :1] = 3", "{0}[0] += {1}.sum()", "{}.detach().add_(1)"),
    *("torch.add({1}, 1, out={0})", "{}.tanh_()", "{}[..., ::2].neg_()"),
)

WITH_SIZES = (
    *("{0} / {0}.shape[{1}]", "{0} * {0}.numel()", "{0} + {0}.size({1}) ** -0.5", "{0} - len({0})"),
    *("{0}.narrow({1}, {0}.shape[{1}] // 2, {0}.shape[{1}] // 2)", "{0}[: len({0}) - 1]"),
    *("{0} + 1 if {0}.shape[{1}] > 4 else -{0}", "{0} * 2 if {0}.shape[{1}] % 2 else {0}.abs()"),
    *("{0} if {0}.shape[{1}] == 1 else {0}.sum({1})", "{0}.new_ones({0}.shape[:{1}] + (2,))"),
    *("{0}.reshape({0}.shape[{1}], -1)", "{0}.unflatten({1}, (-1, 2))", "{0}[..., -2:]"),
    *("{0}[{0} > 0]", "({0} > 0).nonzero()", "{0}[{0}.flatten(1).sum(1) > 0]", "{0}[:4]"),
    *("{0}.flatten()[: ({0} > 0).sum().item()]", "{0}.masked_select({0} < 0).sum()", "{0}[-3:]"),
    *("{0}.topk(min(3, {0}.shape[{1}]), {1}).values", "sum({0}.unbind({1}))", "{0}.diff(dim={1})"),
    *("torch.arange(2, 2 + {0}.shape[-1], device={0}.device) * {0}", "{0}.std({1})"),
    *("F.pad({0}, (0, -{0}.shape[-1] % 4))", "torch.einsum('...i,...j->...ij', {0}, {0})"),
    *("F.scaled_dot_product_attention({0}, {0}, {0}, is_causal=True)", "F.avg_pool2d({0}, 2)"),
    *("F.interpolate({0}, scale_factor=2)", "{0}.roll({0}.shape[0] - 1, {1})", "{0}.unique()"),
)


def resizable_statement(rng, tensors, result, halves):
    """As `random_statement`, but it mostly reads the sizes that it needs from the tensors."""
    name = rng.choice(list(tensors)[-3:])
    if rng.random() < 0.2 and (ndim := tensors[name].ndim):
        return f"{result} = {rng.choice(WITH_SIZES).format(name, rng.randrange(ndim))}"
    statement = random_statement(rng, tensors, result, halves)
    statement = re.sub(r"((?:view|reshape)\(\[.*?)\d+\]", r"\1-1]", statement)
    read = [each for each in re.findall(r"\b[xt]\d+", statement) if each != result]

    def as_size(match):
        shape = list(tensors[read[0]].shape) if read else []
        if int(match[0]) < 3 or int(match[0]) not in shape or rng.random() < 0.2:
            return match[0]
        return f"{read[0]}.shape[{shape.index(int(match[0]))}]"

    return re.sub(r"(?<![\w.])\d+(?![\w.])", as_size, statement)


def statement_with_a_number(rng, tensors, result, halves):
    names = [rng.choice(list(tensors)[-3:]) for _ in range(2)]
    return f"{result} = {rng.choice(WITH_NUMBERS).format(*names, f'({rng.choice(NUMBERS)})')}"


def gradient_statement(rng, tensors, result):
    """A backward pass, or what goes with one. As with the others, eager may refuse it."""
    names = [name for name, tensor in tensors.items() if tensor.requires_grad]
    if not names or (roll := rng.random()) < 0.1:
        return f"{result} = ({rng.choice(list(tensors))}.detach() * 1.0).requires_grad_()"
    root, leaf = (
        rng.choice(names[-3:]),
        rng.choice([n for n in names if tensors[n].is_leaf] or names),
    )
    if roll < 0.25:
        return rng.choice((f"{result} = {leaf}.grad[...]", f"{leaf}.grad = None"))
    seed = rng.choice(("None", f"{root}.detach().cos()", f"{root} * 0.5"))
    root = f"{root}.sin().sum()" if seed == "None" else root
    keeps = rng.choice(("retain_graph=False", "retain_graph=True", *["create_graph=True"] * 2))
    if roll < 0.5 and "create" not in keeps:
        return f"{root}.backward({seed}, {keeps}, inputs={rng.choice(('None', 'None', leaf))})"
    # Eager's graph of a view depends on when it was taken, and its gradients may share memory.
    target = rng.choice([name for name in names if tensors[name]._base is None] or names)
    found = f"torch.autograd.grad({root}, {target}, {seed}, {keeps})[0]"
    return f"{result} = {found}.clone(memory_format=torch.contiguous_format)"


def random_statement(rng, tensors, result, halves):
    """It may be invalid: the caller tries it in eager. `tensors` maps names to tensors."""
    names = list(tensors)
    name = rng.choice(names[-3:] if rng.random() < 0.6 else names)
    x, other = tensors[name], rng.choice(names)
    fitting = [each for each in names if _broadcasts(tensors[each].shape, x.shape)]
    if rng.random() < 0.85:
        other = rng.choice(fitting)

    roll = rng.random()
    if roll < 0.17:
        return _write(rng, name, x, other, tensors[other])
    if roll < 0.36:
        expression = rng.choice(UNARY + HALVES * 2 * halves).format(name)
    elif roll < 0.58:
        expression = rng.choice(BINARY).format(name, other)
    elif roll < 0.7 and x.ndim:
        expression = rng.choice(ALONG).format(name, rng.randrange(-x.ndim, x.ndim))
    elif roll < 0.88 or not x.ndim:
        expression = _view(rng, name, x)
    else:
        expression = _movement(rng, name, x, other)
    return f"{result} = {expression}"


def _broadcasts(first, second):
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def _write(rng, name, x, other, source):
    positions = torch.arange(x.untyped_storage().nbytes() + 1).as_strided(x.shape, x.stride())
    if positions.unique().numel() != x.numel():
        return "pass"  # eager leaves a write to overlapping elements undefined
    if source.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():
        other = f"{other}.clone()"
    if source.is_floating_point() and not x.is_floating_point():
        other = f"{other}.clamp(0, 9)"
    roll = rng.random()
    if roll < 0.1 and x.ndim and len(x):
        index = rng.sample(range(len(x)), rng.randint(1, len(x)))
        return f"{name}[{index}] {rng.choice(('=', '+='))} {other}.sum().to({name}.dtype)"
    if roll < 0.2 and x.ndim and len(x):
        rows = [rng.randrange(len(x)) for _ in range(rng.randint(2, 4))]
        return f"for row in {rows}: {name}[row] = {other}.sum().to({name}.dtype) * row"
    statement = rng.choice(WRITES).format(name, other)
    if "out=" in statement and source.shape != x.shape:
        return "pass"
    return f"with torch.no_grad(): {statement}" if roll > 0.9 else statement


def _view(rng, name, x):
    roll = rng.random()
    if roll < 0.4 and x.ndim:
        return f"{name}[{', '.join(_subscript(rng, n) for n in x.shape[: rng.randint(1, 4)])}]"
    if roll < 0.6:
        return f"{name}.permute({rng.sample(range(x.ndim), x.ndim)})"
    if roll < 0.75:
        sizes = [rng.choice((2, 3, 1)) if size == 1 else -1 for size in x.shape]
        return f"{name}.expand({[2] * rng.randint(0, 1) + sizes})"
    shape, rest = [], x.numel()
    for _ in range(rng.randint(0, 2)):
        shape.append(rng.choice([n for n in range(1, min(rest, 40) + 1) if rest % n == 0] or [1]))
        rest //= shape[-1]
    return f"{name}.{rng.choice(('view', 'reshape'))}({[*shape, rest]})"


def _subscript(rng, size):
    roll, start = rng.random(), rng.randrange(max(size, 1))
    if roll < 0.3:
        return ":"
    if roll < 0.5:
        return str(rng.choice((start, -1)))
    if roll < 0.55:
        return "None"
    return f"{start}:{rng.randint(start + (roll < 0.98), size + 1)}:{rng.choice((1, 1, 2, 3))}"


def _movement(rng, name, x, other):
    dim = rng.randrange(x.ndim)
    size = max(x.shape[dim], 1)
    literal = [rng.randrange(size) for _ in range(rng.randint(1, 4))]
    index = f"{other}.detach().mul(4).clamp(-99, 99).long().remainder({size})"
    amounts = [rng.randint(-1, 3) for _ in range(2 * rng.randint(1, x.ndim))]
    repeats = [rng.randint(1, 2) for _ in x.shape]
    return rng.choice(
        (
            f"torch.cat([{name}, {other}], {dim})",
            f"torch.cat([{name}, -{name}, {name}], {dim})",
            f"torch.cat({name}.split({math.ceil(size / 3)}, {dim})[::-1], {dim})",
            f"F.pad({name}, {amounts}, value={rng.choice((0, 0, 1))})",
            f"{name}[{':, ' * dim}{literal}]",
            f"{name}[{':, ' * dim}{index}]",
            f"{name}.index_select({dim}, {index}.flatten()[:5])",
            f"{name}.gather({dim}, {index})",
            f"{name}.scatter_add({dim}, {index}, {name})",
            f"F.embedding({index}, {name})",
            f"{name}.repeat({repeats})",
            f"{name} * torch.arange({x.shape[-1]}, device={name}.device)",
        )
    )
