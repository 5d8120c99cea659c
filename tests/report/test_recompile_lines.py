"""Every recompile points at a line on which the user can act."""

import json

import pytest
import torch
from torch import nn

import thunderlab
from tests.report.programs import text_of
from thunderlab.report.document import wording


def picking(x, index, mode="plain"):
    scale = 2 if x.sum() > 0 else 3
    try:
        return x[index] * scale if mode else x
    except IndexError:
        return x


def another_shape(fast, index):
    fast(torch.ones(4, 2), index)


def another_mode(fast, index):
    with torch.no_grad():
        fast(torch.ones(3), index=index)


def another_value(fast, index):
    fast(-torch.ones(3), index)


def an_error(fast, index):
    fast(torch.ones(3), index + 7)


@pytest.mark.parametrize(
    ("again", "expected"),
    [
        (another_shape, "fast(torch.ones(4, 2), index)"),
        (another_mode, "fast(torch.ones(3), index=index)"),
        (another_value, "scale = 2 if x.sum() > 0 else 3"),
        (an_error, "fast(torch.ones(3), index + 7)"),
    ],
)
def test_the_line_is_the_read_or_else_the_call(again, expected):
    fast, index = thunderlab.jit(picking, executors=["torch"]), torch.tensor([0])
    fast(torch.ones(3), index)
    again(fast, index)
    report = thunderlab.explore(fast).current()
    assert [text_of(report, event["line"]) for event in report["events"]] == [expected]


def test_a_library_module_is_not_blamed_for_its_callers_shape():
    fast = thunderlab.jit(nn.Sequential(nn.Linear(2, 2)), executors=["torch"])
    for rows in (3, 4):
        fast(torch.ones(rows, 2))
    report = thunderlab.explore(fast).current()
    assert text_of(report, report["events"][0]["line"]) == "fast(torch.ones(rows, 2))"


def test_a_saved_report_has_the_calling_lines_place_but_not_its_text(tmp_path):
    fast, index = thunderlab.jit(picking, executors=["torch"]), torch.tensor([0])
    fast(torch.ones(3), index, "a first password")
    fast(torch.ones(3), index, "a second password")
    thunderlab.explore(fast).save(tmp_path / "report.json")
    text = (tmp_path / "report.json").read_text()
    report = json.loads(text)
    assert "password" not in text
    place = wording.line_place(report, report["events"][0]["line"])
    assert place.startswith("test_recompile_lines.py:")


def test_an_attribute_hook_is_no_line_to_act_on():
    class Config:
        mode = "add"

        def __getattribute__(self, name):
            return super().__getattribute__(name)

    fast = thunderlab.jit(lambda x, config: x + len(config.mode), executors=["torch"])
    for Config.mode in ("add", "multiply"):
        fast(torch.ones(3), Config())
    report = thunderlab.explore(fast).current()
    assert text_of(report, report["events"][0]["line"]) == "fast(torch.ones(3), Config())"
