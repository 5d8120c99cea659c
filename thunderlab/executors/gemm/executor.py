"""Picks a provider for each matmul, attention and convolution, and emits their kernels."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from thunderlab import ops
from thunderlab.executors import native
from thunderlab.executors.base import Context, Executor
from thunderlab.executors.gemm import (
    bernoulli,
    dispatching,
    epilogue_writer,
    int8,
    launching,
    tuning,
)
from thunderlab.executors.gemm.attention import AttentionJob
from thunderlab.executors.gemm.convolution.chains import ChainJob, find_chains
from thunderlab.executors.gemm.convolution.job import ConvolutionJob, has_kernel
from thunderlab.executors.gemm.embeddings import (
    TableSum,
    find_table_sums,
    is_large_table_gradient,
    table_kernel,
)
from thunderlab.executors.gemm.epilogues import EpilogueFinder
from thunderlab.executors.gemm.int8 import is_int8_matmul
from thunderlab.executors.gemm.jobs import Job, Unsuitable, require, sources_of
from thunderlab.executors.gemm.matmul import MatmulJob, is_matmul, matmuls_kernel
from thunderlab.executors.gemm.operands import Neighbours, effects_up_to
from thunderlab.executors.gemm.pooling import MaxPoolJob
from thunderlab.executors.gemm.tuning import Provider
from thunderlab.executors.kernel.autotune import is_deterministic
from thunderlab.executors.kernel.prebuilt import CountedReference, prebuilt
from thunderlab.executors.kernel.reference import Run
from thunderlab.executors.kernel.validation import validated
from thunderlab.ir import (
    Builder,
    Decision,
    Kernel,
    Node,
    Operator,
    Rewriter,
    TensorType,
    Trace,
    Value,
    emit,
    hint,
    hinted,
    hints,
    is_symbolic,
    map_values,
    surely_at_most,
    surely_equal,
)
from thunderlab.ops.definition import Defined
from thunderlab.ops.pooling import max_pool2d_forward

# With fewer multiply-adds, the call costs more than the arithmetic.
MIN_WORK = 1 << 16
# Elements of a result that repay an epilogue. A convolution's also saves the launch of a norm.
MIN_FOR_EPILOGUE: dict[Operator, int] = {
    ops.linear: 1 << 18,
    ops.matmul: 1 << 18,
    ops.convolution: 1 << 14,
}
_MAX_IN_ONE_CALL = 4
_NO_TIMING = "with deterministic algorithms, no timing may choose"

_JOBS: dict[Operator, type[Job]] = {
    ops.linear: MatmulJob,
    ops.matmul: MatmulJob,
    ops.attention: AttentionJob,
    ops.attention_forward: AttentionJob,
    ops.attention_backward: AttentionJob,
    ops.convolution: ConvolutionJob,
    ops.convolution_backward: ConvolutionJob,
    max_pool2d_forward: MaxPoolJob,
}


class _BuiltEpilogue(NamedTuple):
    source: str
    identity: str  # of the built code


@dataclass
class _Claim:
    """Nodes that one kernel replaces. It stands where `anchor` stood."""

    label: str
    anchor: Node
    nodes: Sequence[Node]
    views: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    run: Run
    reason: str
    jobs: Sequence[Job]
    library: ctypes.CDLL | None  # whose first run is validated; None for oneDNN and random draws
    is_tuned_by_call: bool = False
    epilogue: _BuiltEpilogue | None = None


class GemmExecutor(Executor):
    name = "gemm"
    description = "Runs matmuls, attention and convolutions on the CPU with autotuned kernels"

    def anticipate(self, node: Node) -> None:
        if _is_on_offer(node) and not is_deterministic():
            args = hinted(map_values(lambda value: value.type, node.args))
            may_grow = any(value.tensor_type.is_symbolic for value in node.inputs)
            if library := _library_for(node.op, args, may_grow):
                native.build_early(launching.source_of(library))

    def wants_channels_last(self, node: Node) -> bool:
        return _JOBS.get(node.op) is ConvolutionJob and _is_on_offer(node) and has_kernel(node)

    def claim(self, trace: Trace, context: Context) -> Trace:
        tests = (_is_on_offer, is_large_table_gradient, is_int8_matmul, bernoulli.is_large_draw)
        if not any(test(node) for node in trace.nodes for test in tests):
            return trace
        with Rewriter(trace, self.name) as rewriter:
            declined: dict[Node, str] = {}
            jobs = list(_find_jobs(trace, context, declined))
            claims = _make_claims(trace, context, jobs, declined)
            claims += _int8_claims(trace, context, declined)
            claims += _claims_of_draws(trace, context, declined)
            _replace(rewriter, claims)
            for node, reason in declined.items():
                rewriter.decisions.append(Decision(self.name, node.id, "declined", reason))
            return rewriter.finish()


@functools.lru_cache(maxsize=256)
def _library_for(op: Defined, args: tuple[Any, ...], may_grow: bool) -> str | None:
    """`args` hold types, and no symbols, so that asking adds no constraint."""
    with Builder() as builder:
        op(*(Value(arg) if type(arg) is TensorType else arg for arg in args))
    try:
        job = _job_for(builder.nodes[-1], Neighbours())
    except Unsuitable:
        return None
    return job.library if may_grow or job.work >= MIN_WORK else None


def _job_for(node: Node, around: Neighbours) -> Job:
    is_pointwise = node.op is ops.convolution and is_matmul(node)
    return (MatmulJob if is_pointwise else _JOBS[node.op])(node, around)


def _is_on_offer(node: Node) -> bool:
    return node.op in _JOBS and node.inputs[0].device.type == "cpu"


def _find_jobs(trace: Trace, context: Context, declined: dict[Node, str]) -> Iterator[Job]:
    around, jobs = Neighbours(trace, context.unfused), []
    for node in filter(_is_on_offer, trace.nodes):
        try:
            require(node.id not in context.unfused, "it was taken out of fusion")
            require(not context.is_deterministic, _NO_TIMING)
            is_empty = any(surely_equal(value.numel, 0) for value in node.inputs)
            require(not is_empty, "an operand is empty")
            job = _job_for(node, around)
            is_long = any(surely_at_most(limit + 1, size) for size, limit in job.limits)
            require(not is_long, "its window, rows or images are too large")
        except Unsuitable as refusal:
            declined[node] = str(refusal)
        else:
            jobs.append(job)
    large = {job for job in jobs if not surely_at_most(job.work + 1, MIN_WORK)}
    # Torch's convolution costs more to call than ours, if not enough to repay building a library.
    built = {job.library for job in large if isinstance(job, ConvolutionJob)}
    # So does its attention, which is small beside large weights when a model reads one token.
    weights = [math.prod(job.dimensions[2:]) for job in large if isinstance(job, MatmulJob)]
    if any(surely_at_most(MIN_WORK, size) for size in weights):
        built.add(AttentionJob.library)
    for job in jobs:
        if job in large or job.library in built:
            yield job
        else:
            declined[job.node] = "it is too small for any kernel to beat torch's call"


def _make_claims(
    trace: Trace, context: Context, jobs: Sequence[Job], declined: dict[Node, str]
) -> list[_Claim]:
    needed = {job.library for job in jobs}
    if any(map(is_large_table_gradient, trace.nodes)) and not context.is_deterministic:
        needed.add("matmul")
    built = launching.build(needed) if needed else {}
    libraries = {name: each for name, each in built.items() if isinstance(each, ctypes.CDLL)}
    claims: list[_Claim] = []
    own: dict[Node, Job] = {}
    for job in jobs:
        library, inputs = libraries.get(job.library), sources_of([job])
        if library is not None and (job.taken_in or _varies([job])):
            provider = Provider.OWN
        else:
            provider = _fastest(job, library)
        if provider is Provider.OWN:
            own[job.node] = job
        elif provider is Provider.ONEDNN and (onednn := job.onednn_kernel(inputs)) is not None:
            claims.append(_claim_of([job], provider, onednn, None))
        elif job.library in libraries:
            declined[job.node] = "its kernels measured no faster than torch's for this shape"
        else:
            declined[job.node] = f"its C kernel could not be built: {built[job.library]}"
    if "matmul" in libraries:
        matmuls = {node: job for node, job in own.items() if isinstance(job, MatmulJob)}
        for total in list(find_table_sums(trace, matmuls, context.unfused)):
            claims.append(_claim_of_table(total, libraries["matmul"]))
            for job in total.matmuls:
                del own[job.node]
    taken = [node for claim in claims for node in (*claim.nodes, *claim.views)]
    finder = EpilogueFinder(trace, context.unfused, [*taken, *_views_of(list(own.values()))])
    epilogues = _add_epilogues(finder, list(own.values()), libraries)
    for stages in find_chains(trace, list(own.values())):
        if (claim := _claim_of_chain(stages, epilogues, libraries)) is not None:
            claims.append(claim)
            for stage in stages:
                del own[stage.node]
    plain = [job for job in own.values() if isinstance(job, MatmulJob) and job not in epilogues]
    for job in own.values():
        if job in epilogues or not isinstance(job, MatmulJob):
            library = libraries[job.library]
            run = job.own_kernel(library, sources_of([job]))
            claims.append(_claim_of([job], Provider.OWN, run, library, epilogues.get(job)))
    for group in _sharing_an_input(trace, plain, claims):
        library = libraries[group[0].library]
        run = matmuls_kernel(group, library, sources_of(group))
        claims.append(_claim_of(group, Provider.OWN, run, library))
    return claims


def _fastest(job: Job, library: ctypes.CDLL | None) -> Provider:
    return tuning.fastest(job, library, [max(size, 1) for size in hints(job.dimensions)])


def _add_epilogues(
    finder: EpilogueFinder, jobs: Sequence[Job], libraries: dict[str, ctypes.CDLL]
) -> dict[Job, _BuiltEpilogue]:
    """A job with an epilogue runs the C kernel at every size, so that has to win at this one."""
    found = {
        job: epilogue
        for job in reversed(jobs)
        if job.matrix is not None
        and hint(job.node.output.numel) >= MIN_FOR_EPILOGUE[job.node.op]
        and (epilogue := finder.find(job.node, job.matrix)) is not None
        and (not _varies([job]) or _fastest(job, libraries[job.library]) is Provider.OWN)
    }
    sources = list(map(epilogue_writer.write, found.values()))
    built = {}
    for job, source, library in zip(found, sources, native.build_all(sources), strict=True):
        if isinstance(library, ctypes.CDLL):
            job.epilogue = found[job]
            built[job] = _BuiltEpilogue(source, native.identity_of(library))
            job.epilogue.address = native.FunctionAddress(library.epilogue)
    return built


def _int8_claims(trace: Trace, context: Context, declined: dict[Node, str]) -> Iterator[_Claim]:
    offered = set(filter(is_int8_matmul, trace.nodes))
    declined |= {n: "it was taken out of fusion" for n in offered if n.id in context.unfused}
    for nodes in int8.sharing_an_input(trace, offered - declined.keys()):
        library = launching.build(["int8"])["int8"]
        if not isinstance(library, ctypes.CDLL):
            declined |= dict.fromkeys(nodes, f"its C kernel could not be built: {library}")
            continue
        inputs = list(dict.fromkeys(value for node in nodes for value in node.inputs))
        run, outputs = int8.int8_kernel(nodes, library, inputs), [node.output for node in nodes]
        reason = "its kernel reads an int8 copy of the weight"
        yield _Claim(
            nodes[0].op.name, nodes[0], nodes, [], inputs, outputs, run, reason, (), library
        )


def _claims_of_draws(trace: Trace, context: Context, declined: dict[Node, str]) -> Iterator[_Claim]:
    for draw in bernoulli.find_draws(trace, context.unfused):
        first, mask = draw.nodes[0], draw.nodes[-1].output
        library = launching.build(["bernoulli"])["bernoulli"]
        if not isinstance(library, ctypes.CDLL):
            declined[first] = f"its C kernel could not be built: {library}"
        elif not bernoulli.draws_as_torch(library):
            declined[first] = "its C kernel draws other numbers than this build of torch"
        else:
            run, nodes, inputs = bernoulli.draw_kernel(draw, library), draw.nodes, draw.inputs
            reason = "its kernel draws torch's own numbers, a vector at a time"
            yield _Claim(
                "bernoulli", first, nodes, draw.template, inputs, [mask], run, reason, (), None
            )


def _varies(jobs: Sequence[Job]) -> bool:
    return any(is_symbolic(size) for job in jobs for size in job.dimensions)


def _claim_of(
    jobs: Sequence[Job],
    provider: Provider,
    run: Run,
    library: ctypes.CDLL | None,
    epilogue: _BuiltEpilogue | None = None,
) -> _Claim:
    nodes = [node for job in jobs for node in job.nodes]
    outputs = [output for job in jobs for output in job.outputs]
    reason = f"{provider.value} measured fastest for this shape"
    is_timed = not any(job.taken_in for job in jobs)
    if not is_timed:
        reason = "its kernel copies the keys and values to the longer cache as it reads them"
    if by_call := is_timed and library is not None and epilogue is None and _varies(jobs):
        reason = "each call runs the kernel that measured fastest for its sizes"
    if len(jobs) > 1:
        reason += f"; one call runs {len(jobs)} matmuls of the same input"
    if epilogue is not None:
        reason += "; its epilogue runs the pointwise operations on its result"
    label, views, inputs = nodes[0].op.name, _views_of(jobs), sources_of(jobs)
    anchor = nodes[0 if epilogue is None else -1]
    return _Claim(
        label, anchor, nodes, views, inputs, outputs, run, reason, jobs, library, by_call, epilogue
    )


def _claim_of_chain(
    stages: Sequence[ConvolutionJob],
    epilogues: dict[Job, _BuiltEpilogue],
    libraries: dict[str, ctypes.CDLL],
) -> _Claim | None:
    job = ChainJob(stages, libraries)
    library = launching.build([job.library])[job.library]
    if not isinstance(library, ctypes.CDLL):
        return None
    built = [epilogues[stage] for stage in stages if stage in epilogues]
    identities = [native.identity_of(libraries[stage.library]) for stage in stages]
    identities += [each.identity for each in built]
    called = _BuiltEpilogue("\n".join(each.source for each in built), "".join(identities))
    inputs, nodes, views = sources_of([job]), job.nodes, _views_of([job])
    run, label = job.own_kernel(library, inputs), job.node.op.name
    reason = f"one kernel runs {len(stages)} convolutions on a band of rows at a time, in the cache"
    return _Claim(
        label,
        nodes[-1],
        nodes,
        views,
        inputs,
        job.outputs,
        run,
        reason,
        [job],
        library,
        False,
        called,
    )


def _claim_of_table(total: TableSum, library: ctypes.CDLL) -> _Claim:
    reason = "one reused table receives every term of an embedding's gradient"
    views, run = _views_of(total.matmuls), table_kernel(total, library)
    label, last, jobs = ops.embedding_backward.name, total.last, total.matmuls
    return _Claim(
        label, last, total.nodes, views, total.inputs, last.outputs, run, reason, jobs, library
    )


def _views_of(jobs: Sequence[Job]) -> list[Node]:
    return [view for job in jobs for each in job.all_operands for view in each.views]


def _sharing_an_input(
    trace: Trace, jobs: Sequence[MatmulJob], others: Sequence[_Claim]
) -> list[list[MatmulJob]]:
    """Runs of matmuls that can all be computed where the first one stands."""
    position = {node: index for index, node in enumerate(trace.nodes)}
    position |= {node: position[claim.anchor] for claim in others for node in claim.nodes}
    effects = effects_up_to(trace)

    def can_join(group: Sequence[MatmulJob], job: MatmulJob) -> bool:
        start = position[group[0].node]
        producers = [source.producer for source in sources_of([job])]
        return (
            len(group) < _MAX_IN_ONE_CALL
            and job.shares_input_with(group[0])
            and effects[group[0].node] == effects[job.node]
            and all(
                producer is None or position.get(producer, -1) < start for producer in producers
            )
        )

    groups: list[list[MatmulJob]] = []
    for job in jobs:
        if groups and can_join(groups[-1], job):
            groups[-1].append(job)
        else:
            groups.append([job])
    return groups


def _signature(region: Trace) -> str:
    """Equal for the regions of equal layers, and for the steps of a loop over slices."""
    values = [*region.inputs, *(value for node in region.nodes for value in node.outputs)]
    names = {value: (number, value.type) for number, value in enumerate(values)}
    calls = []
    for node in region.nodes:
        args = (*node.args[:2], node.args[4]) if node.op is ops.slice else node.args
        calls.append((node.op.name, map_values(names.get, args)))
    return repr((calls, map_values(names.get, region.outputs)))


def _run_of(claim: _Claim, kernel: Kernel) -> Run:
    run, region = claim.run, kernel.region
    if claim.library is not None:
        identity = native.identity_of(claim.library) + _signature(region)
        if claim.epilogue is not None:
            identity += claim.epilogue.identity
        run = validated(prebuilt(region, run, CountedReference(region), identity), kernel)
        if claim.is_tuned_by_call:
            run = dispatching.by_size(run, claim.jobs, claim.library, region, MIN_WORK)
    if is_int8_matmul(claim.anchor):  # It is not timed, and reads layouts from its tensors.
        return run
    return dispatching.guarded(run, claim.jobs, region)


def _replace(rewriter: Rewriter, claims: Sequence[_Claim]) -> None:
    trace = rewriter.trace
    by_anchor = {claim.anchor: claim for claim in claims}
    claimed = {node for claim in claims for node in claim.nodes}
    position = {node: index for index, node in enumerate(trace.nodes)}
    numbers, suffix = itertools.count(), "_backward" if trace.name == "backward" else ""
    for node in trace.nodes:
        if node not in claimed:
            rewriter.keep(node)
        elif (claim := by_anchor.get(node)) is not None:
            name = f"gemm_{claim.label}_{next(numbers)}{suffix}"
            views = [view for view in claim.views if view.output not in claim.inputs]
            inner = sorted({*views, *claim.nodes}, key=position.__getitem__)
            region = Trace(name, tuple(claim.inputs), tuple(inner), tuple(claim.outputs))
            source = claim.epilogue.source if claim.epilogue else ""
            sources = {"c": source} if source else {}
            kernel = Kernel(name, claim.run, executor="gemm", region=region, sources=sources)
            kernel.run = _run_of(claim, kernel)
            with rewriter.replacing(claim.nodes, claim.reason):
                types = [output.type for output in claim.outputs]
                results = emit(kernel, [rewriter.lookup(value) for value in claim.inputs], types)
            for output, result in zip(claim.outputs, results, strict=True):
                rewriter.bind(output, result)
            for each in claim.nodes:
                rewriter.decisions.append(Decision("gemm", each.id, "claimed", claim.reason))
