"""Random tensor programs, compiled and compared with eager.

    python -m tests.fuzz.tensor_programs --minutes 20 [--executors c,torch] [--resize]

It compares results, their strides and aliasing, what became of the inputs, the random state, and
first and second derivatives. Data holds ties, constant rows and zeros. Some programs run inside a
checkpoint or a copied module, some call `backward()` and `autograd.grad` themselves, and those of
half types and Python numbers must be exact. Command buffers start at a trace's second run. A
failing program is cut down and printed with its seed. What is refused for a stated limit is counted
by its reason. With `--resize`, shapes change from call to call, and a call that eager refuses has
to be refused too.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import random
import re
import sys
import time
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import thunderlab
from tests.fuzz.surroundings import SURROUNDINGS, early_command_buffers, plain
from tests.fuzz.tensor_statements import (
    gradient_statement,
    random_statement,
    resizable_statement,
    statement_with_a_number,
)
from thunderlab.runtime.compiled import FallbackError

SIZES = (1, 2, 3, 3, 4, 5, 7, 8, 17, 33)
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
HALF_TYPES = torch.bfloat16, torch.float16
LARGEST = 40_000


@dataclasses.dataclass(frozen=True)
class Case:
    """`inputs` are expressions over `data(shape, dtype)` and the inputs before them."""

    seed: int
    inputs: tuple[str, ...]
    statements: tuple[str, ...]
    outputs: tuple[str, ...]
    resize: bool = False
    surroundings: str = "plain"
    is_exact: bool = False

    @property
    def differentiates(self):
        return any("_graph=" in statement for statement in self.statements)

    def source(self):
        names = [f"x{position}" for position in range(len(self.inputs))]
        lines = ["def make_inputs(data):"]
        lines += [f"    {name} = {text}" for name, text in zip(names, self.inputs, strict=True)]
        lines += [f"    return [{', '.join(names)}]", f"def program({', '.join(names)}):"]
        lines += [f"    {statement}" for statement in self.statements]
        return "\n".join([*lines, f"    return [{', '.join(self.outputs)}]", ""])

    def load(self):
        scope = {"torch": torch, "F": F}
        exec(compile(self.source(), f"<program {self.seed}>", "exec"), scope)
        return scope["make_inputs"], scope["program"]


def new_sizes(seed):
    """Equal sizes mostly stay equal, so that the program still makes sense."""
    rng, chosen = random.Random(seed), {1: 1}

    def resized(size):
        if size not in chosen or rng.random() < 0.02:
            options = (size, size + 1, size + 2, size * 2, rng.choice(SIZES), rng.choice(SIZES))
            chosen.setdefault(size, new := 0 if rng.random() < 0.03 else rng.choice(options))
            return new
        return chosen[size]

    return lambda shape: [resized(size) for size in shape]


def data_source(seed, device, resized=list):
    """Multiples of a quarter, so that ties and exact zeros are common."""
    generator = torch.Generator().manual_seed(seed)

    rng = random.Random(seed)

    def data(shape, dtype):
        whole, roll = torch.randint(-8, 9, resized(shape), generator=generator), rng.random()
        if roll < 0.1 and whole.ndim:
            whole = whole[..., :1].expand_as(whole).clone()  # constant rows
        elif roll < 0.2:
            whole = whole * (whole > rng.choice((4, 8)))  # mostly zeros, or all
        numbers = (
            whole / 4 if dtype.is_floating_point else whole > 0 if dtype is torch.bool else whole
        )
        return numbers.to(device, dtype)

    data.resized = resized
    return data


def random_inputs(rng, halves, training):
    shape = [rng.choice(SIZES) for _ in range(rng.choice((1, 2, 2, 3, 3, 4)))]
    if rng.random() < 0.1:
        shape = [rng.choice((3, 37, 130)), rng.choice((64, 129, 300))]
    while torch.Size(shape).numel() > LARGEST:
        shape.pop()
    usual = rng.choice(["float32"] * 4 + ["float64"] + ["bfloat16", "float16"] * 2 * halves)
    inputs = []
    for position in range(rng.randint(1, 4)):
        if position and rng.random() < 0.15 and "requires_grad" not in inputs[0]:
            inputs.append(rng.choice(("x0", "x0[1:]", "x0[..., ::2]", "x0[0]", "x0[None]")))
            continue
        own = [1 if rng.random() < 0.15 else size for size in shape]
        own = own[rng.randint(0, len(own)) :] if position and rng.random() < 0.3 else own
        dtype = usual if rng.random() < 0.8 else rng.choice(("int64", "int32", "bool", "float32"))
        text, roll = f"data({own}, torch.{dtype})", rng.random()
        if own and roll < 0.2:
            order = rng.sample(range(len(own)), len(own))
            back = [order.index(axis) for axis in range(len(own))]
            text = f"data({[own[axis] for axis in order]}, torch.{dtype}).permute({back})"
        elif own and roll < 0.3:
            text = f"F.pad({text}.repeat_interleave(2, -1), (0, 1))[..., 1::2]"
        elif own and roll < 0.35:
            text = f"data({own[1:]}, torch.{dtype}).expand(data.resized({own}))"
        if training and "float" in dtype and rng.random() < 0.75:
            text += ".detach().requires_grad_()"
        inputs.append(text)
    return tuple(inputs)


def random_case(seed, resize=False):
    rng = random.Random(seed)
    halves = rng.random() < 0.2
    inputs = random_inputs(rng, halves, training=rng.random() < 0.6)
    case = Case(seed, inputs, (), tuple(f"x{position}" for position in range(len(inputs))), resize)
    draw = resizable_statement if resize else random_statement
    if rng.random() < 0.1 and not resize:
        # Whole vectors: with `alpha`, eager itself rounds the elements left over in another way.
        shape, half = [rng.choice(SIZES), rng.choice((64, 128))], rng.choice(HALF_TYPES)
        inputs = tuple(f"data({shape}, {half}) * {factor}" for factor in (1.2, 0.7))
        case = Case(seed, inputs, (), ("x0", "x1"), resize, is_exact=True)
        draw = statement_with_a_number
    tensors, length = _variables(case), rng.choice((3, 6, 10, 16, 24))
    share_of_gradients = 0.3 * (seed % 4 == 3 and not case.is_exact)
    for _ in range(length * 4):
        name = f"t{len(case.statements)}"
        if share_of_gradients and rng.random() < share_of_gradients:
            statement = gradient_statement(rng, tensors, name)
        else:
            statement = draw(rng, tensors, name, halves)
        made = (name,) if statement.startswith(f"{name} = ") else ()
        longer = dataclasses.replace(
            case, statements=(*case.statements, statement), outputs=case.outputs + made
        )
        if statement != "pass" and (found := _variables(longer)):
            case, tensors = longer, found
        if len(case.statements) == length:
            break
    outputs = [case.outputs[-1], *rng.choices(case.outputs, k=rng.randint(0, 3))]
    surroundings = rng.choice(["plain", "plain", *SURROUNDINGS])
    if surroundings == "checkpointed" and (share_of_gradients or _writes_to_an_input(case)):
        surroundings = "plain"  # How much of the write a recomputation repeats is not defined.
    return dataclasses.replace(case, outputs=tuple(outputs), surroundings=surroundings)


def _writes_to_an_input(case):
    make_inputs, program = case.load()
    inputs = make_inputs(data_source(0, "cpu"))
    versions = [each._version for each in inputs]
    program(*inputs)
    return versions != [each._version for each in inputs]


def _variables(case):
    """The outputs by name, or None if eager refuses the program or it is of no use."""
    torch.manual_seed(0)
    try:
        make_inputs, program = case.load()
        inputs = make_inputs(data_source(0, "cpu"))
        needed = [tensor.requires_grad for tensor in inputs]
        outputs = program(*inputs)
        # A differentiable write to an input is left to eager.
        usable = needed == [tensor.requires_grad for tensor in inputs] and all(
            out.numel() <= LARGEST and out.ndim <= 5 and (out.double().abs() < 1e4).all()
            for out in outputs
        )
    except Exception:
        return None
    return dict(zip(case.outputs, outputs, strict=True)) if usable else None


def inputs_for(case, call, device):
    def made(resized):
        return case.load()[0](data_source(case.seed * 7 + call, device, resized))

    inputs = made(list)
    if not (case.resize and call):
        return inputs
    # A result can grow with the square of the inputs, which would exhaust the memory.
    most = max(4096, 4 * max(each.numel() for each in inputs))
    draws = (made(new_sizes(f"{case.seed} {call} {attempt}")) for attempt in itertools.count())
    return next(draw for draw in draws if all(each.numel() <= most for each in draw))


def surrounded(case, program, compile=lambda function: function):
    """What was compiled, and the call that `observe` takes."""
    return SURROUNDINGS[case.surroundings](program, compile)


def observe(case, function, call, device):
    """All that a caller can see of one call, by name."""
    rng = random.Random(case.seed * 7 + call)
    inputs = inputs_for(case, call, device)
    data = data_source(case.seed * 13 + call, device)
    torch.manual_seed(call)
    outputs = function(inputs, lambda later: inputs_for(case, call + later, device))
    everything = [*inputs, *outputs]
    storages = [t.untyped_storage().data_ptr() if t.numel() else None for t in everything]
    seen = {
        "next draw": torch.rand(1, device=device).item(),
        "aliasing": [storages.index(storage) for storage in storages],
        "identity": [[*map(id, everything)].index(id(tensor)) for tensor in everything],
        "requires_grad": [out.requires_grad for out in outputs],
        "strides": [
            [stride for size, stride in zip(out.shape, out.stride(), strict=True) if size > 1]
            for out in outputs
            if out.numel()
        ],
    }
    seen |= {f"input {n}": tensor.detach().clone() for n, tensor in enumerate(inputs)}
    seen |= {f"output {n}": tensor.detach().clone() for n, tensor in enumerate(outputs)}
    for n, tensor in enumerate(everything):
        if tensor.is_leaf:
            seen[f"grad of {n}"] = None if tensor.grad is None else tensor.grad.detach().clone()
    try:
        return seen | _derivatives(case, inputs, outputs, rng, data)
    except RuntimeError as error:
        if "a second time" not in str(error):
            raise
        return seen | {"graph": "freed"}


def _derivatives(case, inputs, outputs, rng, data):
    seen = {"graph": "whole"}
    roots = [out for out in outputs if out.requires_grad]
    targets = [tensor for tensor in inputs if tensor.requires_grad]
    if roots and targets:
        # Eager's graph of a view depends on when it was taken, which no caller relies on.
        inner = {
            f"gradient of output {n}": out
            for n, out in enumerate(outputs)
            if out._base is None and out.grad_fn is not None and not case.differentiates
        }
        roots = rng.sample(roots, rng.randint(1, len(roots)))
        seeds = [data(root.shape, root.dtype) for root in roots]
        twice = rng.random() < 0.15
        # A gradient of a gradient may be zeros where eager has none.
        options = {"allow_unused": True, "materialize_grads": case.differentiates}
        options["create_graph"] = twice
        if not (twice or case.differentiates) and rng.random() < 0.1:
            seeds = [torch.stack([each, 1 - each]) for each in seeds]
            options["is_grads_batched"] = True
        grads = torch.autograd.grad(roots, [*targets, *inner.values()], seeds, **options)
        seen |= zip([*(f"gradient {n}" for n in range(len(targets))), *inner], grads, strict=True)
        slopes = [grad for grad in grads[: len(targets)] if grad is not None and grad.requires_grad]
        if twice:
            total = sum((slope.sin().sum() for slope in slopes), 0 * targets[0].sum())
            second = torch.autograd.grad(total, targets, materialize_grads=True)
            seen |= {f"second derivative {n}": grad for n, grad in enumerate(second)}
    return seen


class Jitter(TorchDispatchMode):
    """Disturbs each inexact result by a few roundings, to show how much rounding can matter."""

    def __init__(self, seed, precision):
        super().__init__()
        self.generator, self.precision = torch.Generator().manual_seed(seed), precision

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        result = results[0] if type(results) is tuple else results  # A norm's statistics follow.
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if (
            is_float
            and not func.is_view
            and "empty" not in func.__name__
            and 0 not in result.stride()
            and not result._is_zerotensor()
        ):
            size = 2 * max(torch.finfo(result.dtype).eps, self.precision)
            noise = (torch.rand(result.shape, generator=self.generator) * 2 - 1).to(result.device)
            inexact = (torch.frexp(result.double()).mantissa * 16).frac() != 0
            result.copy_(result.double() * (1 + noise.double() * size * inexact))
        return results


def distance(actual, expected):
    """The largest difference. Where eager is not finite, it is none."""
    gaps = (actual.double() - expected.double()).abs().nan_to_num(nan=float("inf"))
    return gaps[expected.isfinite()].max().item() if expected.isfinite().any() else 0.0


def difference(case, actual, expected, rerun):
    """What is wrong in words, or None."""
    source, jittered = case.source(), []
    named = [dtype for dtype in TOLERANCES if str(dtype) in source or dtype is torch.float32]
    named += [torch.bfloat16] * ("bfloat16" in source) + [torch.float16] * (".half" in source)
    coarsest = max(named, key=TOLERANCES.get)
    for name, wanted in expected.items():
        found = actual.get(name, wanted)  # eager's result may be a view of a temporary, or ours
        if not (isinstance(wanted, torch.Tensor) and isinstance(found, torch.Tensor)):
            if type(found) is not type(wanted) or found != wanted:
                return f"{name}: {found!s:.200} instead of {wanted!s:.200}"
            continue
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return f"{name}: {found.dtype}{found.shape} instead of {wanted.dtype}{wanted.shape}"
        if case.is_exact and not ((found == wanted) | (found.isnan() & wanted.isnan())).all():
            return f"{name}: not bit for bit, off by {distance(found, wanted):.3g}"
        allowed = 0.0
        if wanted.is_floating_point():
            allowed = TOLERANCES[coarsest] * max(distance(torch.zeros_like(wanted), wanted), 1)
        if (gap := distance(found, wanted)) > allowed:
            for seed in range(len(jittered), 8):
                with Jitter(seed, torch.finfo(coarsest).eps):
                    jittered.append(rerun())
            spread = max(distance(other[name], wanted) for other in jittered)
            if gap > allowed + 4 * spread:
                return f"{name}: off by {gap:.3g}, where rounding explains {spread:.3g}"
    return None


def _runs(case, function, call, device):
    """Whether the forward pass does."""
    torch.manual_seed(call)
    try:
        function(*inputs_for(case, call, device))
    except Exception:
        return False
    return True


def check(case, executors=None, device="cpu", tally=None):
    """What is wrong with the compiled case in words, or None."""
    tally = collections.Counter() if tally is None else tally
    with early_command_buffers() as buffers:
        problem = _check_calls(case, executors, device, tally, buffers)
    tally["command buffers"] += sum(each.agrees is True for each in buffers)
    return problem


def _check_calls(case, executors, device, tally, buffers):
    dynamic = True if case.resize and case.seed % 2 else None
    jit = functools.partial(thunderlab.jit, executors=executors, fallback=False, dynamic=dynamic)
    fast, compiled_call = surrounded(case, case.load()[1], jit)
    tally[case.surroundings] += 1
    for call in range(7 if case.resize else 5):
        if call >= 3 and not (case.resize or buffers):  # A buffer serves from its second run.
            break

        def eager(call=call):
            return observe(case, surrounded(case, case.load()[1])[1], call, device)

        try:
            if case.surroundings == "checkpointed":
                # A write to a saved tensor makes eager raise, but in a checkpoint go wrong.
                observe(case, plain(case.load()[1], lambda f: f)[1], call, device)
            expected = eager()
        except Exception as error:
            tally["calls that eager refuses"] += 1
            if _runs(case, fast, call, device) and not _runs(case, case.load()[1], call, device):
                return f"no error, where eager raises {error!r}"
            continue
        misses = thunderlab.cache_misses(fast)
        try:
            actual = observe(case, compiled_call, call, device)
        except Exception as error:
            if isinstance(error, FallbackError) and error.__cause__ is None:
                tally[re.sub("`.*?`", "_", str(error).splitlines()[0].partition(": ")[2])] += 1
                return None
            if case.surroundings == "overwritten" and "inputs as they were" in str(error):
                tally["create_graph after a write to an input that has no copy"] += 1
                continue
            return f"{type(error).__name__}: {error}\n{traceback.format_exc(limit=-4)}"
        tally["calls compared"] += 1
        tally["calls that differentiate"] += case.differentiates
        if case.resize and call and thunderlab.cache_misses(fast) == misses:
            tally["resized calls that hit"] += 1
        if problem := difference(case, actual, expected, eager):
            return problem
    return None


def shrink(case, fails):
    """A smaller case that still fails."""
    while True:
        candidates = [
            dataclasses.replace(case, **{field: items[:at] + items[at + 1 :]})
            for field, items in (("outputs", case.outputs), ("statements", case.statements))
            for at in reversed(range(len(items)))
        ]
        made = [line.split(" = ")[0] for line in case.statements if line.startswith("t")]
        if len(case.outputs) == 1 and case.outputs[0] in made:
            earlier = made[: made.index(case.outputs[0])]
            candidates += [dataclasses.replace(case, outputs=(name,)) for name in earlier]
        smaller = next((each for each in candidates if _variables(each) and fails(each)), None)
        if smaller is None:
            return case
        case = smaller


def fuzz(seeds, executors=None, device="cpu", tally=None, resize=False):
    """Yield a report for each failing seed."""
    for seed in seeds:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            case = random_case(seed, resize)
            if device != "cpu" or "triton" in (executors or ()):
                case = dataclasses.replace(case, is_exact=False)  # GPU kernels hold halves as f32.
            if check(case, executors, device, tally) is None:
                continue
            case = shrink(case, lambda each: check(each, executors, device))
            problem = check(case, executors, device)
        yield f"seed {seed}: {problem}\n# {case.surroundings}\n{case.source()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="stop after this many programs")
    parser.add_argument("--executors", help="names with commas between them")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--resize", action="store_true")
    options = parser.parse_args()
    executors = options.executors and options.executors.split(",")
    started, tally = time.monotonic(), collections.Counter()

    def seeds():
        for seed in itertools.islice(itertools.count(options.seed), options.count):
            if time.monotonic() - started > options.minutes * 60:
                return
            tally["programs"] += 1
            yield seed

    for report in fuzz(seeds(), executors, options.device, tally, options.resize):
        tally["failures"] += 1
        print(report, flush=True)
    print(f"{(time.monotonic() - started) / 60:.1f} minutes: {dict(tally)}")
    return bool(tally["failures"])


if __name__ == "__main__":
    sys.exit(main())
