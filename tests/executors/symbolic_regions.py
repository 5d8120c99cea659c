"""Random traces whose sizes are formulas, which can be run again at other sizes."""

import math

from tests.executors.random_regions import CPU, MAX_ELEMENTS, RandomTrace
from thunderlab import ops
from thunderlab.ir import ShapeEnv, Sizes, concrete, divides, hint

VALUES = (1, 1, 2, 3, 4, 5, 7, 8, 16, 19, 33, 70)
LONG_VALUES = (1, 9, 130, 512, 2100, 4099, 17000)


class SymbolicTrace(RandomTrace):
    def __init__(self, seed, steps=14):
        self.shape_env = ShapeEnv()
        hints = Sizes(a=5 + seed % 3, b=11, c=13 + seed % 4, long=(23, 301)[seed % 2], shift=-2)
        a, b, c, long = (self.shape_env.symbol(n, hints[n], low=1) for n in list(hints)[:4])
        self.shift = self.shape_env.symbol("shift", hints["shift"])
        self.shape_env.close()
        self.atoms = a, b, c, long
        self.sizes = (1, 2, 3, a, a, b, b, c, 4, 8, 32, 37, 4 * a, a + b, (c + 1) // 2)
        self.long_sizes = (long, long, 2 * long, 2100)
        with hints:
            super().__init__(seed, steps)

    def other_sizes(self):
        """New inputs, and torch's results for them, at sizes that meet the constraints."""
        types = [node.output.type for node in self.trace.nodes] + [x.type for x in self.inputs]
        for _ in range(40):
            sizes = Sizes({name: self.random.choice(VALUES) for name in "abc"})
            sizes.update(long=self.random.choice(LONG_VALUES), shift=self.random.randint(-7, 7))
            if not self.shape_env.hold(sizes):
                continue
            with sizes:
                if all(0 < each.numel <= 2 * MAX_ELEMENTS for each in concrete(types)):
                    for value in self.inputs:
                        self.draw(value)
                    if self.run(self.trace.nodes):
                        return sizes
        return None

    def move_number(self, x):
        if x.dtype.itemsize > 2:
            number = self.random.choice((self.shift, self.shift // 3, self.shift % self.atoms[0]))
            other = self.random.choice((number, ops.full(x.shape[-1:], number, x.dtype, CPU)))
            return self.random.choice((ops.add, ops.mul, ops.maximum))(x, other)

    def move_reshape(self, x):
        left, shape = x.numel, []
        for _ in range(self.random.randint(0, 3)):
            choices = (*range(1, 9), *self.atoms, *x.shape, math.prod(x.shape[:2]))
            shape.append(self.random.choice([n for n in choices if divides(n, left)]))
            left //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), left)
        return ops.reshape(x, tuple(shape))

    def move_slice(self, x):
        if x.ndim:
            dim = self.random.randrange(x.ndim)
            size = x.shape[dim]
            ends = self.random.sample((0, 0, 1, 3, size // 2, size - 1, size, *self.atoms[:2]), 2)
            start, stop = sorted(ends, key=hint)
            if hint(start) < hint(stop) <= hint(size) and 0 <= start < stop <= size:
                return ops.slice(x, dim, start, stop, self.random.choice((1, 1, 2, 3)))

    def move_pad(self, x):
        amounts = (0, 0, 0, 0, 1, 3, self.atoms[0] - 1)
        padding = tuple(tuple(self.random.choices(amounts, k=2)) for _ in x.shape)
        return ops.pad(x, padding, 1) if x.ndim else None
