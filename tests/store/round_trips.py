"""Runs every pass as usual, and then the pickled copy of what they made. No disk is involved."""

import ctypes

from thunderlab.executors.native import toolchain
from thunderlab.runtime import pipeline
from thunderlab.runtime.autograd import lazy_backward
from thunderlab.runtime.store import entries, pickling
from thunderlab.runtime.store.fingerprint import Unstorable
from thunderlab.util import dependencies


def assert_holds_no_address(content):
    """In this process it would still work, and in another it would crash."""
    for library in list(toolchain._records):
        for name, function in vars(library).items():
            if isinstance(function, library._FuncPtr):
                address = ctypes.cast(function, ctypes.c_void_p).value
                for spelling in (address.to_bytes(8, "little")[:6], str(address).encode()):
                    assert spelling not in content, f"use native.FunctionAddress for `{name}`"


def run_pickled_copies(monkeypatch):
    """Returns a list that gets, for each compilation, None or why it could not be stored."""
    refusals = []

    def stored(shared, setup, more, run_passes):
        with dependencies.collecting() as read:
            result = run_passes()
        if not (read.may_be_stored and entries.can_be_stored(shared, setup)):
            return result, False
        try:
            given = entries.fingerprint_of(shared, setup, more)
            content = pickling.dumps(result, given)
        except Unstorable as refusal:
            refusals.append(str(refusal))
            return result, False
        assert_holds_no_address(content)
        refusals.append(None)
        return pickling.loads(content, given), True

    for module in (pipeline, lazy_backward):
        monkeypatch.setattr(module, "stored", stored)
    return refusals
