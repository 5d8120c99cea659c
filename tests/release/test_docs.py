"""The docs' Python runs as a reader would run it. `test_new_machine.py` runs their commands."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

import thunderlab
from tests.release.pages import ON_LOOPBACK, PAGES, ROOT, anchors, blocks, commands, links, tokens

IN_IPYTHON = """
import json, sys, warnings
from IPython.core.interactiveshell import InteractiveShell

warnings.simplefilter("error", RuntimeWarning)  # A dropped kernel only warns.
shell = InteractiveShell.instance()
for cell in json.load(sys.stdin):
    shell.run_cell(cell).raise_error()
"""
DEFINES = r"^(import|from|def) |extend\."
TORCHRUN = f"!{sys.executable} -m torch.distributed.run"
# This page's code belongs inside the package, so it is given that file's names and then checked.
INSIDE_THE_PACKAGE = "docs/operators.md"
NAMES_OF_THE_FILE = "from thunderlab.ops.activations import *"
SOFTPLUS_IS_USED = """
import thunderlab
x = torch.linspace(-30, 200, 50, requires_grad=True)
fast = thunderlab.jit(F.softplus, fallback=False)
ours, theirs = ((y, *torch.autograd.grad(y.sum(), x)) for y in (fast(x), F.softplus(x)))
torch.testing.assert_close(ours, theirs)
assert softplus.body.__module__ == "__main__"
assert softplus in [node.op for node in thunderlab.last_traces(fast)[0].nodes]
"""


def run_cells(cells, folder):
    paths = os.pathsep.join(map(str, (ROOT, folder)))
    run = subprocess.run(
        [sys.executable, "-c", IN_IPYTHON],
        input=json.dumps(cells),
        env=os.environ | ON_LOOPBACK | {"PYTHONPATH": paths, "IPYTHONDIR": str(folder)},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("page", PAGES)
def test_no_block_is_of_a_kind_that_nothing_runs(page):
    kinds = {each.info for each in tokens(page) if each.type in ("fence", "code_block")}
    with_entry_points = {"toml"} if page == "docs/extending.md" else set()
    assert kinds <= {"python", "sh", "text"} | with_entry_points


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in links(page):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {link.partition("#")[0] for link in links("README.md")}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_of_a_page_runs_in_order(page, tmp_path):
    cells = blocks(page, "python")
    if page == INSIDE_THE_PACKAGE:
        cells = [NAMES_OF_THE_FILE, *cells, SOFTPLUS_IS_USED]
    if launches := [each for each in commands(page) if each.startswith("torchrun")]:
        (tmp_path / "docs").symlink_to(ROOT / "docs")  # The page's Python reads what they write.
        cells = [*(each.replace("torchrun", TORCHRUN, 1) for each in launches), *cells]
    run_cells(cells, tmp_path)


def test_a_failing_block_is_noticed(tmp_path):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run_cells(["x = 0", "1 / x", "x = 1"], tmp_path)


@pytest.mark.slow
def test_the_entry_points_register_the_pages_own_kernel_and_transform(tmp_path):
    (settings,) = blocks("docs/extending.md", "toml")
    code = ast.parse("\n".join(blocks("docs/extending.md", "python")))
    definitions = [text for text in map(ast.unparse, code.body) if re.search(DEFINES, text)]
    (tmp_path / "my_kernels.py").write_text("\n".join(definitions))
    (info := tmp_path / "my_kernels-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-kernels\nVersion: 1\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in tomllib.loads(settings)["project"]["entry-points"].items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in entries.items()), sep="\n", file=file)
    cell = """
import torch, thunderlab
import torch.nn.functional as F
program = lambda x: F.silu(x) * F.gelu(x)
fast = thunderlab.jit(program, ["swiglu"], ["quick_gelu"], fallback=False)
x = torch.randn(8, 8)
torch.testing.assert_close(fast(x), F.silu(x) * x * torch.sigmoid(1.702 * x))
assert "swiglu" in str(thunderlab.last_traces(fast)[-1])
"""
    run_cells([cell], tmp_path)


def test_the_architecture_pages_traces_are_the_real_ones():
    page, scope = "docs/architecture.md", {}
    (program,) = blocks(page, "python")
    exec(program, scope)
    report = thunderlab.explore(scope["fast"]).current()
    texts = [stage.get("text", "") for stage in report["stages"]]
    texts += [kernel["sources"]["c"] for kernel in report["kernels"]]
    real = {line for text in texts for line in text.splitlines()}
    shown = {line for block in blocks(page, "text") for line in block.splitlines() if line}
    assert len(shown) > 20 and shown - real == set()


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    listed = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    text = (ROOT / page).read_text(encoding="utf-8")
    for name in re.findall(r"`((?:\w+/)+(?:\w+\.(?:py|h|c|ts))?)`", text):
        is_in_the_cache = name in ("autotune/", "validated/")
        assert is_in_the_cache or any(f"/{name}" in f"/{path}" for path in listed), name
