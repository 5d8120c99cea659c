"""The C compiler starts during capture. That changes no result, and leaves nothing behind."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid

import pytest
import torch

import thunderlab
from tests.support import assert_same
from thunderlab.executors import gemm, native
from thunderlab.executors.gemm.launching import source_of
from thunderlab.executors.kernel.autotune import AutotuneRecord
from thunderlab.executors.native import compiler_runs, toolchain


def new_source(answer, note=""):
    return f"int answer(void) {{ return {answer}; }} /* {uuid.uuid4()} {note} */"


@pytest.fixture
def early(tmp_path, monkeypatch):
    """One spare core. The compiler logs each run in `log`, and hangs on a source that says so."""
    (script := tmp_path / "compiler").write_text(
        f"#!/bin/sh\necho >> {tmp_path}/log\n"
        'for word; do case "$word" in *.c) grep -qw hang "$word" && sleep 60;; esac; done\n'
        f'exec {shutil.which("cc")} "$@"\n'
    )
    script.chmod(0o755)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setenv("THUNDERLAB_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(compiler_runs, "cores", lambda: torch.get_num_threads() + 1)
    monkeypatch.setattr(toolchain, "early", runs := compiler_runs.EarlyRuns())
    assert native.unavailable_reason() is None
    (tmp_path / "log").write_text("")
    yield runs
    toolchain._end_early_builds()
    assert not list((tmp_path / "tmp").iterdir())


def test_each_source_is_compiled_once(early, tmp_path):
    sources = [new_source(n) for n in range(3)]
    for source in sources * 2:
        native.build_early(source)
    assert early.started()
    assert [library.answer() for library in native.build_all(sources)] == [0, 1, 2]
    assert len((tmp_path / "log").read_text()) == 3 and not early.sources


@pytest.mark.parametrize("spare", [0, 1, 2])
def test_torchs_threads_keep_their_cores(early, monkeypatch, spare):
    monkeypatch.setattr(compiler_runs, "cores", lambda: torch.get_num_threads() + spare)
    for _ in range(3):
        native.build_early(new_source(0, "hang"))
    assert len(early.started()) == spare


def test_a_warning_about_the_cache_is_no_part_of_the_captured_call(early, tmp_path, monkeypatch):
    def asking(executor, node):
        native.build_early(new_source(7))

    monkeypatch.setattr(type(gemm.EXECUTOR), "anticipate", asking)
    (tmp_path / "cache").chmod(0o777)
    fast, x = thunderlab.jit(lambda x: x @ x, executors=["gemm"], fallback=False), torch.eye(2)
    with pytest.warns(RuntimeWarning, match="other users can write") as caught:
        for _ in range(3):
            assert_same(fast(x), x)
    assert len(caught) == 1 and thunderlab.cache_hits(fast) == 2


def test_one_that_was_killed_is_built_again_without_a_warning(early, recwarn):
    native.build_early(source := new_source(7))
    (run,) = early._runs.values()
    run.process.wait()
    run.process.returncode = -9
    assert native.build(source).answer() == 7 and not recwarn


def test_autotuning_waits_for_them(early):
    native.build_early(new_source(7))
    assert early.started()
    assert AutotuneRecord(str(uuid.uuid4())).recall() is None and not early.started()


def test_at_exit_a_finished_one_is_kept_and_a_running_one_is_ended(early, monkeypatch):
    native.build_early(source := new_source(7))
    next(iter(early._runs.values())).process.wait()
    native.build_early(new_source(0, "hang"))
    _, hanging = early._runs.values()
    toolchain._end_early_builds()
    assert hanging.process.returncode == -9
    monkeypatch.setattr(toolchain, "CompilerRun", None)
    assert native.build(source).answer() == 7


@pytest.mark.parametrize(
    ("size", "options", "libraries"),
    [(64, {}, ["matmul"]), (4, {}, []), (64, {"executors": ["c"]}, [])],
)
def test_capture_asks_for_the_library_of_a_large_matmul(monkeypatch, size, options, libraries):
    def function(x):
        return (x @ x).relu()

    asked = []
    monkeypatch.setattr(
        native, "build_early", lambda text: asked.append((text, thunderlab.capture.is_capturing()))
    )
    x = torch.randn(size, size)
    assert_same(thunderlab.jit(function, **options)(x), function(x), rtol=1e-4, atol=1e-4)
    assert asked == [(source_of(name), True) for name in libraries]


FORKING = """
import os, sys
from thunderlab.executors import native
from thunderlab.executors.native import compiler_runs
compiler_runs.spare_cores = lambda: 2
native.build_early(sys.argv[1])
if not (child := os.fork()):
    native.build_early(sys.argv[2])
    sys.exit(len(compiler_runs.early.started()) + native.build(sys.argv[1]).answer())
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
(run,) = compiler_runs.early._runs.values()
assert run.process.wait() == 0 and run.stem.with_suffix(".so").exists()
native.build_early(sys.argv[2])
print(list(compiler_runs.early._runs.values())[-1].process.pid)
"""


@pytest.mark.slow
def test_a_forked_child_leaves_its_parents_alone_and_the_exit_is_clean(early, tmp_path):
    sources = new_source(7), new_source(0, "hang")
    finished = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", FORKING, *sources],
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0 and "ResourceWarning" not in finished.stderr, finished.stderr
    with pytest.raises(ProcessLookupError):
        os.kill(int(finished.stdout), 0)
