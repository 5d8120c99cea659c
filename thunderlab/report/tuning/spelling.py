"""A choice of executors and transforms, as the user would write it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from thunderlab.executors.registry import default_executors, resolve, skip_of
from thunderlab.runtime.compiled import Options
from thunderlab.transforms.registry import name_of
from thunderlab.util.registry import DEFAULT


def _shortest(names: Sequence[str]) -> list[str]:
    usual = default_executors()
    added = [name for name in names if name not in usual]
    last = [name for name in added if skip_of(name) or name == "cudagraphs"]
    short = [*(name for name in added if name not in last), DEFAULT, *last]
    return short if resolve(short) == tuple(names) else list(names)


def jit_arguments(options: Options) -> dict[str, Any]:
    arguments: dict[str, Any] = {"executors": _shortest(options.executors)}
    if options.transforms:
        arguments["transforms"] = list(options.transforms)
    if options.dynamic is not None:  # A region's signature holds its sizes or their symbols.
        arguments["dynamic"] = options.dynamic
    return arguments


def jit_text(options: Options) -> str:
    """A transform that is not registered stands there by its own name, unquoted."""

    def spelled(value: Any) -> str:
        if type(value) is not list:
            return repr(value)
        return f"[{', '.join(json.dumps(x) if type(x) is str else name_of(x) for x in value)}]"

    return ", ".join(f"{key}={spelled(value)}" for key, value in jit_arguments(options).items())


def magic_line(options: Options) -> str:
    words = ["%%thunder"]
    if (executors := _shortest(options.executors)) != [DEFAULT]:
        words += "--executors", ",".join(executors)
    if named := [each for each in options.transforms if isinstance(each, str)]:
        words += "--transforms", ",".join(named)
    return " ".join([*words, "--dynamic"] if options.dynamic else words)
