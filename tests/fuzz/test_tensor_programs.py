import collections

import pytest

from tests.fuzz.surroundings import SURROUNDINGS
from tests.fuzz.tensor_programs import Case, difference, fuzz, observe, surrounded


@pytest.mark.parametrize(
    ("executors", "seeds"), [(["torch"], range(150)), (None, range(150, 190))], ids=["torch", "all"]
)
def test_random_programs_match_eager(executors, seeds):
    tally = collections.Counter()
    assert "\n".join(fuzz(seeds, executors, tally=tally)) == ""
    assert tally["calls compared"] > 2 * len(seeds)
    assert all(tally[name] for name in (*SURROUNDINGS, "calls that differentiate"))
    assert executors or tally["command buffers"] > len(seeds) // 4


@pytest.mark.parametrize(
    ("executors", "seeds"), [(["torch"], range(50)), (None, range(50, 66))], ids=["torch", "all"]
)
def test_random_programs_match_eager_as_their_shapes_change(executors, seeds):
    tally = collections.Counter()
    assert "\n".join(fuzz(seeds, executors, tally=tally, resize=True)) == ""
    assert tally["resized calls that hit"] > len(seeds)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: [x.sin() * 1.01],
        lambda x: [x.sin().detach() + x - x.detach()],
        lambda x: [x.T.contiguous().sin().T],
    ],
    ids=["values", "gradient", "strides"],
)
def test_the_comparison_notices(wrong):
    case = Case(0, ("data([3, 4], torch.float32).requires_grad_()",), ("t0 = x0.sin()",), ("t0",))

    def eager():
        return observe(case, surrounded(case, case.load()[1])[1], 0, "cpu")

    assert difference(case, eager(), eager(), eager) is None
    assert difference(case, observe(case, surrounded(case, wrong)[1], 0, "cpu"), eager(), eager)
