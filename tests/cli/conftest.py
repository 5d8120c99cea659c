import json
import os
import select
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATIENCE = 120


@pytest.fixture(scope="module")
def launcher():
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("launcher.py")],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as process:
        yield process


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def write(folder):
    def write_file(name, *texts):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(map(textwrap.dedent, texts)))

    return write_file


@pytest.fixture
def command(launcher, folder, tmp_path):
    """Runs `thunderlab` in `folder`, in a process of its own."""

    def run(*arguments, stdin="", **environment):
        streams = [tmp_path / name for name in ("stdin", "stdout", "stderr")]
        for stream, text in zip(streams, (stdin, "", ""), strict=True):
            stream.write_text(text)
        request = arguments, str(folder), [*map(str, streams)], environment
        launcher.stdin.write(json.dumps(request).encode())
        child = int(launcher.stdout.readline())
        if not select.select([launcher.stdout], [], [], PATIENCE)[0]:
            os.kill(child, signal.SIGKILL)
        code = int(launcher.stdout.readline())
        return subprocess.CompletedProcess(arguments, code, *(s.read_text() for s in streams[1:]))

    return run
