"""The tutorials are stored ready to run, and each one does what its text says."""

import base64
import functools
import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient

from thunderlab.jupyter.comm.snapshot import MIME_TYPE

FOLDER = Path(__file__).parents[2] / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
PACKAGES = {"PIL", "diffusers", "numpy", "thunderlab", "torch", "transformers", "triton"}

each_notebook = pytest.mark.parametrize("name", NAMES)
slow = pytest.mark.slow


def read(name, folder=FOLDER):
    return nbformat.read(folder / f"{name}.ipynb", as_version=4)


def cells_of(notebook, kind):
    return [cell for cell in notebook.cells if cell.cell_type == kind]


@each_notebook
def test_it_is_stored_ready_to_run(name):
    notebook = read(name)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    assert notebook.cells[0].source.startswith("# ")
    assert not any(cell.outputs or cell.execution_count for cell in cells_of(notebook, "code"))


@each_notebook
def test_it_imports_only_what_is_installed_for_it(name):
    code = "\n".join(cell.source for cell in cells_of(read(name), "code"))
    imported = set(re.findall(r"^\s*(?:import|from) (\w+)", code, re.MULTILINE))
    assert imported and imported - sys.stdlib_module_names <= PACKAGES


@each_notebook
def test_its_links_lead_somewhere_and_onward(name):
    prose = "\n".join(cell.source for cell in cells_of(read(name), "markdown"))
    links = set(re.findall(r"\]\((?!https?:)([^)#]+)", prose))
    assert [link for link in links if not (FOLDER / link).exists()] == []
    assert {f"{following}.ipynb" for following in NAMES[NAMES.index(name) + 1 :][:1]} <= links


class Executed:
    """A notebook with its outputs. A cell is named by a piece of its source."""

    def __init__(self, notebook):
        self.cells = cells_of(notebook, "code")

    def outputs(self, piece):
        (cell,) = (cell for cell in self.cells if piece in cell.source)
        return cell.outputs

    def printed(self, piece):
        return "".join(each.text for each in self.outputs(piece) if each.get("name") == "stdout")

    def numbers(self, piece, pattern):
        return [float(number) for number in re.findall(pattern, self.printed(piece))]

    @property
    def warnings(self):
        outputs = (each for cell in self.cells for each in cell.outputs)
        return "".join(each.text for each in outputs if each.get("name") == "stderr")

    @property
    def viewers(self):
        """For each viewer, the summaries of its functions. It opens on the first."""
        return [[run["summary"] for run in runs] for runs in self._runs()]

    @property
    def reports(self):
        packed = (base64.b64decode(runs[0]["report"]) for runs in self._runs())
        return [json.loads(gzip.decompress(each)) for each in packed]

    @property
    def results(self):
        """What each viewer says of its results."""
        verdicts = (viewer[0]["replay"] or viewer[0]["verdict"] for viewer in self.viewers)
        return [fact["value"] for facts in verdicts for fact in facts if fact["label"] == "Results"]

    def _runs(self):
        bundles = (each.get("data", {}) for cell in self.cells for each in cell.outputs)
        return [bundle[MIME_TYPE]["runs"] for bundle in bundles if MIME_TYPE in bundle]


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """Runs a notebook once, from a copy of the folder and with an empty kernel cache."""

    @functools.cache
    def execute(name):
        if name.startswith("09"):
            pytest.importorskip("triton")
        home = tmp_path_factory.mktemp("tutorial")
        copy = shutil.copytree(FOLDER, home / "notebooks")
        client = NotebookClient(
            read(name, copy), timeout=600, resources={"metadata": {"path": copy}}
        )
        environment = os.environ | {"THUNDERLAB_CACHE_DIR": str(home / "cache")}
        del environment["THUNDERLAB_VALIDATE"]  # As a reader runs it.
        return Executed(client.execute(env=environment))

    return execute


@slow
@each_notebook
def test_it_runs_without_complaint(name, execute):
    notebook = execute(name)
    assert [run["error"] for viewer in notebook.viewers for run in viewer if run["error"]] == []
    for cell in notebook.cells:
        if cell.source.startswith("%%thunder"):
            assert [MIME_TYPE in each.get("data", {}) for each in cell.outputs].count(True) == 1
            assert MIME_TYPE in cell.outputs[-1].data
    if not name.startswith("06"):  # It shows a warning on purpose.
        assert notebook.warnings == ""


@slow
def test_01_compiles_a_function_and_a_model(execute):
    notebook = execute("01-first-look")
    assert notebook.results == ["match eager"] * 2
    assert notebook.printed("last_traces").count("_fusion_") == 1


@slow
def test_02_follows_the_norm_and_the_gelu_into_kernels(execute):
    notebook = execute("02-reading-traces")
    assert notebook.results == ["match eager"]
    assert "= layer_norm(" in notebook.printed("print(traces[0])")
    assert notebook.printed("print(decomposed)").count("= sum(") == 2
    assert re.match(r"layer_norm -> .*sum.*rsqrt", notebook.printed("decomposed.edits"))
    final = notebook.printed("print(traces[-1])")
    assert final.count("_fusion_") == 3 and "= tanh(" not in final and "del " in final
    assert notebook.printed("last_prologue_traces").count("raise Miss") == 2
    script = notebook.printed("save_script")
    assert "output 0: torch.float32 [1, 64, 768]" in script
    assert torch.cuda.is_available() or script.count("C agrees with torch") == 3


@slow
def test_03_switches_fusion_off_and_on_without_a_new_capture(execute):
    notebook = execute("03-fusion-and-toggles")
    assert notebook.results == ["match eager"] * 3
    assert "captured whole" in notebook.printed("examine")
    kernels = notebook.printed("contents = Counter")
    assert "rsqrt" in kernels and "neg" in kernels and "4 x sigmoid" in kernels
    assert "runs apart" in notebook.printed("boundaries")
    unfused = notebook.printed('["gemm"]')
    assert "Since you switched" in unfused and "; 0% of the" in unfused
    assert " 0 kernels" in notebook.printed('["torch"]')
    assert notebook.printed("cache_misses") == "captures: 1\n"
    first, restored, norm = (len(report["kernels"]) for report in notebook.reports)
    assert first == restored > norm == 1


@slow
def test_04_trains_and_recomputing_lowers_the_peak(execute):
    notebook = execute("04-training-and-memory")
    assert notebook.results == ["match eager"] * 2
    losses = notebook.numbers("optimizer.step()", r"loss (\S+)")
    assert len(losses) == 5 and losses[-1] < losses[0] / 2
    assert "cross_entropy" in notebook.printed("last_backward_traces").splitlines()[0]
    before, after = (
        notebook.numbers("view.weigh", rf"Saved for backward: {pattern} MB")[0]
        for pattern in (r"(\S+)", r"\S+ MB -> (\S+)")
    )
    assert after <= before / 2
    assert "beyond rounding" not in notebook.printed("view.weigh")
    plain, budgeted = (report["memory"] for report in notebook.reports)
    assert budgeted["peak"] - budgeted["resident"] < 0.9 * (plain["peak"] - plain["resident"])
    assert plain["steps"][0]["bytes"] < plain["steps"][-1]["bytes"] < plain["peak"]


@slow
def test_05_finds_the_line_of_the_nan_and_of_the_pin(execute):
    notebook = execute("05-a-nan-and-a-recompile")
    assert notebook.results == ["NaN or infinity", "NaN or infinity", "match eager"]
    assert re.fullmatch(r"loss 0\.\d+, gradient norm nan\n", notebook.printed("jit(closeness)"))
    diagnosis = notebook.printed("diagnose")
    line = re.search(r"infinity comes from div in the backward pass \(Cell \[1\]:(\d+)", diagnosis)
    assert "sqrt()" in notebook.cells[0].source.splitlines()[int(line[1]) - 1]
    assert notebook.numbers("for size in (3, 4)", r"(\d) compilations") == [2, 3]
    *_, cause, source = notebook.printed('report["events"]').splitlines()
    assert "batch == 3" in cause and "for sentence in hidden" in source
    assert len(notebook.numbers("def mended", r"gradient norm (0\.\d+)")) == 5
    assert notebook.printed("def mended").endswith("compilations: 1\n")


@slow
def test_06_matches_its_kernel_and_catches_the_wrong_one(execute):
    notebook = execute("06-your-own-kernel-and-pass")
    assert notebook.results == ["match eager", "differ from eager"]
    with_kernel, with_pass = notebook.reports
    for report in with_kernel, with_pass:  # Before the wrong kernel, and after it was mended.
        (swiglu,) = (each for each in report["extensions"] if each["name"] == "swiglu")
        assert len(swiglu["matches"]) == (2 if report is with_kernel else 0)  # No SiLU is left.
        assert [each["fault"] for each in swiglu["checks"]] == ["", ""]
        assert max(each["error"] for each in swiglu["checks"]) < 1e-5
    assert notebook.printed('weigh("swiglu")').count("within rounding") == 2
    (warning,) = notebook.outputs("1.05")
    assert re.search(r"dropped swiglu: .*relative error 0\.05", warning.text)
    assert notebook.warnings == warning.text
    assert notebook.printed('weigh("hard_silu")').count("beyond rounding") == 2
    assert "hard_silu" in [stage["name"] for stage in with_pass["stages"]]


@slow
def test_06_has_right_triton_kernels_for_a_gpu(tmp_path):
    pytest.importorskip("triton")
    cells = cells_of(read("06-your-own-kernel-and-pass"), "code")
    (kernels,) = (cell.source for cell in cells if "@triton.jit" in cell.source)
    script = tmp_path / "kernels.py"
    script.write_text(f"""
import torch
device = "cuda"
{kernels}
grad, a, b = (torch.randn(3, 700, requires_grad=True) for _ in range(3))
y = torch.nn.functional.silu(a) * b
torch.testing.assert_close(forward(a, b), y)
torch.testing.assert_close(backward(grad, a, b), torch.autograd.grad(y, (a, b), grad))
""")
    subprocess.run([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@slow
def test_07_writes_eagers_text_and_keeps_its_perplexity_in_int8(execute):
    notebook = execute("07-generation")
    assert notebook.results == ["match eager"]
    assert [each["mode"] for each in notebook.reports[0]["calls"]].count("prefill") == 1
    assert "decode" in notebook.viewers[0][0]["name"]
    assert notebook.printed("cache_misses").endswith("eager's: True\ncompiled: 3, reused: 61\n")
    assert "beyond rounding" in notebook.printed("view.weigh")
    exact, rounded = notebook.numbers("perplexity", r"perplexity (\S+)")
    assert exact != rounded == pytest.approx(exact, rel=0.03)


@slow
def test_08_keeps_llavas_check_and_draws_eagers_picture(execute):
    notebook = execute("08-llava-and-stable-diffusion")
    assert notebook.results == ["match eager"] * 2
    assert ", 32, " in notebook.printed("check_value")
    assert "image tokens do not match" in notebook.printed("except ValueError")
    unet, *others = (run["name"] for run in notebook.viewers[1])
    assert unet == "UNet2DConditionModel" and {"CLIPTextModel", "Decoder"} <= set(others)
    assert any("image/png" in each.get("data", {}) for each in notebook.outputs("%%thunder"))
    assert "compiled: 1, reused: 7" in notebook.printed("eager_image")
    assert notebook.numbers("eager_image", r"(\d+) of 255")[0] <= 1


@slow
def test_09_shows_real_kernels_and_times_them_only_on_a_gpu(execute):
    notebook = execute("09-gpu-kernels")
    assert notebook.results == ["match eager"] * torch.cuda.is_available()
    assert notebook.printed("def feed_forward").count("= triton_fusion_") == 4
    norm = notebook.printed("def sources")
    assert "tl.arange(0, 1024)" in norm and norm.count("tl.load") == 2 and "for " not in norm
    gradient = notebook.printed("last_backward_traces")
    assert all(word in gradient for word in ("total0", "parts0", "_finish("))
    assert "atomic" not in gradient
    assert notebook.printed("softmax").count("for column_block") == 3
    errors = notebook.numbers("def results", r"relative error (\S+)")
    assert len(errors) == 3 and max(errors) < 1e-5


@slow
def test_10_trains_on_two_ranks_and_names_the_straggler(execute):
    notebook = execute("10-several-ranks")
    assert notebook.results == ["match eager", "not measured"]  # A replay cannot communicate.
    assert max(notebook.numbers("subprocess.run", r"ddp, rank \d: loss (\S+)")) < 3
    first, second = notebook.numbers("subprocess.run", r"tensor, rank \d: loss (\S+)")
    assert first == second < 5
    assert notebook.printed('report["communication"]').startswith("Rank 1 kept the others waiting")
    assert any("all_reduce" in node["op"] for node in notebook.reports[1]["nodes"])
