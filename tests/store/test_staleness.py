"""An entry serves only what it was made for, and a bad one or a bad disk costs only time."""

import contextlib
import math
import os
import time

import pytest
import torch

import thunderlab
from tests.support import assert_same
from thunderlab import ops
from thunderlab.executors import native
from thunderlab.executors.c import CExecutor
from thunderlab.executors.kernel import autotune
from thunderlab.executors.native import cache, toolchain
from thunderlab.runtime import stages
from thunderlab.runtime.compiled import compiled_function
from thunderlab.runtime.store import entries, environment
from thunderlab.transforms.recompute import Recompute


def chain(x):
    return (x.sin() * 2).sum(0)


def is_loaded(function=chain, x=None, **options):
    x = torch.randn(3, 3) if x is None else x
    fast = thunderlab.jit(function, **{"fallback": False, "executors": ["c"]} | options)
    assert_same(fast(x), function(x))
    return compiled_function(fast).last.program.is_from_disk


def test_each_edit_gets_an_entry_of_its_own(store):
    bodies = [
        "x.sin() * 2", "x.cos() * 2", "x.sin() * 3", "x.sin() / 2", "x.sum(0)", "x.sum(1)",
        "1 / (x * 0.0)", "1 / (x * -0.0)", "x - x.sin()", "x.sin() - x",
        "(x + 1, x * 2)", "(x * 2, x + 1)", "x.cumsum(0)", "x.cumsum(1)", "x.cumprod(1)",
        "x * torch.tensor([1.0, 2, 3])", "x * torch.tensor([1.0, 2, 4])",
        "x.div(2, rounding_mode='floor')", "x.div(2, rounding_mode='trunc')",
        "torch.tensor([]) * x.sum()", "x.sort(0)[0]", "x.sort(0)[1]", "x + (x.sum() > 0).item()",
    ]  # fmt: skip
    functions = [eval(f"lambda x: {body}") for body in bodies]
    x = torch.randn(3, 3)
    assert not any(is_loaded(each, x, executors=["torch"]) for each in functions)
    assert all(is_loaded(each, x, executors=["torch"]) for each in functions)


def test_other_tensors_and_options_miss(store):
    x = torch.randn(3, 3)
    cases = [{"x": each} for each in (x, x.T, x[:2], x.double(), x.clone().requires_grad_())]
    cases += [{"executors": ["torch"]}, {"dynamic": True}, {"dynamic": True, "x": x.repeat(2, 2)}]
    cases += [{"transforms": ["int8"]}, {"transforms": [Recompute(0.25)]}]
    cases += [{"transforms": [Recompute(0.75)]}]
    assert not any(is_loaded(**case) for case in cases)
    assert all(is_loaded(**case) for case in cases)


@contextlib.contextmanager
def setting(change, new, old):
    change(new)
    try:
        yield
    finally:
        change(old)


@contextlib.contextmanager
def patched(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        (patch.setitem if owner is os.environ else patch.setattr)(owner, name, value)
        yield


CHANGES = {
    "source": lambda: patched(environment, "source_digest", lambda: "edited"),
    "torch": lambda: patched(torch.version, "git_version", "nightly"),
    "build of torch": lambda: patched(environment, "_torch_build", lambda: [(1, 1)]),
    "cpu or compiler": lambda: patched(native, "machine_key", lambda: "other"),
    "cpu caches": lambda: patched(environment, "_cpu_caches", lambda: ["1K"]),
    "variable": lambda: patched(os.environ, "THUNDERLAB_ANNOTATE_TRACES", "1"),
    "passes": lambda: patched(stages, "PASSES", [*stages.PASSES, stages.PASSES[-1]]),
    "threads": lambda: setting(
        torch.set_num_threads, torch.get_num_threads() + 1, torch.get_num_threads()
    ),
    "determinism": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "onednn": lambda: patched(torch.backends.mkldnn, "enabled", False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_environment_misses(store, change):
    assert not is_loaded(executors=["torch"])
    with CHANGES[change]():
        assert [is_loaded(executors=["torch"]) for _ in range(2)] == [False, True]
    assert is_loaded(executors=["torch"])


def test_the_source_is_known_by_its_contents_and_place(store, tmp_path, monkeypatch):
    def digest():
        environment.source_digest.cache_clear()
        return environment.source_digest()

    (header := tmp_path / "package" / "kernels" / "tiles.h").parent.mkdir(parents=True)
    header.write_text("1")
    monkeypatch.setattr(environment, "OUR_FOLDER", f"{tmp_path}/package/")
    before, status = digest(), header.stat()
    header.write_text("2")
    os.utime(header, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest() not in (before, None)
    header.write_text("1")
    assert digest() == before
    (tmp_path / "package").rename(tmp_path / "moved")
    monkeypatch.setattr(environment, "OUR_FOLDER", f"{tmp_path}/moved/")
    assert digest() not in (before, None)


@pytest.mark.parametrize("is_digest_known", [False, True])
def test_a_process_whose_source_has_changed_under_it_stores_nothing(
    store, monkeypatch, is_digest_known
):
    if is_digest_known:
        assert environment.source_digest()
    monkeypatch.setattr(environment, "_IMPORT_STARTED", -math.inf)
    assert not is_loaded() and not store.files()


def test_the_users_own_code_is_never_stored(store, monkeypatch):
    class Mine(CExecutor):
        name = "mine"

    thunderlab.extend.register(Mine())
    assert not is_loaded(executors=["mine"])
    assert not is_loaded(transforms=[lambda trace: trace])
    with patched(stages, "PASSES", list(stages.PASSES)):
        stages.register_pass("forward", lambda trace: trace)
        assert not is_loaded()
    monkeypatch.setitem(ops.sin.rules, 0, lambda grad, result, x: grad)
    assert not is_loaded() and not store.files()


def test_it_can_be_switched_off_and_leaves_small_programs_out(store, monkeypatch):
    with patched(entries, "MIN_NODES", 4):
        assert not is_loaded() and not store.files()
    assert [is_loaded(), is_loaded()] == [False, True]
    monkeypatch.setenv("THUNDERLAB_STORE", "0")
    assert not is_loaded()


def test_an_entry_follows_what_autotuning_has_on_record(store, monkeypatch):
    def choosing(trace):
        record = autotune.AutotuneRecord("a choice of this test")
        if record.recall() is None:
            record.remember("first")
        return trace

    monkeypatch.setattr(stages, "gather_checks", choosing)
    monkeypatch.setattr(autotune, "_choices", {})
    assert not is_loaded()
    autotune._choices.clear()
    assert is_loaded()
    autotune.AutotuneRecord("a choice of this test").remember("second")
    assert [is_loaded(), is_loaded()] == [False, True]


def test_a_failed_build_is_not_remembered(store, monkeypatch):
    def function(x):
        return x.sin() * time_of_day

    time_of_day = float(int(time.time() * 1000) % 2**23)  # So that no cache has its kernel.
    failing = lambda _, sources: dict.fromkeys(sources, native.BuildError("disk full"))  # noqa: E731
    native.machine_key()
    monkeypatch.setattr(toolchain, "_compile_all", failing)
    assert not any(is_loaded(function) for _ in range(2)) and not store.files()


def test_a_warning_of_a_pass_is_given_each_time(store):
    def function(x):
        return torch.nn.functional.dropout(x, 0.5).cumprod(0).square()

    for _ in range(2):
        fast = thunderlab.jit(function, executors=["torch"], transforms=[Recompute(max_bytes=1)])
        with pytest.warns(RuntimeWarning, match="cannot meet its budget"):
            fast(torch.ones(4, requires_grad=True))


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda x: x[: len(x) // 2], lambda x: x[:99] + bytes([x[99] ^ 1]) + x[100:]],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_made_again(store, damage):
    is_loaded()
    (entry,) = store.files()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]


def test_an_entry_under_anothers_name_or_that_does_not_load_is_made_again(store, faults):
    is_loaded()
    (entry,) = store.files()
    is_loaded(torch.exp)
    (other,) = set(store.files()) - {entry}
    entry.write_bytes(other.read_bytes())
    assert [is_loaded(), is_loaded()] == [False, True] and not faults
    cache.write(f"programs/{entry.name}", b"no pickle")
    assert [is_loaded(), is_loaded()] == [False, True] and len(faults) == 1


def test_an_entry_whose_library_has_gone_is_not_used(store, monkeypatch):
    is_loaded()
    monkeypatch.setattr(toolchain, "_loaded", {})
    for library in store.root.glob("native/*"):
        library.unlink()
    assert not is_loaded()


@pytest.mark.parametrize("opened", ["file", "folder"])
@pytest.mark.filterwarnings("ignore:thunderlab does not use its cache")
def test_nothing_that_others_can_write_to_is_unpickled(store, monkeypatch, opened):
    is_loaded()
    (entry,) = store.files()
    (entry if opened == "file" else entry.parent).chmod(0o777)
    monkeypatch.setattr(entries.pickle, "loads", lambda _: pytest.fail("it was unpickled"))
    assert not is_loaded()


def test_a_full_disk_leaves_nothing_behind(store, monkeypatch):
    def full(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert not is_loaded() and not is_loaded() and not store.files()


def test_entries_count_towards_the_size_of_the_cache(store, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 3 * 4096)
    for size in range(1, 7):
        is_loaded(x=torch.ones(size), executors=["torch"])
    assert 0 < len(store.files()) <= 3
    assert is_loaded(x=torch.ones(6), executors=["torch"])
