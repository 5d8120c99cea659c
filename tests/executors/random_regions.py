"""Random traces of fusible primitives, built beside the tensors that torch gives for them.

Data are small whole numbers, so most results are exact and a wrong index cannot hide in rounding.
"""

import math
import random

import torch

from thunderlab import ops
from thunderlab.ir import (
    Builder,
    TensorType,
    Trace,
    Value,
    concrete,
    dense_strides,
    hint,
    map_values,
)

CPU = torch.device("cpu")
DTYPES = (torch.float32,) * 6 + (
    torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8, torch.uint8,
)  # fmt: skip
SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 17, 32, 37, 70)
LONG_SIZES = (130, 512, 2100, 4099)
MAX_ELEMENTS = 200_000


class RandomTrace:
    sizes, long_sizes = SIZES, LONG_SIZES

    def __init__(self, seed, steps=14):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.tensors, self.inexact, self.inputs, self.values = {}, set(), {}, []
        shape = self.random.choices(self.sizes, k=self.random.choice((0, 1, 2, 2, 2, 3, 3, 3, 4)))
        if shape and self.random.random() < 0.4:
            shape[self.random.randrange(len(shape))] = self.random.choice(self.long_sizes)
        while hint(math.prod(shape)) > MAX_ELEMENTS:
            shape.remove(min(shape, key=hint))
        self.values.append(self.input(shape, self.random.choice(DTYPES)))
        moves = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("move_")]
        moves += [self.move_binary] * 3 + [self.move_normalise, self.move_reduce]
        nodes = []
        for _ in range(steps):
            x = self.random.choice(self.values[-3:] if self.random.random() < 0.7 else self.values)
            with Builder() as builder:
                result = self.random.choice(moves)(x)
            fits = result is not None and hint(result.numel) <= MAX_ELEMENTS
            if fits and self.run(builder.nodes):
                nodes += builder.nodes
                self.values.append(result)
        read = {x for node in nodes for x in node.inputs}
        outputs = [x for x in self.values if x not in read or self.random.random() < 0.15]
        self.trace = Trace("random", tuple(self.inputs), tuple(nodes), tuple(outputs))

    def run(self, nodes):
        """False if numbers grew too large to stay exact."""
        for node in nodes:
            result = node.op.run(*map_values(self.tensors.get, concrete(node.args)), **node.kwargs)
            self.tensors[node.output] = result
            if not self.inexact.isdisjoint(node.inputs):
                self.inexact.add(node.output)
            if result.is_floating_point() and not result.abs().max() < 3e4:
                return False
            if node.op is ops.sum and result.is_floating_point():
                operand = self.tensors[node.args[0]].double().abs()
                limit = (
                    200 if result.itemsize == 2 else 1e7 * (node.output not in self.inexact) + 300
                )
                if operand.sum(node.args[1]).max() > limit:
                    return False
        return True

    def input(self, shape, dtype, low=-3, high=4):
        order = list(range(len(shape)))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        gap = 2 if shape and self.random.random() < 0.15 else 1
        sizes = [shape[dim] * (gap if dim == order[-1] else 1) for dim in order]
        steps = (*dense_strides(sizes)[:-1], gap)
        strides = tuple(steps[order.index(dim)] for dim in range(len(shape)))
        value = Value(TensorType(tuple(shape), dtype, CPU, strides))
        self.inputs[value] = sizes, low, high
        self.draw(value)
        return value

    def draw(self, value):
        (sizes, low, high), layout = concrete((self.inputs[value], value.type))
        memory = torch.randint(low, high, sizes, generator=self.generator).to(value.dtype)
        self.tensors[value] = memory.as_strided(layout.shape, layout.strides)

    def partner(self, x):
        fitting = [
            y
            for y in self.values
            if y.dtype is x.dtype
            and all(
                a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)
            )
        ]
        if self.random.random() < 0.6:
            return self.random.choice(fitting)
        shape = [size if self.random.random() < 0.7 else 1 for size in x.shape]
        return self.input(shape[self.random.randint(0, x.ndim) // 2 :], x.dtype)

    def dims(self, x):
        if self.random.random() < 0.35:
            return (x.ndim - 1,)
        return tuple(sorted(self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))))

    def move_binary(self, x):
        op = self.random.choice((ops.add, ops.sub, ops.mul, ops.maximum, ops.minimum))
        return op(x, self.partner(x) if self.random.random() < 0.85 else 2)

    def move_unary(self, x):
        if x.dtype is not torch.float32 or self.random.random() < 0.5:
            return self.random.choice((ops.neg, ops.abs, ops.clone))(x)
        result = self.random.choice((ops.tanh, ops.sigmoid, ops.erf))(x)
        self.inexact.add(result)
        return result

    def move_select(self, x):
        other = self.partner(x)
        if self.inexact.isdisjoint((x, other)):
            condition = self.random.choice((ops.lt, ops.eq, ops.ge))(x, other)
            if x.ndim and self.random.random() < 0.3:
                condition = self.random.choice((ops.amax, ops.amin))(condition, self.dims(x), True)
            mask = self.input(x.shape[-1:], torch.bool, 0, 2)
            return ops.where(ops.bitwise_xor(condition, mask), x, self.random.choice((other, 1)))

    def move_cast(self, x):
        dtype = self.random.choice(DTYPES)
        if x not in self.inexact and (dtype.itemsize > 1 or not x.dtype.is_floating_point):
            return ops.cast(x, dtype)

    def move_reduce(self, x):
        if x.ndim:
            op = self.random.choice((ops.sum, ops.sum, ops.amax, ops.amin))
            return op(x, self.dims(x), self.random.random() < 0.5)

    def move_normalise(self, x):
        if x.ndim:
            return x - self.random.choice((ops.sum, ops.amax))(x, self.dims(x), True)

    def move_permute(self, x):
        return ops.permute(x, tuple(self.random.sample(range(x.ndim), x.ndim)))

    def move_reshape(self, x):
        left, shape = x.numel, []
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([n for n in range(1, 80) if left % n == 0]))
            left //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), left)
        return ops.reshape(x, tuple(shape))

    def move_expand(self, x):
        x = ops.unsqueeze(x, self.random.randint(0, x.ndim))
        return ops.expand(
            x, tuple(n if n != 1 else self.random.choice(self.sizes) for n in x.shape)
        )

    def move_slice(self, x):
        if x.ndim:
            dim = self.random.randrange(x.ndim)
            start, stop = sorted(self.random.sample(range(x.shape[dim] + 1), 2))
            return ops.slice(x, dim, start, stop, self.random.choice((1, 1, 2, 3)))

    def move_cat(self, x):
        if x.ndim:
            dim = self.random.randrange(x.ndim)
            shape = [*x.shape[:dim], self.random.choice(self.sizes), *x.shape[dim + 1 :]]
            choices = [y for y in self.values if (y.shape, y.dtype) == (x.shape, x.dtype)]
            choices += [self.input(shape, x.dtype), ops.full(tuple(shape), 2, x.dtype, CPU)]
            parts = [x, *self.random.choices(choices, k=self.random.randint(1, 2))]
            return ops.cat(tuple(self.random.sample(parts, len(parts))), dim)

    def move_pad(self, x):
        amounts = (0, 0, 0, 1, 3)
        padding = tuple(tuple(self.random.choices(amounts, k=2)) for _ in x.shape)
        return ops.pad(x, padding, 1) if x.ndim else None

    def move_flip(self, x):
        return ops.flip(x, self.dims(x)) if x.ndim else None

    def move_count(self, x):
        if x.ndim and x.dtype.itemsize > 2:
            return x + ops.iota(x.shape[-1], x.dtype, CPU)

    def move_index(self, x):
        if x.ndim:
            dim = self.random.randrange(x.ndim)
            if self.random.random() < 0.5:
                shape = self.random.choices(self.sizes[:8], k=self.random.randint(1, 2))
                return ops.take(x, dim, self.input(shape, torch.int64, 0, x.shape[dim]))
            shape = [self.random.choice((n, n, max(n - 1, 1))) for n in x.shape]
            shape[dim] = self.random.choice(self.sizes)
            return ops.gather(x, dim, self.input(shape, torch.int64, 0, x.shape[dim]))
