"""The options of a recorded run, as `%%thunder` and `thunderlab run` both spell them."""

from __future__ import annotations

import argparse
from typing import Literal

from thunderlab.executors.registry import resolve
from thunderlab.runtime.compiled import Options
from thunderlab.transforms.registry import resolve_transforms

_LISTS = {
    "--executors": "the back ends to use, in order of preference",
    "--transforms": "the transforms to apply, in order: autocast, int8, recompute or yours",
}
_FLAGS = {
    "--dynamic": "make sizes and numbers symbols from the first call",
    "--strict": "raise where tensor work cannot be compiled",
    "--check": "raise if a new compilation's results differ from eager's",
    "--catch-nan": "wait for the GPU at each check, to find the first NaN's operation",
}


def add_options(parser: argparse.ArgumentParser, words_in_a_list: Literal[1, "+"]) -> None:
    for name, text in _LISTS.items():
        parser.add_argument(name, nargs=words_in_a_list, metavar="NAME,NAME", help=text)
    for name, text in _FLAGS.items():
        parser.add_argument(name, action="store_true", help=text)


def options_from(given: argparse.Namespace) -> Options:
    """Raises ValueError for an unknown executor or transform."""
    named = given.executors and " ".join(given.executors).replace(",", " ").split()
    return Options(
        resolve(named),
        resolve_transforms(",".join(given.transforms or ())),
        fallback=not given.strict,
        check=given.check,
        dynamic=given.dynamic or None,
        named_executors=tuple(named or ()),
    )
