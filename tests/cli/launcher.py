"""Imports torch once, then forks a `thunderlab` command for each line of its standard input.

The child leaves through the interpreter's own exit, so its code, signals and `atexit` are real.
"""

import gc
import importlib
import json
import os
import sys

from thunderlab.cli.main import main
from thunderlab.report.profile import timing

timing._BUDGET = 0.0
sys.modules["triton"] = None  # It would report its frozen objects as leaks at exit.
importlib.import_module("torch._dynamo")  # Each optimizer would.
gc.freeze()
while request := os.read(0, 2**16):
    arguments, folder, streams, environment = json.loads(request)
    if not (child := os.fork()):
        os.chdir(folder)
        os.environ.update(environment)
        for descriptor, name in enumerate(streams):
            os.dup2(os.open(name, os.O_RDWR), descriptor)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
        sys.exit(main(arguments))
    os.write(1, b"%d\n" % child)
    os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
os._exit(0)
