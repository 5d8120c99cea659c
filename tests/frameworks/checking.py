"""What every program must do, under each of the four ways in."""

import functools

import pytest
import torch

from tests.frameworks import running

WAYS = running.record, running.magic, running.command_line, running.jit
MAX_COMPILATIONS = 6


@functools.cache
def _in_eager(program, steps, counted):
    return running.run(program, running.eager, steps, counted)


def cases(in_depth, ways=WAYS):
    """`in_depth` says by which way each program runs for 20 steps. By the others it runs for 6."""
    return pytest.mark.parametrize(
        ("program", "way", "steps"),
        [
            pytest.param(program, way, 20 if way is chosen else 6, id=f"{program}-{way.__name__}")
            for program, chosen in in_depth.items()
            for way in ways
        ],
    )


def assert_follows_eager(program, way, steps, *, opens_on, mode="train"):
    counted = range(steps - 2, steps - 1)
    expected, found = _in_eager(program, steps, counted), running.run(program, way, steps, counted)
    assert len(expected.results) >= steps
    torch.testing.assert_close(found.results, expected.results, rtol=1e-4, atol=1e-5)

    left_to_eager = found.work.by_operator
    assert left_to_eager.total() < 0.1 * expected.work.by_operator.total(), left_to_eager
    assert 0 < len(found.compilations) <= MAX_COMPILATIONS, found.compilations

    report = found.report
    (main,) = (each for each in report["calls"] if each["id"] == report["call"])
    assert main["mode"] == mode and main["name"].startswith(opens_on), report["calls"]
    if way is not running.jit and mode == "train":
        assert report["run"]["steps"] == steps
