"""Names, switches, replacement and entry points, for executors and transforms alike."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.extend.support import agreeing, assert_agrees, counted, gated, swiglu
from tests.support import kernels
from thunderlab import extend
from thunderlab.executors.registry import EXECUTORS
from thunderlab.transforms.registry import TRANSFORMS

SHAPES = (8, 8), (8, 8)


def test_an_executor_is_switched_on_and_replaced_without_a_new_capture():
    fast = agreeing(gated, "torch", *SHAPES)
    first, second = counted(swiglu), counted(swiglu)
    mine = extend.executor(swiglu, first, name="mine")
    assert not kernels(fast, "mine")
    thunderlab.set_executors(fast, [mine])
    assert_agrees(fast, gated, *SHAPES)
    calls = first.calls
    extend.executor(swiglu, second, name="mine")
    assert_agrees(fast, gated, *SHAPES)
    assert first.calls == calls == second.calls > 0
    thunderlab.set_executors(fast, [])
    assert_agrees(fast, gated, *SHAPES)
    assert not kernels(fast, "mine")
    assert thunderlab.cache_misses(fast) == 1


def test_a_mended_kernel_gets_a_new_trial():
    extend.executor(swiglu, lambda a, b: a * b, name="mine")
    with pytest.warns(RuntimeWarning, match="dropped mine"):
        fast = agreeing(gated, "mine", *SHAPES)
    extend.executor(swiglu, swiglu, name="mine")
    assert_agrees(fast, gated, *SHAPES)
    assert [kernel.fault for kernel in kernels(fast, "mine")] == [None]


def test_a_transform_is_a_stage_and_changes_gradients_too():
    @extend.transform(swiglu)
    def regated(a, b):
        return F.relu(a) * b.detach()

    fast = thunderlab.jit(gated, executors=[], transforms=[regated], fallback=False)
    assert_agrees(fast, lambda x, w: (F.relu(x @ w) * (x + 1).detach()).tanh(), *SHAPES)
    (stage,) = (each for each in thunderlab.last_traces(fast) if each.stage == "regated")
    assert [(len(e.removed), len(e.added)) for e in stage.edits] == [(2, 3)]

    extend.transform(swiglu, lambda a, b: a + b, name="regated")
    assert_agrees(fast, lambda x, w: (x @ w + (x + 1)).tanh(), *SHAPES)
    thunderlab.set_transforms(fast, [])
    assert_agrees(fast, gated, *SHAPES)
    assert thunderlab.cache_misses(fast) == 1


def test_a_rule_sees_each_node():
    @extend.rule
    def softer(node):
        if node.op.name == "tanh":
            return extend.inline(F.softsign, *node.args)

    fast = thunderlab.jit(gated, executors=[], transforms=["softer"], fallback=False)
    assert_agrees(fast, lambda x, w: F.softsign(swiglu(x @ w, x + 1)), *SHAPES)


def test_a_replacement_of_another_type_is_refused():
    extend.transform(swiglu, swiglu, name="mine")
    fast = agreeing(gated, "torch", *SHAPES, transforms=["mine"])
    with pytest.warns(
        RuntimeWarning, match=r"switched mine off.*replaces f32\[8, 8\] with f32\[8\]"
    ):
        extend.transform(swiglu, lambda a, b: (a * b).sum(0), name="mine")
    with pytest.raises(ValueError, match="the transform mine replaces"):
        thunderlab.set_transforms(fast, ["mine"])
    assert_agrees(fast, gated, *SHAPES)


def test_a_module_with_extensions_can_be_pickled():
    mine = extend.transform(F.relu, lambda x: x.abs(), name="mine")
    copy = pickle.loads(pickle.dumps(thunderlab.jit(torch.nn.ReLU(), transforms=[mine])))
    assert copy(-torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "needs `name=`"),
        ({"name": "c"}, ValueError, "belongs to a built-in executor"),
        ({"name": "a b"}, ValueError, "letters, digits"),
        ({"name": "mine", "backward": 3}, TypeError, "`backward` must be a function"),
        ({"name": "mine", "kernel": lambda a: a}, TypeError, "the pattern's 2 arguments"),
    ],
)
def test_bad_definitions(options, error, message):
    with pytest.raises(error, match=message):
        extend.executor(swiglu, **{"kernel": lambda a, b: a} | options)


def test_an_unknown_transform_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"unknown transform 'int9'.*int8"):
        thunderlab.jit(gated, transforms=["int9"])


def test_packages_register_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_kernels.py").write_text(
        "import torch\nfrom thunderlab import extend\n"
        "theirs = extend.executor(torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1, name='theirs')\n"
        "same = extend.rule(lambda node: None, name='same')\n"
    )
    info = tmp_path / "their_kernels-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: their-kernels\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[thunderlab.executors]\ntheirs = their_kernels:theirs\nbroken = their_kernels:missing\n"
        "[thunderlab.transforms]\nsame = their_kernels:same\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for registry in (EXECUTORS, TRANSFORMS):
        monkeypatch.setattr(registry, "_installed", type(registry)._installed.func(registry))
    fast = agreeing(gated, "theirs", *SHAPES, transforms=["same"])
    assert kernels(fast, "theirs")
    with pytest.warns(RuntimeWarning, match=r"'broken' \(their_kernels:missing\) failed to load"):
        listed = [each["name"] for each in thunderlab.explore(fast).current()["executors"]]
    assert "theirs" in listed and "broken" not in listed


def test_a_definition_at_the_end_of_a_cell_shows_its_name():
    assert repr(extend.executor(swiglu, swiglu, name="mine")) == "<thunderlab executor 'mine'>"
    rough = extend.transform(F.gelu, lambda x: x.relu(), name="rough")
    assert repr(rough) == "<thunderlab transform 'rough'>"
