"""Finds the first NaN, or the first drift from eager and the kernel or pass that causes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from thunderlab.executors.kernel.comparison import Mismatch, RegionCheck
from thunderlab.ir import Kernel, Kind, Node, Trace, Value
from thunderlab.ir.interpreter import Observer, results_of, run_trace
from thunderlab.report import schema
from thunderlab.report.document.catalog import Catalog
from thunderlab.report.document.wording import counted
from thunderlab.report.profile.flaws import Culprit, flaw_of, flawed_input, follow_flaws, place_of
from thunderlab.report.profile.near_ties import TieFollower, TieRecorder, is_discontinuous
from thunderlab.report.profile.numerics import MORE_EXACT, NearTie, Widened, judge, judge_replay
from thunderlab.report.profile.profiling_run import (
    ProfilingRun,
    Progress,
    has_custom_backward,
    precision_of,
)
from thunderlab.util.closeness import Comparison, compare
from thunderlab.util.trees import tensors_in

_PRIMITIVES = (Kind.POINTWISE, Kind.REDUCTION, Kind.VIEW, Kind.MOVEMENT, Kind.FACTORY)


class _Found(Exception):
    def __init__(self, culprit: Culprit) -> None:
        self.culprit = culprit


class _KernelChecker(Observer):
    """Compares each kernel with its region run by torch, on the very same arguments."""

    def __init__(self, total: int, progress: Progress) -> None:
        self.total, self.progress = total, progress
        self.checked = self.stepped = 0
        # The first kernel that differs only by skipping a rounding, which is no fault.
        self.more_exact: Culprit | None = None

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.stepped += 1
        kernel = node.op
        if not isinstance(kernel, Kernel) or kernel.effect:
            return kernel.run(*args, **kwargs)
        self.progress("Checking kernels", min(self.stepped / self.total, 1.0))
        region = kernel.region
        precision = precision_of(region)
        expected = _numbered(run_trace(region, args, Observer()))
        returned = kernel.run(*args, **kwargs)
        wide = Widened(precision)
        verdicts = judge(
            _numbered(results_of(node, returned)),
            expected,
            precision,
            lambda: _numbered(run_trace(region, wide.inputs(args), wide)),
        )
        self.checked += 1
        if not all(verdicts.values()) and _breaks_a_tie(region, args, results_of(node, returned)):
            return returned
        for position, verdict in verdicts.items():
            if not verdict.matches and (output := region.outputs[int(position)]) is not None:
                culprit = Culprit(node, self.phase, verdict.description, output.producer)
                if MORE_EXACT not in verdict.description:
                    raise _Found(culprit)
                self.more_exact = self.more_exact or culprit
        return returned


def _breaks_a_tie(region: Trace, args: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether interval arithmetic allows the results of a kernel that holds a comparison."""
    if not any(map(is_discontinuous, region.nodes)) or any(
        n.op.kind not in _PRIMITIVES for n in region.nodes
    ):
        return False
    try:
        RegionCheck(region, args).in_full(results, run_trace(region, args, Observer()))
    except Mismatch:
        return False
    return True


def _numbered(items: Sequence[Any]) -> dict[str, torch.Tensor]:
    return {str(at): item for at, item in enumerate(items) if isinstance(item, torch.Tensor)}


def _first_wrong(verdicts: dict[str, Comparison]) -> tuple[str, Comparison] | None:
    return next(((name, each) for name, each in verdicts.items() if not each.matches), None)


class _Recorder(Observer):
    def __init__(self) -> None:
        self.results: dict[int, Sequence[Any]] = {}

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        returned = node.op.run(*args, **kwargs)
        self.results[node.id] = results_of(node, returned)
        return returned


class _Diagnostician:
    def __init__(
        self,
        profiling_run: ProfilingRun,
        catalog: Catalog,
        positions: dict[Trace, int],
        progress: Progress,
    ) -> None:
        self.profiling_run, self.catalog = profiling_run, catalog
        self.positions, self.progress = positions, progress
        self.forward, self.backward = (
            profiling_run.program.forward_stages,
            profiling_run.backward_stages,
        )
        self._cotangents: dict[Value, torch.Tensor] = {}

    def run(self) -> schema.Diagnosis:
        profiling_run = self.profiling_run
        self.progress("Replaying", 0.0)
        finals = [stages[-1] for stages in (self.forward, self.backward) if stages]
        total = sum(node.op.kind is not Kind.FREE for trace in finals for node in trace.nodes)
        checker = _KernelChecker(total, self.progress)
        profiling_run.reset()
        try:
            profiling_run.stepwise(checker)
        except _Found as found:
            return self._blame_kernel(found.culprit)
        profiling_run.reset()
        expected = profiling_run.named(*profiling_run.eager(Observer()))
        profiling_run.reset()
        actual = profiling_run.named(*profiling_run.compiled())
        verdicts = judge_replay(profiling_run, actual, expected)
        if wrong := _first_wrong(verdicts):
            if checker.more_exact is not None:
                return self._blame_kernel(checker.more_exact)
            return self._blame_stage(*wrong)
        flawed = [name for name, tensor in actual.items() if flaw_of(tensor)]
        del actual, expected
        if flawed:
            return self._blame_program(flawed[0])
        message = (
            "No NaN, infinity or drift: the results match eager, and no fault was found in "
            f"{counted(checker.checked, 'kernel')}."
        )
        target: schema.Target = {}
        if ties := [(name, each) for name, each in verdicts.items() if isinstance(each, NearTie)]:
            name, tie = ties[0]
            target = self.catalog.target(tie.node)
            message = (
                f"Nothing is at fault. The {name} {tie.description}. Eager gives the same results "
                "once it breaks those ties the same way."
            )
        if has_custom_backward(profiling_run.program):
            message += " The backward pass was not checked, as it would call your own code."
        return {"problem": "none", "message": message, "target": target}

    def _about(self, culprit: Culprit, message: str) -> schema.Diagnosis:
        return {
            "problem": "nonfinite"
            if "NaN" in culprit.what or "infinit" in culprit.what
            else "drift",
            "message": message,
            "target": {
                **self.catalog.target(culprit.part or culprit.node),
                "node": culprit.node.id,
            },
            "phase": culprit.phase,
        }

    def _blame_kernel(self, culprit: Culprit) -> schema.Diagnosis:
        kernel = culprit.node.op
        assert isinstance(kernel, Kernel)
        charge = "rounds less than eager" if MORE_EXACT in culprit.what else "is at fault"
        place = place_of(culprit.part or culprit.node, culprit.phase)
        diagnosis = self._about(
            culprit,
            f"The {kernel.executor} executor {charge}. On the same inputs, {kernel.name} differs "
            f"from torch at {place}: {culprit.what}.",
        )
        diagnosis["executor"] = kernel.executor
        for stage in self.forward if culprit.phase == "forward" else self.backward:
            if any(node.id == culprit.node.id for node in stage.nodes):
                diagnosis["stage"] = self.positions[stage]
                break
        return diagnosis

    def _blame_program(self, result: str) -> schema.Diagnosis:
        """Eager has the same flaw, so look for it among the operations that the user wrote."""
        self.progress("Looking for the first NaN", 0.5)
        profiling_run = self.profiling_run
        flaws = follow_flaws(profiling_run, in_gradients=result.startswith("gradient"))
        cause = flaws.cause or flaws.first
        if cause is not None:
            place = place_of(cause.node, cause.phase)
            message = f"The first {cause.what} comes from {place}, and reaches the {result}."
            diagnosis = self._about(cause, f"{message} Eager does the same.")
            return self._with_listed_node(diagnosis, cause.node)
        if (found := flawed_input(profiling_run)) is not None:
            value, _, reader = found
            name, place = value.name or profiling_run.names[value], place_of(reader.node, "forward")
            message = f"The input {name} already holds {reader.what}. It is first read by {place}."
            return self._about(reader, message)
        message = f"The {result} holds an infinity or NaN that the program spells out, as in eager."
        return {"problem": "nonfinite", "message": message, "target": {}}

    def _with_listed_node(self, diagnosis: schema.Diagnosis, node: Node) -> schema.Diagnosis:
        """Point at the forward node, if `node` is in no stage of this program."""
        stages = (*self.forward, *self.backward)
        if not any(other.id == node.id for stage in stages for other in stage.nodes):
            del diagnosis["target"]["node"]
        return diagnosis

    def _cotangent(self, value: Value) -> torch.Tensor:
        if value not in self._cotangents:
            self._cotangents[value] = self.profiling_run.cotangent(value)
        return self._cotangents[value]

    def _run_stage(self, stage: Trace, observer: Observer) -> dict[str, torch.Tensor]:
        """Its outputs, written inputs and gradients, for cotangents that all stages share."""
        profiling_run, program = self.profiling_run, self.profiling_run.program
        profiling_run.reset()
        inputs = profiling_run.detached_inputs()
        count = program.output_count
        if stage in self.backward:
            # The stage right after the split saves what the joint trace computes, to the last bit.
            split = self.forward[self.forward.index(self._joints()[-1]) + 1]
            returned = run_trace(split, inputs, Observer())
            arguments = program.backward_arguments(stage, returned, self._cotangent)
            gradients = run_trace(stage, arguments, observer)
        else:
            seeds = [self._cotangent(value) for value in stage.inputs[len(inputs) :]]
            returned = profiling_run.run_stage(stage, observer, seeds)
            gradients = returned[count:] if seeds else []
        results = profiling_run.named(returned[:count], ())
        if profiling_run.changes_state:  # an output may be a view of what `reset` will overwrite
            results = {name: tensor.clone() for name, tensor in results.items()}
        return results | {f"gradient {at}": each for at, each in _numbered(gradients).items()}

    def _joints(self) -> list[Trace]:
        return [stage for stage in self.forward if len(stage.inputs) > len(self.forward[0].inputs)]

    def _stage_pairs(self) -> Iterator[tuple[Trace, Trace]]:
        """Each stage that changed something, with the one whose results it must keep."""
        forward = self.forward
        if has_custom_backward(self.profiling_run.program):
            forward = [s for s in forward if len(s.inputs) == len(forward[0].inputs)]
        yield from pairwise(forward)
        if self.backward:
            yield self._joints()[-1], self.backward[0]
            # Pruning drops absent cotangents, and so changes the gradients on purpose.
            yield from pairwise(self.backward[1:])

    def _blame_stage(self, result: str, verdict: Comparison) -> schema.Diagnosis:
        pairs = [
            (a, b) for a, b in self._stage_pairs() if (a.nodes, a.outputs) != (b.nodes, b.outputs)
        ]
        symptom = f"The {result} differs from eager: {verdict.description}."
        for number, (before, after) in enumerate(pairs):
            self.progress("Checking stages", number / len(pairs))
            if self._changes_results(before, after):
                culprit = self._first_changed_node(before, after)
                message = f"{symptom} The stage {after.stage!r} is at fault"
                diagnosis: schema.Diagnosis = {
                    "problem": "drift",
                    "message": f"{message}.",
                    "target": {},
                }
                if culprit is not None:
                    place = place_of(culprit.node, culprit.phase)
                    diagnosis = self._about(culprit, f"{message}: it first changes {place}.")
                diagnosis["stage"] = self.positions[after]
                return diagnosis
        joint = next(iter(self._joints()), None)
        if joint is not None and result.startswith("gradient"):
            message = (
                f"{symptom} Every later stage keeps the gradients of {joint.stage!r}, "
                "so a gradient rule is at fault, or rounding adds up."
            )
            return {
                "problem": "drift",
                "message": message,
                "target": {},
                "phase": "backward",
                "stage": self.positions[joint],
            }
        message = f"{symptom} No single kernel or stage is at fault: their rounding adds up."
        return {"problem": "drift", "message": message, "target": {}}

    def _changes_results(self, before: Trace, after: Trace) -> bool:
        actual = self._run_stage(after, recorder := TieRecorder())
        expected = self._run_stage(before, TieFollower(recorder, self.profiling_run.precision))
        shared = [name for name in expected if name in actual]
        wide = Widened(self.profiling_run.precision)
        verdicts = judge(
            {name: actual[name] for name in shared},
            {name: expected[name] for name in shared},
            self.profiling_run.precision,
            lambda: self._run_stage(before, wide),
        )
        return _first_wrong(verdicts) is not None

    def _first_changed_node(self, before: Trace, after: Trace) -> Culprit | None:
        old, new = _Recorder(), _Recorder()
        self._run_stage(before, old)
        self._run_stage(after, new)
        replaced = {e.added[-1]: e.removed[-1] for e in after.edits if e.added and e.removed}
        for node in after.nodes:
            expected = old.results.get(replaced.get(node.id, node.id))
            if expected is None or isinstance(node.op, Kernel):
                continue
            actual = tensors_in(new.results[node.id])
            expected = tensors_in(expected)
            if [t.shape for t in actual] != [t.shape for t in expected]:
                continue
            verdict = compare(actual, expected, precision=self.profiling_run.precision)
            if not verdict.matches:
                is_gradient = any(origin.forward_node for origin in node.origins)
                return Culprit(node, "backward" if is_gradient else "forward", verdict.description)
        return None


def diagnose(
    profiling_run: ProfilingRun, catalog: Catalog, positions: dict[Trace, int], progress: Progress
) -> schema.Diagnosis:
    """`positions` says where in the report each stage is listed."""
    return _Diagnostician(profiling_run, catalog, positions, progress).run()
