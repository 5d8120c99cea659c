"""Warnings and logging say what eager's would, from the same line."""

import logging
import warnings

import pytest
import torch

import thunderlab
from tests.support import assert_same

X = torch.ones(2)


def jit(function, fallback=False):
    return thunderlab.jit(function, fallback=fallback, executors=["torch"])


@pytest.mark.parametrize("stacklevel", [1, 2])
def test_a_filter_decides_whether_a_warning_raises(stacklevel):
    def careful(x):
        try:
            warnings.warn("old way", FutureWarning, stacklevel=stacklevel)
        except FutureWarning as error:
            return x * len(str(error))
        return x

    fast = jit(careful)
    for options in ({"message": "new"}, {"module": __name__}, {"category": UserWarning}, {}):
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", **options)
            assert_same(fast(X), careful(X))
    assert thunderlab.cache_hits(fast) == 2


def test_an_uncaught_warning_stops_the_call_where_eager_stops():
    def halfway(x):
        x.add_(1)
        warnings.warn("stop", stacklevel=1)
        x.add_(1)

    fast, x = jit(halfway), torch.zeros(1)
    with warnings.catch_warnings(action="ignore"):
        fast(x)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        fast(x)
    assert x.item() == 3


def test_the_call_may_turn_its_own_warning_into_an_error():
    def strict(x):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                warnings.warn("old", stacklevel=1)
            except UserWarning:
                return x * 2
        return x

    fast = jit(strict)
    assert_same([fast(X), fast(X)], [X * 2] * 2)


def test_a_warning_can_blame_the_caller():
    def deprecated(x):
        warnings.warn("old", stacklevel=2)

    with pytest.warns(UserWarning, match="old") as caught:
        for each in (deprecated, *[jit(deprecated)] * 2):
            each(X)
    assert len(caught) == 3 and len({(each.filename, each.lineno) for each in caught}) == 1


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        place = record.filename, record.lineno, record.funcName
        self.lines.append((record.getMessage(), getattr(record, "tags", [])[:], *place))


class Progress:
    step = 0

    def __str__(self):
        return f"step {self.step}"


def logged(compile, program):
    logger, handler = logging.Logger("private"), Lines()
    logger.addHandler(handler)
    fast, results = compile(program), []
    for at, level in enumerate((logging.INFO, logging.INFO, logging.WARNING, logging.INFO)):
        logger.setLevel(level)
        logger._cache.clear()  # Only a logger that the manager knows has this done for it.
        results.append(fast(X * at, logger, handler))
    return results, handler.lines


def test_records_hold_their_arguments_as_they_were():
    def program(x, logger, _):
        sizes, progress = {"seen": [1]}, Progress()
        logger.info("%s %s %.1f", sizes, x, x.sum().item(), extra={"tags": sizes["seen"]})
        logger.warning("%(seen)s", sizes)
        logger.warning("at %s", progress)
        sizes["seen"].append(2)
        progress.step += 1
        return x.add_(1)

    assert_same(logged(jit, program), logged(lambda each: each, program))


def test_a_call_that_reads_its_own_log_runs_natively():
    def program(x, logger, handler):
        logger.warning("one more")
        return x * len(handler.lines)

    ours = logged(lambda each: jit(each, fallback=True), program)
    assert_same(ours, logged(lambda each: each, program))


@pytest.mark.parametrize("program", [torch.tensor, lambda x: x[:1].var()])
def test_a_warning_from_torchs_c_code_comes_on_every_call(program):
    fast = jit(lambda x: program(x), fallback=True)
    for _ in range(3):
        with pytest.warns(UserWarning, match="copy construct|degrees of freedom") as caught:
            fast(X)
        assert len(caught) == 1
    assert thunderlab.cache_hits(fast) == 2
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        fast(X)
