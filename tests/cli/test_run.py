"""`thunderlab run`: the script behaves as under `python`, and its report is always written."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

import thunderlab
from tests.cli.conftest import ROOT

TRAINING = """
    import atexit, os, signal, sys, threading, time, torch

    def train(steps, accumulate=1):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.GELU())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = []
        for step in range(steps):
            for _ in range(accumulate):
                loss = model(torch.randn(4, 8)).square().mean()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses
"""
DESCRIBES_ITSELF = """
    import atexit, pickle, signal, statistics, sys

    class Point:
        pass

    atexit.register(lambda: print("at exit", pickle.loads(pickle.dumps(Point())).__module__))
    print(sys.argv, sys.path[0], __file__, __package__, __spec__ and __spec__.name, __doc__)
    print(sorted(globals()), type(__loader__), type(__builtins__), sys.stdin.read())
    print(statistics.__file__, signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT))
"""


def eager_losses(*arguments):
    exec(textwrap.dedent(TRAINING), scope := {})
    return scope["train"](*arguments)


def python(folder, *arguments, stdin=""):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, input=stdin, capture_output=True, text=True)


def run_in(path):
    return thunderlab.load(path).report["run"]


def test_a_script_is_compiled_recorded_and_measured(command, write, folder):
    write("train.py", TRAINING, "print(train(6))")
    done = command("run", "-o", "r.json", "-o", "r.html", "--executors", "c", "train.py")
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(json.loads(done.stdout), eager_losses(6), rtol=1e-4, atol=1e-6)
    assert "6 steps" in done.stderr and f"wrote {folder / 'r.html'}" in done.stderr
    report = thunderlab.load(folder / "r.json").report
    assert report["run"]["outcome"] == "finished" and report["timings"]
    assert {kernel["executor"] for kernel in report["kernels"]} == {"c"}
    assert sorted(os.listdir(folder)) == ["r.html", "r.json", "train.py"]


@pytest.mark.parametrize(
    "target", [["sub/main.py"], ["./link.py"], ["-m", "sub.main"], ["-m", "sub"], ["sub"]]
)
def test_the_script_sees_what_it_would_under_python(target, command, write, folder):
    for name in ("main", "__main__", "statistics"):
        write(f"sub/{name}.py", "" if name == "statistics" else DESCRIBES_ITSELF)
    (folder / "link.py").symlink_to("sub/main.py")
    words = [*target, "--", "-o", "x", "--steps", "-m", "--help", "a b", "--"]
    ours, theirs = command("run", *words, stdin="typed"), python(folder, *words, stdin="typed")
    assert (ours.returncode, ours.stdout) == (0, theirs.stdout), ours.stderr
    assert "called no module" in ours.stderr and not [*folder.glob("*.json")]


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(3)",
        "sys.exit('no data')",
        "try: {}[1]\nexcept KeyError: raise ValueError('chained')",
        "raise KeyboardInterrupt",
        "def (",
        "sys.excepthook = lambda k, e, t: print(t.tb_frame.f_code.co_filename); 1 / 0",
        "os._exit(5)",
        "os.kill(os.getpid(), signal.SIGHUP); time.sleep(60)",
        "signal.signal(15, lambda *_: sys.exit(7)); signal.raise_signal(15)",
        "signal.signal(15, signal.SIG_IGN); signal.raise_signal(15); time.sleep(0.05)",
        # A first signal asks for a checkpoint, and only a second one would kill.
        "signal.signal(15, lambda *_: signal.signal(15, signal.SIG_DFL)); signal.raise_signal(15)\n"
        "time.sleep(0.2); print('checkpoint saved')",
        "def again(*_): signal.signal(15, before); signal.raise_signal(15)\n"
        "before = signal.signal(15, again); signal.raise_signal(15)",
        "import warnings; warnings.simplefilter('ignore')  # of forking beside threads\n"
        "if not (child := os.fork()): time.sleep(60)\n"
        "os.kill(child, 15); print(os.waitpid(child, 0)[1])",
    ],
)
def test_it_ends_as_under_python_and_leaves_a_report(ending, command, write, folder):
    write("s.py", "import atexit, os, signal, sys, time\natexit.register(print, 'bye')\n", ending)
    ours, theirs = command("run", "-o", "r.json", "s.py"), python(folder, "s.py")
    errors = [line for line in ours.stderr.splitlines() if not line.startswith("thunderlab: ")]
    assert errors == theirs.stderr.splitlines()
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.stderr.count("wrote ") == 1 and run_in(folder / "r.json")["steps"] == 0


STUCK_IN_C = """
    import ctypes
    libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(lock)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    libc.pthread_mutex_lock(lock)
"""
IN_CAPTURE = """
    from thunderlab.capture import is_capturing

    def stop_inside(frame, event, argument):
        if frame.f_code.co_name == "__torch_dispatch__" and is_capturing():
            signal.raise_signal(signal.SIGTERM)

    sys.setprofile(stop_inside)
    torch.nn.Tanh()(torch.ones(4))
"""
TWO_INTERRUPTS = """
    from thunderlab.cli import outputs

    def interrupted(*arguments, write=outputs.replace_with):
        signal.raise_signal(signal.SIGINT)
        write(*arguments)

    outputs.replace_with = interrupted
    signal.raise_signal(signal.SIGINT)
"""


@pytest.mark.parametrize(
    ("ending", "code", "outcome"),
    [
        ("torch.nn.Linear(2, 2)(torch.ones(3))", 1, "raised"),
        ("sys.exit(0)", 0, "finished"),
        ("sys.exit(3)", 3, "stopped"),
        ("try: signal.raise_signal(15)\nfinally: print('unwound', flush=True)", -15, "stopped"),
        (STUCK_IN_C, -signal.SIGTERM, "stopped"),
        (IN_CAPTURE, -signal.SIGTERM, "stopped"),
        (TWO_INTERRUPTS, -signal.SIGINT, "stopped"),
    ],
    ids=["raises", "exit 0", "exit 3", "SIGTERM", "SIGTERM in C", "in capture", "Ctrl-C twice"],
)
def test_the_steps_before_the_end_are_reported(ending, code, outcome, command, write, folder):
    write("train.py", TRAINING, "train(4)\n", ending)
    done = command("run", "-o", "r.json", "train.py")
    assert (done.returncode, done.stdout) == (code, ""), done.stderr
    run = run_in(folder / "r.json")
    assert (run["steps"], run["outcome"]) == (4, outcome) and "4 steps" in done.stderr
    if code == 1:
        assert done.stderr.splitlines()[-1].startswith("RuntimeError: mat1 and mat2")
        assert f"{ROOT}/thunderlab" not in done.stderr


def test_a_signal_waits_for_the_backward_pass_to_be_compiled(command, write, folder):
    stop = """
        from thunderlab.util import phases

        def stop_inside(frame, event, argument):
            if phases.thread.clock.stack[1:] == ["backward", "compile"]:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)

        loss = torch.nn.Linear(4, 4)(torch.ones(2, 4)).sum()
        sys.setprofile(stop_inside)
        loss.backward()
        time.sleep(60)
    """
    write("train.py", TRAINING, stop)
    assert command("run", "-o", "r.json", "train.py").returncode == -signal.SIGTERM
    assert run_in(folder / "r.json")["error"] == "SIGTERM"


def test_steps_limits_the_recording_and_not_the_script(command, write, folder):
    write("train.py", TRAINING, "print(train(6, 4))\nassert os.path.exists('r.json')")
    done = command("run", "--steps", "3", "-o", "r.json", "train.py")
    assert done.returncode == 0, done.stderr
    # Measuring in mid-run has changed no weight, gradient or random number.
    torch.testing.assert_close(json.loads(done.stdout), eager_losses(6, 4), rtol=1e-4, atol=1e-6)
    report = thunderlab.load(folder / "r.json").report
    assert (report["run"]["steps"], report["run"]["step_ends_at"]) == (3, "optimizer")
    assert report["calls"][0]["calls"] == 12 and report["timings"]
    assert done.stderr.count("wrote ") == 1


def test_steps_counts_calls_where_there_is_no_optimizer(command, write, folder):
    loop = """
        import torch
        model = torch.nn.Linear(4, 4)
        for x in torch.utils.data.DataLoader(torch.ones(9, 4)):
            model(x)
    """
    write("serve.py", loop)
    assert command("run", "--steps", "4", "serve.py").returncode == 0
    assert run_in(folder / "serve.thunderlab.json")["steps"] == 4


def test_workers_find_the_scripts_classes(command, write):
    program = """
        import multiprocessing

        class Item:
            def __len__(self): return 2
            def __getitem__(self, at): return at

        def make(): return Item()

        if __name__ == "__main__":
            import torch
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert type(pool.apply(make)) is Item
            print([int(x) for x in torch.utils.data.DataLoader(Item(), num_workers=1)])
    """
    write("load.py", program)
    done = command("run", "load.py")
    assert (done.returncode, done.stdout) == (0, "[0, 1]\n"), done.stderr


def test_a_large_model_that_the_script_drops_is_freed(command, write):
    program = """
        import gc, torch, weakref
        model = torch.nn.Linear(4, 4)
        model.register_buffer("large", torch.empty(1).expand(2**28))
        model(torch.ones(2, 4))
        model = weakref.ref(model)
        gc.collect()
        print(model() is None)
    """
    write("sweep.py", program)
    done = command("run", "sweep.py")
    assert done.stdout == "True\n" and "With --steps N" in done.stderr


def test_a_thread_count_that_comes_too_late_is_pointed_out(command, write):
    write("late.py", "import os; os.environ['OMP_NUM_THREADS'] = '97'")
    assert "before OMP_NUM_THREADS changed" in command("run", "late.py").stderr


def test_no_earlier_report_is_replaced_unless_it_is_named(command, write, folder):
    write("train.py", TRAINING, "os.chdir('..'); train(1); sys.exit(1)")
    write("train.thunderlab.json", "earlier")
    command("run", "train.py")
    assert (folder / "train.thunderlab.json").read_text() == "earlier"
    assert run_in(folder / "train-2.thunderlab.json")["steps"] == 1


def test_a_report_whose_folder_has_gone_is_written_elsewhere(command, write, folder):
    write("train.py", TRAINING, "os.rmdir('out'); sys.stderr.close(); train(2)")
    (folder / "out").mkdir()
    done = command("run", "-o", "out/r.html", "train.py", RANK="1", WORLD_SIZE="2")
    assert done.returncode == 0 and f"cannot write {folder / 'out/r.rank1.html'}" in done.stderr
    assert run_in(folder / "train.rank1.thunderlab.json")["steps"] == 2


@pytest.mark.slow
def test_two_ranks_write_a_file_each_and_open_together(write, folder):
    program = """
        import time, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(8):
            time.sleep(0.1 * dist.get_rank())
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
    """
    write("train.py", program)
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    torchrun += " --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    done = subprocess.run(
        [sys.executable, *f"{torchrun} -m thunderlab run -o r.json train.py".split()],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and done.stderr.count("8 steps") == 1, done.stderr
    files = [folder / f"r.rank{rank}.json" for rank in range(2)]
    assert [run_in(each)["steps"] for each in files] == [8, 8]
    communication = thunderlab.load(files).report["communication"]
    assert communication["straggler"] == 1 and "No real call" not in communication["note"]
