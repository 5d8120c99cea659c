"""A clock that only planted kernels advance, so that no test depends on a real timing."""

from types import SimpleNamespace

import thunderlab
from thunderlab import extend
from thunderlab.ir import Kernel, Rewriter, Trace, emit
from thunderlab.report.tuning import budget
from thunderlab.util import timer

# What anything that is timed takes in torch. A planted kernel adds to it, or takes from it.
USUAL = 0.05


class Clock:
    def __init__(self, patch=setattr):
        self.now = 0.0
        patch(timer, "time", SimpleNamespace(perf_counter=self._tick))
        patch(budget, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def _tick(self):
        self.now += USUAL
        return self.now

    def executor(self, name, wrap=lambda result: result, **costs):
        """It takes the operators in `costs`. A cost is a share of `USUAL`, or a function of the
        first argument that gives one. `wrap` may spoil a result.
        """
        return extend.register(Planted(self, name, wrap, costs))


class Planted(extend.Executor):
    def __init__(self, clock, name, wrap, costs):
        self.clock, self.name, self.wrap, self.costs = clock, name, wrap, costs
        self.calls = 0

    def claim(self, trace, context):
        with Rewriter(trace, self.name) as rewriter:
            for node in trace.nodes:
                if node.op.name not in self.costs or node.id in context.unfused:
                    rewriter.keep(node)
                    continue
                region = Trace("region", tuple(dict.fromkeys(node.inputs)), (node,), node.outputs)
                run = self._run(region.to_callable(), self.costs[node.op.name])
                kernel = Kernel(
                    f"{self.name}_{node.op.name}", run, executor=self.name, region=region
                )
                with rewriter.replacing([node], "planted"):
                    (result,) = emit(
                        kernel, [*map(rewriter.lookup, region.inputs)], [node.output.type]
                    )
                rewriter.bind(node.output, result)
            return rewriter.finish()

    def _run(self, in_torch, cost):
        def run(*inputs):
            self.calls += 1
            self.clock.now += USUAL * (cost(inputs[0]) if callable(cost) else cost)
            return [self.wrap(each) for each in in_torch(*inputs)]

        return run


def wave(x):
    return x.sin() + x.cos()


def viewed(function, *inputs, executors=("torch",), **options):
    fast = thunderlab.jit(function, executors=executors, fallback=False, **options)
    fast(*inputs)
    return fast, thunderlab.explore(fast)


def tune(view, *names, **options):
    return view.tune(**{"budget": 1000, "executors": names, "transforms": ()} | options)


def outcomes(tuned, group="trials"):
    return {each["label"]: each["outcome"] for each in tuned.report[group]}


def kernels(fast):
    final = thunderlab.last_traces(fast)[-1]
    return sorted(node.op.name for node in final.nodes if isinstance(node.op, Kernel))
