"""Checks thunderlab against eager on a GPU and times it, within ten minutes from cold caches.

The most valuable cases come first, then the GPU tests, and last the same cases beside
torch.compile, whose builds are slow. Each result is written as it comes. A case that crashes or
hangs costs only itself, as another process takes over.

Needs Triton, transformers, pytest and a GPU with 40 GB. A time is wall time for one step in a run
of steps, so it is the larger of the host's and the device's.
"""

import argparse
import functools
import gc
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from gpu_cases import CASES, Sizes, Step

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import thunderlab  # noqa: E402
from thunderlab.util.closeness import compare  # noqa: E402

ROUNDS, ROUND_SECONDS = 7, 0.04
WARM_UP_STEPS = 8  # By then each system has compiled for good, and replays its graphs.
CASE_SECONDS = 120
TESTS_SHARE = 0.5  # of the time that is left for the tests and torch.compile


def jit(**options: Any) -> Callable[[Any], Any]:
    return functools.partial(thunderlab.jit, fallback=False, **options)


SYSTEMS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda function: function,
    "thunderlab": jit(),
    "thunderlab+graphs": jit(executors=["default", "cudagraphs"]),
    "compile": torch.compile,
    "compile+graphs": functools.partial(torch.compile, mode="reduce-overhead"),
    **{name: jit(transforms=[name]) for name in ("fp8", "recompute", "autocast", "int8")},
}
OURS, RIVALS = ["thunderlab", "thunderlab+graphs"], ["compile", "compile+graphs"]
TRANSFORMS = {
    "transforms": ["thunderlab", "fp8", "recompute"],
    "autocast": ["thunderlab", "autocast", "int8"],
}
# `torch.compile(model).generate` would compile nothing.
WITHOUT_RIVALS = {*TRANSFORMS, "generate", "generate_static", "one_rank"}


def seconds_per_step(step: Step, count: int, device: str) -> float:
    synchronize = getattr(torch, device).synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(count):
        torch.compiler.cudagraph_mark_step_begin()
        step()
    synchronize()
    return (time.perf_counter() - started) / count


def measure(case: str, systems: list[str], sizes: Sizes, report: Path | None) -> dict[str, Any]:
    """Each system starts from one seed, and is compared with eager after as many steps."""
    steps, counts, found, compiled, expected = {}, {}, {}, {}, None
    for name in systems:

        def compile(function: Any, name: str = name) -> Any:
            compiled[name] = SYSTEMS[name](function)
            return compiled[name]

        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            step = steps[name] = CASES[case](sizes, compile)
            first = seconds_per_step(step, 1, sizes.device)
            seconds_per_step(step, WARM_UP_STEPS, sizes.device)
        torch.compiler.cudagraph_mark_step_begin()
        result = step()
        expected = result if name == "eager" else expected
        close = compare(result, expected, precision=torch.bfloat16)
        del result
        complaints = [str(each.message) for each in warned if "thunderlab " in str(each.message)]
        found[name] = {"first_step": first, "difference": close.description, "matches": bool(close)}
        found[name]["warnings"] = complaints
        counts[name] = max(1, round(ROUND_SECONDS / seconds_per_step(step, 2, sizes.device)))
    samples: dict[str, list[float]] = {name: [] for name in systems}
    for turn in range(ROUNDS):
        for name in systems[:: 1 if turn % 2 else -1]:
            samples[name].append(seconds_per_step(steps[name], counts[name], sizes.device))
    for name in systems:
        found[name]["step"] = statistics.median(samples[name])
    if report is not None:
        view = thunderlab.explore(compiled["thunderlab"])
        view.measure()
        view.save(report)
    return found


def serve(connection: Connection) -> None:
    """Measures what it is sent, until a case fails: after a CUDA error, no other would work."""
    try:
        while True:
            connection.send({"systems": measure(*connection.recv())})
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    except Exception:
        connection.send({"failure": traceback.format_exc()})


class Worker:
    """A process that is started when it is needed, and again after any failure."""

    def __init__(self) -> None:
        self._process: Any = None

    def measure(self, seconds: float, *request: Any) -> dict[str, Any]:
        if self._process is None:
            self._connection, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context("spawn")
            self._process = context.Process(target=serve, args=(theirs,))
            self._process.start()
            theirs.close()
        try:
            self._connection.send(request)
            has_answered = self._connection.poll(seconds)
            result = self._connection.recv() if has_answered else {"out_of_time": seconds}
        except (EOFError, ConnectionError):
            result = {"failure": "its process died"}
        if "systems" not in result:
            self.stop()
        return result  # type: ignore[no-any-return]

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def run_tests(seconds: float, log: Path) -> dict[str, Any]:
    """The log has a line for each test, so one that is cut short still shows what had passed."""
    names = "on_a_gpu", "triton_updates", "cudagraphs", "triton_sizes", "triton", "gathered_checks"
    files = [f"tests/gpu/test_{name}.py" for name in (*names, "aligned_products", "annotation")]
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-k", "not cpu", *files]
    with log.open("w") as output:
        try:
            finished = subprocess.run(command, cwd=ROOT, stdout=output, timeout=seconds)
        except subprocess.TimeoutExpired:
            finished = None
    text = log.read_text()
    counts = {"passed": text.count(" PASSED "), "failed": text.count(" FAILED ")}
    if counts["failed"] or (finished is not None and finished.returncode):
        return counts | {"failure": f"see {log}"}
    return counts if finished is not None else counts | {"out_of_time": seconds}


def describe(result: dict[str, Any]) -> list[str]:
    lines = [result["case"] + (f": {result['passed']} passed" if "passed" in result else "")]
    if "failure" in result:
        lines.append(f"  FAILED: {result['failure']}")
    if "out_of_time" in result:
        lines.append(f"  not finished in {result['out_of_time']:.0f} s")
    for name, each in result.get("systems", {}).items():
        speedup = result["systems"]["eager"]["step"] / each["step"]
        times = f"{each['step'] * 1e3:9.3f} ms {speedup:6.2f}x  first {each['first_step']:5.1f} s"
        verdict = "" if each["matches"] else f"  differs from eager: {each['difference']}"
        lines += [f"  {name:18}{times}{verdict}", *(f"    {text}" for text in each["warnings"])]
    return lines


def is_bad(result: dict[str, Any]) -> bool:
    return "failure" in result or any(s["warnings"] for s in result.get("systems", {}).values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), help="a folder")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; `--device cpu --small` tries the script out")

    deadline = time.monotonic() + options.minutes * 60 - 15  # Starting and stopping take the rest.
    sizes = (Sizes.small if options.small else Sizes)(options.device)
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    machine = {"device": device, "torch": torch.__version__, "small": options.small}
    print(f"{device}, torch {torch.__version__}")
    options.output.mkdir(parents=True, exist_ok=True)
    cases, worker, results, left_out = options.cases or list(CASES), Worker(), [], []

    def note(case: str, result: dict[str, Any]) -> None:
        results.append(result := {"case": case, **machine, **result})
        with (options.output / "results.jsonl").open("a") as file:
            print(json.dumps(result), file=file)
        print(*describe(result), sep="\n", flush=True)

    def run(case: str, systems: list[str], label: str, report: Path | None = None) -> None:
        if (seconds := min(deadline - time.monotonic(), CASE_SECONDS)) <= 0:
            left_out.append(label)
        else:
            note(label, worker.measure(seconds, case, ["eager", *systems], sizes, report))

    try:
        for case in cases:
            run(case, TRANSFORMS.get(case, OURS), case)
            if case == cases[0]:  # Apart, so that a fault in the viewer loses no timing.
                run(case, ["thunderlab"], f"{case}, as report.html", options.output / "report.html")
        if not options.no_tests and (left := deadline - time.monotonic()) > 0:
            worker.stop()  # The tests need its memory.
            share = 1 if options.no_compile else TESTS_SHARE
            note("tests", run_tests(left * share, options.output / "tests.log"))
        elif not options.no_tests:
            left_out.append("tests")
        for case in () if options.no_compile else cases:
            if case not in WITHOUT_RIVALS:
                run(case, OURS + RIVALS, f"{case}, beside torch.compile")
    finally:
        worker.stop()
    if left_out:
        print(f"No time was left for: {'; '.join(left_out)}")
    return int(any(map(is_bad, results)))


if __name__ == "__main__":
    sys.exit(main())
