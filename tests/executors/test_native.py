"""The C toolchain, its disk cache and the buffer pool, when things go wrong."""

import copy
import gc
import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import thunderlab
from tests.executors.fusing import fused, kernels, one_kernel, traced
from thunderlab import ops
from thunderlab.executors import native
from thunderlab.executors.c import EXECUTOR
from thunderlab.executors.native import buffers, cache, memory, toolchain


@pytest.fixture
def source(tmp_path, monkeypatch):
    """C that no cache has seen, beside an empty cache."""
    native.unavailable_reason()
    monkeypatch.setenv("THUNDERLAB_CACHE_DIR", str(tmp_path / "cache"))
    return f"int answer(void) {{ return 7; }} /* {uuid.uuid4()} */"


def compiler_script(folder, monkeypatch, on_kernels):
    """A compiler that works, but first runs the shell code `on_kernels` for a fused kernel."""
    script = folder / "compiler"
    script.write_text(
        "#!/bin/sh\n"
        f'for word; do case "$word" in *.c) grep -q run_task "$word" && {{ {on_kernels}; }};; '
        f'esac; done\nexec {shutil.which("cc")} "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))


def test_a_cached_library_needs_no_compiler(source, monkeypatch):
    native.build(source)
    monkeypatch.setattr(toolchain, "_loaded", {})
    monkeypatch.setattr(toolchain, "CompilerRun", None)
    assert native.build(source).answer() == 7


@pytest.mark.parametrize("kept", [0, 40, 5000])
def test_a_damaged_library_is_built_again(source, tmp_path, monkeypatch, kept):
    native.build(source)
    (library,) = (tmp_path / "cache").rglob("*.so")
    damaged = tmp_path / "other" / "native" / library.name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(library.read_bytes()[:kept])
    monkeypatch.setenv("THUNDERLAB_CACHE_DIR", str(tmp_path / "other"))
    monkeypatch.setattr(toolchain, "_loaded", {})
    assert native.build(source).answer() == 7
    assert cache.read(f"native/{library.name}")


def test_a_cache_that_cannot_be_written_is_done_without(source, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    assert native.build(source).answer() == 7


def test_a_full_disk_leaves_nothing_behind(source, tmp_path, monkeypatch):
    def full(*paths):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert native.build(source).answer() == 7
    assert not list((tmp_path / "cache" / "native").iterdir())


def test_the_cache_drops_what_was_used_longest_ago(source, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 64 * 4096)
    folder = tmp_path / "cache" / "native"
    folder.mkdir(parents=True)
    foreign, abandoned = folder / "notes.so", folder / f"{cache.digest('draft')}.so.x1.part"
    for path in (foreign, abandoned):
        path.write_text("old")
        os.utime(path, (0, 0))
    names = [f"native/{cache.digest(str(number))}.so" for number in range(200)]
    for number, name in enumerate(names):
        cache.write(name, b"kernel")
        os.utime(folder.parent / name, (number, number))
        assert cache.read(names[0]) == b"kernel"
        assert len(list(folder.iterdir())) <= 64 + 1
    assert [cache.read(name) for name in names[1:100]] == [None] * 99
    assert all(map(cache.read, names[-50:]))
    assert foreign.exists() and not abandoned.exists()


def test_a_loaded_library_outlives_its_entry(source, tmp_path, monkeypatch):
    library = native.build(source)
    monkeypatch.setattr(cache, "_MAX_BYTES", 4096)
    monkeypatch.setattr(cache, "_room", {})
    cache.write(f"autotune/{cache.digest('verdict')}", b"OWN")
    assert not list((tmp_path / "cache").rglob("*.so"))
    assert library.answer() == 7


def test_an_error_belongs_to_its_own_source(source):
    good, bad = native.build_all([source, "this is not C"])
    assert good.answer() == 7
    assert isinstance(bad, native.BuildError) and "error" in str(bad)


def test_threads_and_processes_share_a_cache(source):
    program = f"from thunderlab.executors import native; exit(native.build({source!r}).answer())"
    with subprocess.Popen([sys.executable, "-c", program]) as other, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: native.build(source).answer(), range(4))) == {7}
    assert other.returncode == 7


@pytest.mark.parametrize("command", ["a-compiler-that-only-this-test-names", "false", "'"])
def test_without_a_compiler_it_says_so_once(command, monkeypatch, recwarn):
    monkeypatch.setenv("CC", command)
    assert command in EXECUTOR.unavailable_reason()
    assert EXECUTOR.unavailable_reason()
    assert len(recwarn) == 1


def test_a_kernel_that_fails_to_build_is_left_to_the_next_executor(source, tmp_path, monkeypatch):
    compiler_script(tmp_path, monkeypatch, "echo 'error: out of memory'; exit 1")
    x = torch.randn(2, 3)
    result = fused(traced(lambda x: ops.permute(x, (1, 0)) * 2, x))
    assert not kernels(result)
    assert "its C kernel failed to build: error: out of memory" in {
        d.reason for d in result.decisions
    }
    assert torch.equal(result.to_callable()(x)[0], x.T * 2)


def test_an_interrupt_ends_the_compiler_and_the_next_build_works(source, tmp_path, monkeypatch):
    pid = tmp_path / "pid"
    hang_once = f"[ -e {pid} ] || {{ echo $$ > {pid}.new; mv {pid}.new {pid}; sleep 60; }}"
    compiler_script(tmp_path, monkeypatch, hang_once)

    def interrupt():
        while not pid.exists():
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    trace = traced(lambda x: x * 2, torch.randn(3))
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        fused(trace)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)
    assert kernels(fused(trace))


@pytest.mark.parametrize(
    ("fault", "words", "starts"),
    [("sleep 60 & echo $! > {}; wait", "stopped after 1 s", 1), ("kill -9 $$", "was killed", 2)],
)
def test_a_compiler_that_hangs_or_is_killed_costs_one_warning(
    source, tmp_path, monkeypatch, recwarn, fault, words, starts
):
    log, child = tmp_path / "log", tmp_path / "child"
    compiler_script(tmp_path, monkeypatch, f"echo >> {log}; {fault.format(child)}")
    assert native.unavailable_reason() is None
    monkeypatch.setenv("THUNDERLAB_CC_TIMEOUT", "1")
    x = torch.randn(3)
    for factor in (2, 3):
        result = fused(traced(lambda x, factor=factor: x * factor, x))
        assert not kernels(result) and torch.equal(result.to_callable()(x)[0], x * factor)
    assert [words in str(each.message) for each in recwarn] == [True]
    assert len(log.read_text()) == starts
    if child.exists():
        state = ["ps", "-o", "state=", "-p", child.read_text().strip()]
        assert subprocess.run(state, capture_output=True).stdout.strip() in (b"", b"Z")


@pytest.mark.parametrize(
    ("group", "root", "kind", "files"),
    [
        ("0::/a/b", "/", "cgroup2", {"a/b/memory.max": "max", "a/memory.max": "5000"}),
        ("0::/", "/", "cgroup2", {"memory.max": "7000", "memory.high": "5000"}),
        ("4:cpu,memory:/a", "/", "cgroup", {"a/memory.limit_in_bytes": "5000"}),
        ("4:memory:/docker/a", "/docker/a", "cgroup", {"memory.limit_in_bytes": "5000"}),
    ],
)
def test_the_memory_limit_is_the_containers(tmp_path, monkeypatch, group, root, kind, files):
    (tmp_path / "fs/a/b").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(f"9:pids:/other\n{group}\n")
    (tmp_path / "mountinfo").write_text(f"4 3 0:3 {root} {tmp_path}/fs rw - {kind} {kind} rw\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    assert memory.memory_limit.__wrapped__() > 1 << 28
    for name, text in files.items():
        (tmp_path / "fs" / name).write_text(text + "\n")
    assert memory.memory_limit.__wrapped__() == 5000


@pytest.mark.skipif(sys.platform != "linux", reason="LD_PRELOAD is Linux's")
def test_a_preloaded_openmp_is_the_one_that_kernels_use(tmp_path):
    runtime = tmp_path / "libpretend.so"
    code = """
        void GOMP_parallel(void (*run)(void *), void *data) { run(data); }
        int omp_get_thread_num(void) { return 0; }
        int omp_get_num_threads(void) { return 1; }"""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", runtime]
    subprocess.run(command, input=code.encode(), check=True)
    program = f"""
import ctypes
from thunderlab.executors import native
table = (ctypes.c_void_p * 3).in_dll(native.build(native.PARALLEL_FOR), "openmp")
used = ctypes.c_void_p.in_dll(native.threads._gate, "parallel").value
assert table[0]
assert used == ctypes.cast(ctypes.CDLL("{runtime}").GOMP_parallel, ctypes.c_void_p).value
"""
    settings = os.environ | {"LD_PRELOAD": str(runtime)}
    subprocess.run([sys.executable, "-c", program], env=settings, check=True)


def test_kernels_use_torchs_threads_and_survive_a_fork():
    program = """
import ctypes, os, signal, torch
from thunderlab.executors import native
library = native.build(native.PARALLEL_FOR + '''
static void note(void *seen, long task) { ((int *)seen)[task] = openmp.thread(); }
void run(int *seen) { parallel_for(note, seen, 4, 2); }''')
seen = (ctypes.c_int * 4)()
library.run(seen)
assert list(seen) == [0, 0, 1, 1]
if os.fork() == 0:
    signal.alarm(20)
    library.run(seen)
    os._exit(sum(seen))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def allocate():
    gc.collect()  # A function that dies empties the pool.
    buffers.release()
    yield buffers.allocator((256, 256), (256, 1), torch.float32)
    buffers.release()


def test_memory_is_reused_only_when_nothing_refers_to_it(allocate):
    weight = torch.ones((), requires_grad=True)
    for holder in (
        lambda x: x,
        lambda x: x[3, 4:],
        lambda x: x.untyped_storage(),
        lambda x: x * weight,
        torch.utils.dlpack.to_dlpack,
    ):
        tensor = allocate()
        address, held = tensor.data_ptr(), holder(tensor)
        del tensor
        other = allocate()
        assert other.data_ptr() != address
        del held
        assert allocate().data_ptr() == address
        del other


def test_memory_that_was_shared_or_resized_leaves_the_pool(allocate):
    for change in (torch.Tensor.share_memory_, lambda x: x.untyped_storage().resize_(0)):
        change(allocate())
        fresh = allocate()
        assert not fresh.is_shared() and fresh.untyped_storage().nbytes() == fresh.nbytes
    array = allocate().fill_(1).numpy()
    allocate().fill_(2)
    assert array.max() == 1
    del array
    assert allocate().resize_(512, 512).shape == (512, 512)


STORAGE_CHANGES = {
    "grown": lambda x: x.resize_(700, 256),
    "grown by set_": lambda x: x.set_(x.untyped_storage(), 0, (700, 256), (256, 1)),
    "grown by out=": lambda x: torch.ones(700, 256, out=x.resize_(0)),
    "shrunk": lambda x: x.resize_(9, 256).untyped_storage().resize_(9 * 1024),
    "offloaded": lambda x: (x.untyped_storage().resize_(0).resize_(x.nbytes), x.fill_(1)),
    "shared": torch.Tensor.share_memory_,
    "replaced": lambda x: x.set_(torch.ones(700, 256)),
}


@pytest.mark.parametrize("change", STORAGE_CHANGES)
@pytest.mark.parametrize("is_pool_dropped", [False, True])
def test_a_changed_storage_and_the_pool_leave_each_other_alone(allocate, change, is_pool_dropped):
    tensor = allocate().fill_(1)
    address = tensor.data_ptr()
    assert buffers.held_bytes() and tensor.untyped_storage().resizable()
    if is_pool_dropped:
        buffers.release()
    STORAGE_CHANGES[change](tensor)
    other = allocate().fill_(2)
    assert is_pool_dropped or other.data_ptr() == address
    assert tensor[:256].eq(1).all()
    tensor.fill_(3)
    assert other.eq(2).all()


def test_a_storage_shows_nothing_of_the_larger_buffer_behind_it(allocate):
    address = buffers.empty((1000, 256), (256, 1), torch.float32).fill_(42).data_ptr()

    def smaller():
        tensor = buffers.empty((601, 256), (256, 1), torch.float32).fill_(1)
        assert tensor.data_ptr() == address
        return tensor

    def saved(tensor):
        torch.save(tensor, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    def pickled(tensor):
        return pickle.loads(pickle.dumps(tensor))

    for passed_on in (saved, pickled, copy.deepcopy, torch.Tensor.share_memory_, lambda x: x):
        whole = torch.empty(0).set_(passed_on(smaller()).untyped_storage())
        assert torch.equal(whole, torch.ones(601 * 256))
        del whole
    grown = smaller().resize_(700, 256)
    assert grown.data_ptr() != address and grown[:601].eq(1).all()
    storage = weakref.ref(smaller().untyped_storage())
    assert storage() is None


def test_the_pool_stays_near_what_was_in_use_and_can_be_released(allocate):
    for rows in range(256, 400):
        buffers.allocator((rows, 256), (256, 1), torch.float32)()
    assert 0 < buffers.idle_bytes() == buffers.held_bytes() <= 1.06 * 400 * 256 * 4
    kept = allocate().fill_(3)
    buffers.release()
    assert buffers.held_bytes() == 0
    assert kept.mean() == 3


def test_one_phase_makes_way_for_the_next(allocate):
    """As a backward pass's gradients follow the activations, which have other sizes."""
    for rows in (256, 320, 256, 400):
        new = buffers.allocator((rows, 256), (256, 1), torch.float32)
        kept = [new() for _ in range(12800 // rows)]
        assert len({tensor.data_ptr() for tensor in kept}) == len(kept)
        assert buffers.held_bytes() <= 1.05 * 12800 * 1024
        del kept


def test_the_pool_has_a_limit(allocate, monkeypatch):
    monkeypatch.setattr(buffers, "_limit", lambda: 1 << 20)
    kept = [allocate().fill_(number) for number in range(20)]
    kept.append(buffers.empty((1 << 20,), (1,), torch.float32).fill_(20))
    assert 0 < buffers.held_bytes() <= 1 << 20
    assert [tensor.mean() for tensor in kept] == list(range(21))


def test_a_size_that_grows_with_every_call_reuses_memory(allocate, monkeypatch):
    made, make = [], buffers._Buffer
    monkeypatch.setattr(buffers, "_Buffer", lambda *args: made.append(args) or make(*args))
    rows = torch.zeros(255, 256)
    for count in range(256, 1024):
        longer = buffers.empty((count, 256), (256, 1), torch.float32)
        longer[:-1], longer[-1] = rows, count
        rows = longer
    assert rows[255:, 0].tolist() == list(range(256, 1024))
    assert len(made) < 40
    assert buffers.held_bytes() <= 2.6 * rows.nbytes


def test_a_result_takes_larger_memory_but_not_far_larger(allocate):
    address = buffers.empty((1024, 256), (256, 1), torch.float32).data_ptr()
    smaller = buffers.empty((300, 256), (1, 300), torch.float64)
    assert (smaller.data_ptr(), smaller.stride()) == (address, (1, 300))
    del smaller
    assert buffers.empty((400, 256), (256, 1), torch.float32).nbytes * 2 > buffers.held_bytes()
    assert buffers.empty((0, 256), (256, 1), torch.float32).shape == (0, 256)


def test_results_of_concurrent_calls_do_not_overlap(allocate):
    kernel, _ = one_kernel(lambda x: x + 1, allocate())

    def call(number):
        x = torch.full((256, 256), float(number))
        return all((kernel(x)[0] == number + 1).all() for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(4)))


def test_a_call_looks_at_few_of_the_results_that_are_kept(allocate, monkeypatch):
    looks, count = [], buffers._use_count
    kept = [allocate() for _ in range(1000)]
    monkeypatch.setattr(buffers, "_use_count", lambda handle: looks.append(1) or count(handle))
    kept += [allocate() for _ in range(100)]
    assert len({tensor.data_ptr() for tensor in kept}) == 1100
    assert 100 <= len(looks) < 100 * 200


def test_a_buffer_is_freed_once_it_has_lain_idle_between_two_sweeps(allocate):
    kept, other = allocate(), buffers.allocator((512, 256), (256, 1), torch.float32)
    for _ in range(3):
        other()
        buffers._pool.sweep()
        assert buffers.held_bytes() == 3 * kept.nbytes
    buffers._pool.sweep()
    assert buffers.held_bytes() == kept.nbytes


def test_a_large_pool_is_swept_by_a_thread_that_ends_with_it(allocate, monkeypatch):
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", 0.01)
    before = set(threading.enumerate())
    buffers.empty((4 << 20,), (1,), torch.float32)
    for sweeper in set(threading.enumerate()) - before:
        sweeper.join(60)
    assert buffers.held_bytes() == 0


def test_the_pool_is_emptied_when_a_function_is_gone(allocate):
    fast, x = thunderlab.jit(lambda x: x * 2), torch.ones(5 << 20)
    for _ in range(2):
        result = fast(x)
    assert buffers.held_bytes()
    del fast
    gc.collect()
    assert buffers.held_bytes() == 0 and result.eq(2).all()
