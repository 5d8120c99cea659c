import itertools
import math
import random

from thunderlab.autodiff.minimum_cut import SINK, SOURCE, Network


def test_the_cut_is_minimal_and_nearest_the_sink():
    for seed in range(300):
        rng, network = random.Random(seed), Network()
        inner = [network.vertex() for _ in range(6)]
        edges = [(SOURCE, head, rng.randint(0, 9)) for head in rng.sample(inner, 3)]
        for _ in range(14):
            tail, head = rng.choice(inner), rng.choice([*inner, SINK])
            edges.append((tail, head, rng.choice((1, 2, 3, 5, 8, math.inf))))
        for edge in edges:
            network.connect(*edge)

        def cost(side, edges=edges):
            return sum(size for tail, head, size in edges if tail not in side and head in side)

        sides = [{SINK, *some} for n in range(7) for some in itertools.combinations(inner, n)]
        assert network.sink_side() == min(sides, key=cost)
