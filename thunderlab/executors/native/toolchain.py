"""Builds C source into loaded libraries, with the system's compiler."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import sys
import time
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thunderlab.executors.native import cache, contention, threads
from thunderlab.executors.native.compiler_runs import CompilerRun, cores, early
from thunderlab.util import dependencies, phases, progress
from thunderlab.util.interrupts import pass_on_interrupt

# For all C: fused kernels, gemm's, the user's, and exported scripts.
C_FLAGS = (
    "-O3", "-shared", "-fPIC", "-pipe", "-pthread", "-fopenmp-simd", "-fwrapv",
    "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math",
    "-ffp-contract=off",  # a * b + c rounds twice, as in eager: x * s - max(x * s) must reach zero
    "-fno-unroll-loops",  # clang would unroll a short loop before it could vectorise it
    # Vectorising straight-line code, gcc 12 takes a true comparison for -1 when it reduces several.
    "-fno-tree-slp-vectorize",
)  # fmt: skip
_TIME_LIMIT = 60.0  # seconds for one file, on a machine that is not overloaded
_MAX_OVERLOAD = 10.0
_SECONDS_BETWEEN_POLLS = 0.004
_X86_TUNINGS = (("-march=native", "-mprefer-vector-width=512"), ("-march=native",), ())
_OTHER_TUNINGS = (("-mcpu=native",), ())
_CPU_FIELDS = ("model name", "flags", "Features", "CPU implementer", "CPU part", "cpu", "isa")
_KILLED = re.compile(r"\b(Killed|Terminated)\b")  # as gcc and clang report it of their own children
_PROBE = contention.SOURCE  # It shows that a compiler works, and all that it builds will need it.

_loaded: dict[str, ctypes.CDLL] = {}
_records: dict[ctypes.CDLL, tuple[str, str]] = {}  # Each one's key and identity.
_asked_early: set[tuple[str, str]] = set()


class BuildError(Exception):
    """C source could not be built or loaded. The message says why."""


class _Killed(BuildError):
    """The compiler was ended from outside, or at its time limit: the source is not at fault."""


@dataclass
class _Compiler:
    command: tuple[str, ...]
    key: str
    hang: _Killed | None = None  # Once it has hung, it is not started again.
    has_warned: bool = False


@functools.cache
def _cpu_description() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        # With no list of features to go by, share kernels with no other machine.
        return f"{platform.machine()} {platform.node()}"
    return "\n".join(sorted({line for line in lines if line.split(":")[0].strip() in _CPU_FIELDS}))


def _compiler() -> _Compiler | str:
    return _find_compiler(os.environ.get("CC", "").strip(), os.environ.get("PATH"))


@functools.cache
def _find_compiler(chosen: str, path: str | None) -> _Compiler | str:
    """The first compiler that builds a library which loads, or else what is wrong."""
    if os.name != "posix" or ctypes.sizeof(ctypes.c_long) != 8:
        return "C kernels need a 64-bit Unix, such as Linux or macOS"
    try:
        candidates = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        return f"CC={chosen!r} is not a command: {error}"
    problem = "no C compiler was found; install gcc or clang, or name one in CC"
    if chosen:
        problem = f"the C compiler that CC names, {chosen!r}, was not found"
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    for name, *options in candidates:
        program = shutil.which(name, path=path)
        if program is None:
            continue
        status = os.stat(program)
        identity = f"{os.path.realpath(program)} {status.st_size} {status.st_mtime_ns}"
        tunings: Sequence[tuple[str, ...]] = _X86_TUNINGS if is_x86 else _OTHER_TUNINGS
        if any(option.startswith(("-march=", "-mcpu=")) for option in options):
            tunings = ((),)
        for tuning in tunings:
            command = (os.path.abspath(program), *C_FLAGS, *tuning, *options)
            key = cache.digest(identity, *command, sys.platform, _cpu_description())
            compiler = _Compiler(command, key)
            (result,) = _build_with(compiler, [_PROBE])
            if not isinstance(result, BuildError):
                return compiler
            problem = f"the C compiler {program} does not work: {result}"
            if isinstance(result, _Killed):
                return problem
    return problem


def unavailable_reason() -> str | None:
    """Why no C can be built here, in words for the user."""
    compiler = _compiler()
    return compiler if isinstance(compiler, str) else None


def machine_key() -> str:
    """Names this CPU and compiler, for caching what was measured on them."""
    compiler = _compiler()
    return cache.digest(_cpu_description()) if isinstance(compiler, str) else compiler.key


def build(source: str) -> ctypes.CDLL:
    """The library that `source` builds to. Raises `BuildError`."""
    (result,) = build_all([source])
    if isinstance(result, BuildError):
        raise result
    return result


@phases.compiling()
def build_all(sources: Sequence[str]) -> list[ctypes.CDLL | BuildError]:
    """A library or an error for each source. Those not yet cached are built in parallel."""
    compiler = _compiler()
    if isinstance(compiler, str):
        return [BuildError(compiler) for _ in sources]
    results = _build_with(compiler, sources)
    if any(isinstance(each, BuildError) for each in results):
        dependencies.forbid_storing()
    killed = next((each for each in results if isinstance(each, _Killed)), None)
    if killed is not None and not compiler.has_warned:
        compiler.has_warned = True
        message = f"thunderlab could not build a kernel with {compiler.command[0]}: {killed}."
        warnings.warn(f"{message} Torch runs what is not built.", RuntimeWarning, stacklevel=2)
    return results


def build_early(source: str) -> None:
    """Have the compiler start on a source that `build_all` will probably be asked for."""
    try:
        compiler = _compiler()
        if isinstance(compiler, str) or compiler.hang is not None:
            return
        if (compiler.key, source) not in _asked_early:
            _asked_early.add((compiler.key, source))
            key = cache.digest(compiler.key, source)
            if key not in _loaded and not _load_cached(key):
                early.add(compiler.command, key, source)
    except (ValueError, Warning) as error:  # The build that needs it raises this again.
        pass_on_interrupt(error)
    early.start_more()


def finish_early_builds() -> None:
    """Before a timing, which a running compiler would disturb."""
    if sources := [source for key in early.started() if (source := early.sources.get(key))]:
        build_all(sources)


@atexit.register
def _end_early_builds() -> None:
    """Nothing came to need them. Those that are done are kept for the next process."""
    for key in early.started():
        if (run := early.take(key)) is not None:
            with contextlib.suppress(OSError):
                if run.process.poll() == 0:
                    cache.write(f"native/{key}.so", run.stem.with_suffix(".so").read_bytes())
            run.discard()


def identity_of(library: ctypes.CDLL) -> str:
    """A digest of a built library's bytes, for caching what was found out about it."""
    return _records[library][1]


def record_of(library: ctypes.CDLL) -> tuple[str, str]:
    """The arguments with which `load_again` finds it in another process."""
    return _records[library]


def load_again(key: str, identity: str) -> ctypes.CDLL:
    if not (key in _loaded or _load_cached(key)) or identity_of(_loaded[key]) != identity:
        raise BuildError("the library is no longer in the cache")
    return _loaded[key]


def library_of(function: Any) -> ctypes.CDLL | None:
    """The built library that a C function is in. Each has a class of its own for them."""
    return next((each for each in list(_records) if type(function) is each._FuncPtr), None)


class FunctionAddress(int):
    """For a table that C reads. Unlike a plain int, it is looked up again when it is unpickled."""

    function: Any

    def __new__(cls, function: Any) -> FunctionAddress:
        address = super().__new__(cls, ctypes.cast(function, ctypes.c_void_p).value or 0)
        address.function = function
        return address

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionAddress, (self.function,)


def _build_with(compiler: _Compiler, sources: Sequence[str]) -> list[ctypes.CDLL | BuildError]:
    keys = [cache.digest(compiler.key, source) for source in sources]
    missing = {
        key: source
        for key, source in dict(zip(keys, sources, strict=True)).items()
        if key not in _loaded and not _load_cached(key)
    }
    problems: dict[str, BuildError] = {}
    if missing:
        try:
            problems = _compile_all(compiler, missing)
        except OSError as error:
            pass_on_interrupt(error)  # An alarm's TimeoutError is one.
            problems = dict.fromkeys(missing, BuildError(str(error)))
    return [_loaded.get(key) or problems[key] for key in keys]


def _load(key: str, path: Path, content: bytes) -> None:
    library = ctypes.CDLL(str(path))
    _records[library] = key, cache.digest(key, hashlib.sha256(content).hexdigest())
    threads.connect(library)
    _loaded.setdefault(key, library)


def _load_cached(key: str) -> bool:
    name = f"native/{key}.so"
    # Loading a damaged library can crash the process, so its checksum is read first.
    with contextlib.suppress(OSError), cache.private_path(name) as path:
        if (content := cache.read_at(path, name)) is not None:
            _load(key, path, content)
    return key in _loaded


def time_limit() -> float:
    """The seconds that a compiler gets for one file."""
    if not (chosen := os.environ.get("THUNDERLAB_CC_TIMEOUT", "").strip()):
        overload = os.getloadavg()[0] / (os.cpu_count() or 1)
        return _TIME_LIMIT * min(max(overload, 1.0), _MAX_OVERLOAD)
    with contextlib.suppress(ValueError):
        if float(chosen) > 0:
            return float(chosen)
    raise ValueError(f"THUNDERLAB_CC_TIMEOUT must be a positive number of seconds, not {chosen!r}")


def _compile_all(compiler: _Compiler, sources: dict[str, str]) -> dict[str, BuildError]:
    """Build and load each source, a compiler to a core. Returns what went wrong, by key."""
    limit, waiting = time_limit(), deque[str]()
    running: dict[str, tuple[CompilerRun, float]] = {}  # Each with its deadline.
    problems: dict[str, BuildError] = {}
    try:
        for key in sorted(sources, key=lambda key: -len(sources[key])):
            if (run := early.take(key)) is None:
                waiting.append(key)
            else:
                running[key] = run, time.monotonic() + limit
        started_early = set(running)
        while (waiting or running) and compiler.hang is None:
            while waiting and len(running) < cores():
                run = CompilerRun(compiler.command, key := waiting.popleft(), sources[key])
                running[key] = run, time.monotonic() + limit
            done = len(sources) - len(waiting) - len(running)
            if _PROBE not in sources.values():  # That may be built during capture.
                progress.report(f"building C file {done + 1} of {len(sources)}")
            time.sleep(_SECONDS_BETWEEN_POLLS)
            for key, (run, deadline) in list(running.items()):
                if run.is_over():
                    problem = _finish(key, run.process.returncode, run.stem)
                    running.pop(key)[0].discard()
                    if problem and key in started_early:  # Much may have befallen it meanwhile.
                        started_early.remove(key)
                        waiting.append(key)
                    elif problem:
                        problems[key] = problem
                elif time.monotonic() > deadline:
                    compiler.hang = _Killed(
                        f"the compiler was stopped after {limit:.3g} s (THUNDERLAB_CC_TIMEOUT)"
                    )
    finally:
        for run, _ in running.values():
            run.discard()
    return problems if compiler.hang is None else dict.fromkeys(sources, compiler.hang) | problems


def _finish(key: str, status: int, stem: Path) -> BuildError | None:
    if status != 0:
        lines = stem.with_suffix(".log").read_text(errors="replace").splitlines()
        errors = [line for line in lines if "error" in line] or lines
        summary = errors[0].replace(str(stem), "kernel") if errors else ""
        if not 0 < status <= 128 or _KILLED.search(summary):  # A shell adds the signal to 128.
            return _Killed(f"the compiler was killed ({summary or f'status {status}'})")
        return BuildError(summary or f"the compiler ended with status {status}")
    try:
        content = stem.with_suffix(".so").read_bytes()
        cache.write(f"native/{key}.so", content)
        if not _load_cached(key):
            _load(key, stem.with_suffix(".so"), content)
    except OSError as error:
        pass_on_interrupt(error)
        return BuildError(str(error))
    return None
