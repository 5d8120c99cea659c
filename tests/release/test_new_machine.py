"""Installs, and the docs' commands, in new environments. They need git, npm and a package index."""

import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from tests.release.pages import ON_LOOPBACK, PAGES, ROOT, commands

pytestmark = pytest.mark.slow

OPENS_JUPYTERLAB, RUNS_THE_TESTS = commands("README.md")
# The first that a command starts with gives further arguments, which shorten its run.
SHORTER = {
    "python -m tests.fuzz.resized_operators": "-k '^softmax$'",
    "python -m tests.fuzz.": "--minutes 0.02",
    "python benchmarks/cpu.py": "-k softmax --contenders thunderlab --rounds 1",
    "python benchmarks/generate.py": "--contenders thunderlab --tokens 2 --rounds 1",
    "python benchmarks/startup.py": "--tokens 2 --steps 20",
    "pytest tests/browser": "-k test_cell_shows_a_region",
}
USES_THE_INSTALL = """
import sys, torch, thunderlab
assert thunderlab.__file__.startswith(sys.prefix)
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU())
fast, x = thunderlab.jit(model, fallback=False), torch.randn(64, 256)
torch.testing.assert_close(fast(x), model(x))
view = thunderlab.explore(fast)
assert {kernel["executor"] for kernel in view.report["kernels"]} >= {"c"}
view.save("report.html")
assert "thunderlab" in torch.compiler.list_backends()
"""


def run(command, folder, environment=None):
    """In a shell that knows nothing of this environment, other than where npm is."""
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=variables(folder, environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


def variables(folder, environment=None):
    dropped = ("PYTHONPATH", "VIRTUAL_ENV", "THUNDERLAB_", "JUPYTER", "PYTEST_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    own = ("THUNDERLAB_CACHE_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    kept |= {name: str(folder.parent / name) for name in own}
    kept["PIP_COMPILE"] = "0"  # Most of an install's time, for modules that are never imported.
    if environment is not None:
        kept["PATH"] = f"{environment / 'bin'}{os.pathsep}{kept['PATH']}"
        kept["VIRTUAL_ENV"] = str(environment)
    return kept | ON_LOOPBACK | {"PYTHON": str(Path(sys.executable).resolve())}


def new_clone(folder):
    """A repository of the files as they are now, committed or not."""
    clone = folder / "clone"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    identity = "-c user.name=test -c user.email=test@example.invalid"
    run(f"git init -q && git add -A && git {identity} commit -qm copy", clone)
    return clone


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    yield new_clone(folder)
    shutil.rmtree(folder)  # Gigabytes


def test_the_first_command_opens_jupyterlab_and_its_notebook_runs(clone):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex(16)
    options = f"--no-browser --ip=127.0.0.1 --port={port} --IdentityProvider.token={token}"
    command, log = shlex.split(f"{OPENS_JUPYTERLAB} {options}"), clone.parent / "server.log"
    direct, page = urllib.request.build_opener(urllib.request.ProxyHandler({})), ""
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=clone, env=variables(clone), stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 1200
        while not page and server.poll() is None and time.monotonic() < deadline:
            try:
                with direct.open(f"http://127.0.0.1:{port}/lab?token={token}", timeout=30) as reply:
                    page = reply.read().decode()
            except OSError:
                time.sleep(1)
    finally:
        server.terminate()
        server.wait()
    assert '"name": "thunderlab"' in page, log.read_text()[-5000:]
    shutil.copytree(clone / "notebooks", copy := clone.parent / "notebooks")
    run("jupyter execute --inplace 01-first-look.ipynb", copy, clone / ".venv")
    assert "match eager" in (copy / "01-first-look.ipynb").read_text()


@pytest.fixture(scope="module")
def tested(clone):
    return run(f"{RUNS_THE_TESTS} tests/runtime/test_jit.py", clone)


def test_the_second_command_runs_the_tests(tested):
    assert " passed" in tested.splitlines()[-1]


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if commands(page)])
def test_the_commands_of_a_page_run_in_order(page, clone, tested):
    for command in commands(page):
        further = [more for start, more in SHORTER.items() if command.startswith(start)]
        run(" ".join([command, *further[:1]]), clone, clone / ".venv")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_compiles_and_has_the_viewer(source, tmp_path):
    clone, folder, environment = new_clone(tmp_path), tmp_path / "work", tmp_path / "environment"
    folder.mkdir()
    run(f'"$PYTHON" -m venv {shlex.quote(str(environment))}', folder)
    run('pip install --quiet "torch==${TORCH_VERSION:-2.13.0}"', folder, environment)
    if source == "wheel":
        run("pip wheel --quiet --no-deps ../clone && pip install -q ./*.whl", folder, environment)
    else:
        run(f"pip install --quiet git+{clone.as_uri()}", folder, environment)
    shutil.rmtree(clone)
    run(f"python -c {shlex.quote(USES_THE_INSTALL)}", folder, environment)
    assert (folder / "report.html").stat().st_size > 100_000
    run("thunderlab run --help && ! pip show --quiet jupyterlab", folder, environment)
    run("pip install --quiet jupyterlab", folder, environment)
    listed = run("jupyter labextension list", folder, environment)
    assert any("thunderlab" in line and "OK" in line for line in listed.splitlines()), listed
    shutil.rmtree(environment)
