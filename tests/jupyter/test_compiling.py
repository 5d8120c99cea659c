"""What a cell compiles, and what it leaves to Python."""

import gc
import weakref

import pytest
import torch
from IPython.core.error import UsageError

import thunderlab
from tests.support import assert_same, kernels
from thunderlab.runtime import compiled
from thunderlab.runtime.miss import budget

TRAINING = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 16), nn.Linear(16, 1)

        def forward(self, x):
            return self.b(F.gelu(self.a(x)) * 2)

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = iter([(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(20)])
    losses = []
    for step in range(20):
        inputs, targets = next(loader)
        error = model(inputs) - targets
        loss = (error * error).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
"""
FUNCTION = """
    def activate(x):
        return torch.tanh(x * 2 + 1) * torch.sigmoid(x)

    y = activate(torch.randn(32, 32))
"""
INSIDE_A_FUNCTION = """
    class Block(nn.Module):
        def forward(self, x):
            return torch.tanh(x) * 2

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def forward(self, x):
            return self.block(x + len(x.numpy()))

    def evaluate(model):
        return model(torch.randn(4, 8)).numpy()

    y = torch.tensor(evaluate(Outer()))
"""


@pytest.fixture
def captures(monkeypatch):
    names, capture_call = [], compiled.capture_call

    def counting(*args, **kwargs):
        names.append(kwargs["name"])
        return capture_call(*args, **kwargs)

    monkeypatch.setattr(compiled, "capture_call", counting)
    return names


def operations(function):
    return {node.op.name for kernel in kernels(function) for node in kernel.region.nodes}


def test_consecutive_statements_share_a_kernel(session):
    eager, ours = session.both("y = F.gelu(x @ w + b)\nz = y * 2 + 1", "--strict")
    assert_same((ours["y"], ours["z"]), (eager["y"], eager["z"]))
    (function,) = session.shown
    (kernel,) = kernels(function)
    lines = {origin.line.text for node in kernel.region.nodes for origin in node.origins}
    assert lines == {"y = F.gelu(x @ w + b)", "z = y * 2 + 1"}


def test_a_function_of_the_users(session):
    eager, ours = session.both(FUNCTION, "--strict")
    assert_same(ours["y"], eager["y"])
    assert [function.name for function in session.shown] == ["activate (line 5)"]
    assert "tanh" in operations(session.shown[0])


def test_a_training_loop_compiles_once_forward_and_backward(session):
    eager, ours = session.both(TRAINING, "--strict --check")
    assert_same(ours["losses"], eager["losses"])
    assert_same(ours["model"].state_dict(), eager["model"].state_dict())
    function, step = session.shown
    assert (function.misses, function.hits) == (1, 19)
    assert kernels(function) and kernels(function, backward=True)
    assert (step.name, step.misses, step.hits) == ("SGDStep", 1, 18)


@pytest.mark.parametrize("foreach", [None, True])
def test_an_optimizer_with_a_schedule_is_compiled_at_most_twice(session, foreach):
    cell = f"""
        import numpy
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach={foreach})
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: numpy.cos(at / 200))
        losses = []
        for inputs in torch.randn(200, 4, 8):
            loss = (model(inputs) - inputs[:, :2]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    """
    eager, ours = session.both(cell, "--strict")
    assert_same(ours["losses"], eager["losses"])
    step = session.shown[-1]
    assert (step.name, step.misses + step.hits) == ("AdamStep", 199) and step.misses <= 2
    assert "c_update" in str(thunderlab.last_traces(step)[-1])


@pytest.mark.parametrize(
    ("cell", "result"), [(TRAINING, "losses"), (FUNCTION, "y"), (INSIDE_A_FUNCTION, "y")]
)
def test_a_rerun_captures_nothing(session, captures, cell, result):
    session.thunder(cell)
    first = session.shown
    captures.clear()
    eager, ours = session.both(cell)
    assert_same(ours[result], eager[result])
    assert captures == []
    assert session.shown == first
    assert kernels(first[0])


def test_a_rerun_finds_the_cache_entry_for_a_last_short_batch(session, captures):
    cell = """
        class Net(nn.Module):
            def forward(self, x): return x.tanh()
        model = Net()
        for batch in torch.randn(99, 2).split(2):
            y = model(batch)
    """
    for _ in range(3):
        session.thunder(cell, "--executors torch")
    assert captures.count("model (line 6)") == 2


def test_a_rerun_can_be_measured_on_its_new_model(session):
    session.thunder(TRAINING)
    session.thunder(TRAINING)
    gc.collect()
    assert session.shown[0].last.example_inputs.native_call() is not None


@pytest.mark.parametrize("change", ["scale = 3", "Base.shift = 5"])
def test_a_redefined_class_that_means_something_else_is_compiled_again(session, change):
    cell = """
        class Scaled(Base):
            factor = scale

            def forward(self, x, power=scale):
                return x * self.factor + self.shift + power

        y = Scaled()(x)
    """
    session.run("class Base(nn.Module): shift = 1\nscale = 2")
    session.thunder(cell)
    session.run(change)
    eager, ours = session.both(cell)
    assert_same(ours["y"], eager["y"])
    assert session.shown[0].misses == 2


def test_a_function_edited_in_another_cell_is_compiled_again_however_often(session):
    for factor in range(budget.MIN_CACHE_ENTRIES + 2):
        session.run(f"def f(x): return x * {factor}")
        session.thunder("y = f(x)", "--strict --executors torch")
        assert_same(session["y"], session["x"] * factor)
        assert session.shown


def test_slices_by_the_loop_counter_do_not_recompile(session):
    eager, ours = session.both("""
        rows, total = list(x), 0 * b
        for i in range(1, 12):
            total = total + (x[i + 1] - x[i - 1]).tanh() * rows[i] + x[i : i + 2].sum(0)
    """)
    assert_same(ours["total"], eager["total"])
    assert {(each.misses, each.hits) for each in session.shown} == {(1, 0), (1, 10)}


def test_an_index_that_changes_between_two_statements(session):
    eager, ours = session.both("""
        for i in range(2):
            y = x[i] * 2
            i = y.shape[0]
            z = x[i] * 3 + y
    """)
    assert_same(ours["z"], eager["z"])
    assert session.shown


@pytest.mark.parametrize(
    "statement",
    [
        "y = (x * 2 + 1).sum().item()",
        "y = []; y.append(torch.tanh(x) * 2)",
        "y = [torch.tanh(row) * 2 for row in x]",
        "y = {}; y['k'] = x * 2",
        "y: torch.Tensor = x * 2",
        "y = f'{(x * x).max():.3f}'",
        "with torch.no_grad():\n    if x.ndim: y = x * 2",
        "y = x.clone(); y += 1; y, *rest = y * 2, y - 1",
    ],
)
def test_arithmetic_inside_other_code(session, statement):
    eager, ours = session.both(statement, "--strict")
    assert_same(ours["y"], eager["y"])
    assert kernels(session.shown[0])


def test_a_span_is_split_where_capture_ends(session):
    eager, ours = session.both("""
        def detour(t):
            return torch.from_numpy(t.numpy() + 1)

        p = x * 2
        q = p.tanh()
        r = detour(q)
        s = r * 3
        t = s.exp()
    """)
    assert_same(ours["t"], eager["t"])
    assert {function.name for function in session.shown} == {"q (lines 5-6)", "t (lines 8-9)"}


@pytest.mark.parametrize(
    "cell",
    [
        "def f(t): return t + p\np = x * 2\ny = f(p * 3)",
        "def f(t): return t + globals()['p']\np = x * 2\ny = f(p * 3)",
        "def f(t):\n    global p\n    p = t * 5\n    return t\np = x * 2\nq = f(x * 3)\ny = p + q",
        "def f(t):\n    global p\n    p = t * 5\n    return t\nz = x * 2\npass\ny = f(z) + p",
    ],
)
def test_a_callee_shares_the_variables_of_the_cell(session, cell):
    for _ in range(2):  # A callee's assignment is an effect, so that run is not split.
        session.run("p = x - 1")
        eager, ours = session.both(cell)
        assert_same((ours["y"], ours["p"]), (eager["y"], eager["p"]))
    assert session.shown


def test_making_data_and_models_is_not_even_captured(session, captures, capsys):
    session.thunder("""
        import math
        def load(): return list(range(3))
        data, noise = load(), torch.randn(4, 4) * 0.1
        model = nn.Sequential(nn.Linear(8, 8)).to("cpu").eval()
        optimizer = torch.optim.SGD(model.parameters(), lr=math.sqrt(0.01))
        pairs = torch.utils.data.TensorDataset(x)

        class Transformed(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, at): return model(x[at])

        batches = list(torch.utils.data.DataLoader(Transformed()))
    """)
    assert captures == []
    assert "nothing was compiled" in capsys.readouterr().out


def test_shapes_that_never_repeat_become_symbols(session, captures):
    eager, ours = session.both(
        """
        model, ys = nn.Tanh(), []
        for rows in x.split([2, 3, 1, 4, 6]) + x.split([5, 11]):
            y = model(rows) * 2
            ys.append(y)
        """
    )
    assert_same(ours["ys"], eager["ys"])
    assert captures.count("model (line 4)") == 2
    assert session.shown[0].hits == 5


def test_pinned_shapes_that_never_repeat_go_back_to_python(session, captures, recwarn):
    eager, ours = session.both(
        """
        class RowByRow(nn.Module):
            def forward(self, rows):
                return torch.stack([row.tanh() for row in rows])
        model, ys = RowByRow(), []
        for rows in x.split([1, 2, 3, 4, 6]) + x.split([5, 11]):
            y = model(rows) * 2
            ys.append(y)
        """,
        "--executors torch",
    )
    assert_same(ours["ys"], eager["ys"])
    assert captures.count("model (line 7)") == 4
    assert "RowByRow" not in captures
    assert session.shown[0].events[-1].kind == "limit"
    assert not recwarn


def test_batches_drawn_at_random_do_not_hold_up_the_model(session):
    eager, ours = session.both("""
        def get_batch(): return torch.stack([x[i : i + 2] for i in torch.randint(14, (4,))])
        model = nn.Tanh()
        for _ in range(8):
            batch = get_batch()
            y = model(batch) * 2
    """)
    assert_same(ours["y"], eager["y"])
    assert (session.shown[0].misses, session.shown[0].hits) == (1, 6)


def test_a_long_loop_in_a_function_is_not_unrolled(session, capsys):
    session.thunder("def f(x):\n    for _ in range(5000): x = x + 1\n    return x\ny = f(x)")
    assert "longer than 3,000 operations" in capsys.readouterr().out
    assert_same(session["y"], session["x"] + 5000, rtol=1e-5, atol=0)


def test_what_the_user_jitted_keeps_its_own_cache(session):
    session.thunder("fast = thunderlab.jit(lambda t: t * 2 + 1)\ny = fast(x)")
    assert thunderlab.cache_misses(session["fast"]) == 1


def test_the_function_with_the_most_work_comes_first(session):
    session.thunder("small = b * 2\npass\nlarge = x * 2")
    assert [function.name for function in session.shown] == ["large (line 4)", "small (line 2)"]


def test_a_toggle_holds_for_the_next_run(session):
    session.thunder("y = x * 2 + 1", "--name view")
    thunderlab.set_executors(session["view"], ["torch"])
    session.thunder("y = x * 2 + 1", "--name view")
    assert thunderlab.cache_hits(session["view"]) == 1
    assert kernels(session["view"]) == []


def test_name_binds_the_explorer(session):
    session.thunder("y = x * 2 + 1", "--name view --executors c,torch")
    view = session["view"]
    assert thunderlab.explore(view) is view
    assert "c_fusion_0" in str(thunderlab.last_traces(view)[-1])
    assert view.report["timings"] is not None
    session.thunder("y = 1", "--name view")
    assert session["view"] is None


def test_deleted_tensors_and_models_are_freed(session):
    session.thunder(TRAINING + "    y = [model][0](torch.randn(4, 8))\n    z = x * 2")
    names = "model", "x", "z", "inputs", "loss"
    references = [weakref.ref(session[name]) for name in names]
    references.append(weakref.ref(session["model"].a.weight))
    session.run(f"del {', '.join(names)}, optimizer, loader, error, y")
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_strict_raises_with_the_reason(session):
    result = session.attempt("%%thunder --strict\ndef f(t): return t.numpy()\ny = f(x * 2)")
    assert isinstance(result.error_in_exec, compiled.FallbackError)
    assert "t.numpy()" in str(result.error_in_exec)


def test_check_raises_on_a_wrong_result(session, monkeypatch):
    run = compiled.CacheEntry.run
    monkeypatch.setattr(compiled.CacheEntry, "run", lambda *call: [t + 1 for t in run(*call)])
    result = session.attempt("%%thunder --check\ny = x * 2")
    assert isinstance(result.error_in_exec, compiled.MismatchError)


@pytest.mark.parametrize(
    ("options", "valid"),
    [("--executors cc", "triton"), ("--fast", "--strict"), ("--name 1x", "name"), ("c", "--check")],
)
def test_bad_options_run_nothing(session, options, valid):
    error = session.attempt(f"%%thunder {options}\nran = True").error_in_exec
    assert isinstance(error, UsageError)
    assert valid in str(error)
    assert "ran" not in session.shell.user_ns


def test_plain_ipython_gets_a_text_summary(shell, capsys):
    shell.run_cell("%%thunder\ny = F.gelu(x @ w + b)").raise_error()
    printed = capsys.readouterr().out
    assert printed.startswith("thunderlab: y (line 2)")
    assert "match eager" in printed
    assert torch.nn.Module._compiled_call_impl is None


def test_a_printed_trace_names_cells_by_their_number(session):
    number = session.shell.execution_count
    session.run("def wave(x):\n    return x.sin() * 2")
    session.thunder("y = wave(x)", "--name view")
    for trace in thunderlab.last_traces(session["view"]):
        assert f"# Cell [{number}]:2: return x.sin() * 2" in str(trace)


def test_a_break_inside_the_users_function_costs_only_its_line(session):
    session.run("""
        import time

        def timed(t):
            global p
            h = (t * 2).sin()
            p = p + 1
            time.sleep(0)
            return (h * 3).tanh()

        p = x - 1
    """)
    for _ in range(2):
        session.run("p = x - 1")
        eager, ours = session.both("y = timed(x) + p")
        assert_same((ours["y"], ours["p"]), (eager["y"], eager["p"]))
    session.run(
        "def timed(t):\n    h = (t * 2).sin()\n    time.sleep(0)\n    return (h * 3).tanh()"
    )
    eager, ours = session.both("y = timed(x) + p")
    assert_same(ours["y"], eager["y"])
    assert len(session.shown) == 2 and all(map(kernels, session.shown))
