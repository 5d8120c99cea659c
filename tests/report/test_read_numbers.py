"""Capture tells the report whether Python saw a tensor's numbers, and redaction goes by that."""

import json

import pytest
import torch

import thunderlab
from thunderlab.report.export.redaction import redacted

SECRET = 7000 + 341


def report_of(program, **options):
    fast = thunderlab.jit(program, executors=["torch"], fallback=False, **options)
    fast(torch.ones(3), torch.tensor(SECRET))
    return thunderlab.explore(fast).current()


@pytest.mark.parametrize(
    ("program", "dynamic", "expected"),
    [
        (lambda x, n: x * n.tolist(), None, True),
        (lambda x, n: x.new_ones(n.item()), True, True),
        (lambda x, n: x * n.item(), None, False),  # It stays a tensor.
        (lambda x, n: x + 1 if n > 0 else x, None, False),
        (lambda x, n: x + 1 if torch.equal(x, x) else x, None, False),
    ],
)
def test_the_field_says_whether_numbers_were_read(program, dynamic, expected):
    assert report_of(program, dynamic=dynamic)["read_numbers"] is expected


def test_numbers_are_hidden_whatever_the_check_is_called():
    text = json.dumps(report_of(lambda x, n: x * n.tolist())["stages"])
    assert "check_value" in text and str(SECRET) in text
    report = report_of(lambda x, n: x * n.tolist())
    report = {**report, "stages": json.loads(text.replace("check_value", "renamed"))}
    assert not any(str(SECRET) in stage.get("text", "") for stage in redacted(report)["stages"])


def test_numbers_are_hidden_in_a_report_without_the_field():
    report = dict(report_of(lambda x, n: x * n.tolist()), version=1)
    del report["read_numbers"]
    assert not any(str(SECRET) in stage.get("text", "") for stage in redacted(report)["stages"])
