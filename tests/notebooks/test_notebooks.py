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
from thunderlab.report.run.comparison import MIME_TYPE as COMPARISON

FOLDER = Path(__file__).parents[2] / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
PACKAGES = {"PIL", "diffusers", "numpy", "thunderlab", "torch", "transformers", "triton"}
HELPERS = {path.stem for path in FOLDER.glob("*.py")}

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
    assert imported and imported - sys.stdlib_module_names <= PACKAGES | HELPERS


@each_notebook
def test_its_links_lead_somewhere_and_onward(name):
    prose = "\n".join(cell.source for cell in cells_of(read(name), "markdown"))
    links = set(re.findall(r"\]\((?!https?:)([^)#]+)", prose))
    assert [link for link in links if not (FOLDER / link).exists()] == []
    assert {f"{following}.ipynb" for following in NAMES[NAMES.index(name) + 1 :][:1]} <= links


def test_the_first_lists_all_the_others():
    listed = re.findall(r"\]\((\d\d-[\w-]+)\.ipynb\)", read(NAMES[0]).cells[-1].source)
    assert listed == NAMES[1:]


class Executed:
    """A notebook with its outputs. A cell is named by a piece of its source."""

    def __init__(self, notebook):
        self.cells = cells_of(notebook, "code")

    def outputs(self, piece):
        (cell,) = (cell for cell in self.cells if piece in cell.source)
        return cell.outputs

    def printed(self, piece):
        return "".join(each.text for each in self.outputs(piece) if each.get("name") == "stdout")

    def compared(self, piece):
        """The comparison that a cell displays."""
        bundles = (each.get("data", {}) for each in self.outputs(piece))
        (found,) = (bundle[COMPARISON] for bundle in bundles if COMPARISON in bundle)
        return found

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
        if name.endswith("gpu-kernels"):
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
    if "own-kernel" not in name:  # It shows a warning on purpose.
        assert re.sub(r".*profiler_(start|stop)\n?", "", notebook.warnings).strip() == ""


@slow
def test_01_compiles_a_function_and_a_model(execute):
    notebook = execute("01-first-look")
    assert notebook.results == ["match eager"] * 2
    assert notebook.printed("last_traces").count("_fusion_") == 1
    assert notebook.reports[0]["calls"][0]["calls"] == 50


@slow
def test_02_names_the_loaders_line_and_finds_the_fix_faster(execute):
    notebook = execute("02-why-is-my-training-slow")
    assert notebook.results == ["match eager"] * 2
    data, *model = notebook.numbers("before.report", r"(?m)^ *\w+ +(\S+) ms$")
    assert len(model) == 3 and data > sum(model)
    assert re.search(r"Data loading .*: ids = .*WORD\.findall", notebook.printed("before.report"))
    before, after = (report["run"] for report in notebook.reports)
    assert before["steps"] == after["steps"] == 40
    parts = {part: time["median"] for part, time in after["step"]["parts"].items()}
    assert parts["forward"] + parts["backward"] > sum(parts.values()) / 2
    comparison = notebook.compared("thunderlab.compare")
    assert comparison["verdict"] == "faster"
    assert change_in_a_step(comparison, "data loading").endswith("less")


def change_in_a_step(comparison, part):
    (group,) = (each for each in comparison["groups"] if each["title"] == "Time per step")
    return next(each["difference"] for each in group["changes"] if each["label"] == part)


@slow
def test_03_finds_the_lines_of_the_nan_the_pin_and_the_break(execute):
    notebook = execute("03-nans-recompiles-and-graph-breaks")
    assert notebook.results == ["NaN or infinity", *["match eager"] * 3]
    diagnosis = notebook.printed("diagnose")
    assert diagnosis.startswith("step 7\n")
    line = re.search(r"infinity comes from div in the backward pass \(Cell \[2\]:(\d+)", diagnosis)
    assert "sqrt()" in notebook.cells[1].source.splitlines()[int(line[1]) - 1]
    expected, _, cause, source = notebook.printed("def show_events").splitlines()
    assert expected.startswith("step 3") and "batch == 5" in cause and "for row in" in source
    cause, source = notebook.printed("show_events(broken").splitlines()
    assert "numpy" in cause and "np.median" in source
    parts = [each for each in notebook.reports[2]["calls"] if each["mode"] != "optimizer"]
    assert [each["calls"] for each in parts] == [12, 12]
    assert (
        notebook.printed("well.report") == "first NaN: None\ncompiled: 1, reused: 20\nmedians: 21\n"
    )


@slow
def test_04_fails_on_the_slowdown_and_names_the_straggler(execute):
    notebook = execute("04-scripts-and-ranks")
    assert notebook.results == ["match eager"] * 2
    before, after = (
        notebook.numbers(f"-o {each}", r"loss (\d\S+)") for each in ("before", "after")
    )
    assert len(before) == 1 and before == after
    compared = notebook.printed("thunderlab compare")
    assert re.search(r"more +other Python", compared) and "exit code 1" in compared
    script, ranks = notebook.reports
    sampled = [text_of(script, each["line"]) for each in script["run"]["hot_lines"]]
    assert any("torch.save" in line for line in sampled)
    assert "Wrote ranks.html" in notebook.printed("thunderlab view")
    assert notebook.printed('report["communication"]').startswith("Rank 1 kept the others waiting")
    assert ranks["communication"]["rank"] == 1 and ranks["run"]["steps"] == 20


def text_of(report, position):
    line = report["lines"][position]
    source = report["sources"][line["source"]]
    return source["text"].split("\n")[line["number"] - source["first_line"]]


@slow
def test_05_opens_a_real_profile_and_one_that_says_it_is_made_up(execute):
    notebook = execute("05-a-gpu-profile-on-a-laptop")
    real, made_up = (report["profile"]["ranks"][0] for report in notebook.reports)
    assert real["run"]["steps"] == 5 and bool(real["gpus"]) == torch.cuda.is_available()
    assert {"module", "line"} <= {each["by"] for each in real["groupings"]}
    assert made_up["file"].startswith("made-up") and "Made-up" in made_up["gpus"][0]["name"]
    assert made_up["findings"][0]["message"].startswith("Bound by data loading")
    assert notebook.numbers('["gpus"]', r"data +(\S+) ms") == [8 * 12]
    assert "aten::item" in made_up["spans"]["names"]
    (modules,) = (each["groups"] for each in made_up["groupings"] if each["by"] == "module")
    assert modules[0]["name"].startswith("Linear") and modules[0]["backward"] > 0
    assert notebook.compared("thunderlab.compare")["verdict"] == "faster"


@slow
def test_06_follows_the_norm_and_the_gelu_into_kernels_and_tunes(execute):
    notebook = execute("06-traces-fusion-and-tuning")
    assert notebook.results == ["match eager"]
    assert "= layer_norm(" in notebook.printed("print(traces[0])")
    assert notebook.printed("print(decomposed)").count("= sum(") == 2
    assert re.match(r"layer_norm -> .*sum.*rsqrt", notebook.printed("decomposed.edits"))
    final = notebook.printed("print(traces[-1])")
    assert final.count("_fusion_") == 3 and "= tanh(" not in final and "del " in final
    assert notebook.printed("last_prologue_traces").count("raise Miss") == 2
    boundaries = notebook.printed("boundaries").splitlines()
    assert boundaries and all("linear" in each for each in boundaries)
    unfused = notebook.printed('["gemm"]')
    assert "Since you switched" in unfused and "; 0% of the" in unfused
    tuned = notebook.printed(".tune(")
    assert "%%thunder" in tuned and tuned.endswith("captures: 1\n")
    assert re.search(r"(?m)^ +(c|triton|nvfuser) on ", tuned)
    script = notebook.printed("save_script")
    assert "output 0: torch.float32 [1, 64, 768]" in script
    assert torch.cuda.is_available() or script.count("C agrees with torch") == 3


@slow
def test_07_lowers_the_peak_by_recomputing_and_trains_as_one_program(execute):
    notebook = execute("07-memory-and-whole-steps")
    assert notebook.results == ["match eager"] * 3
    first, later = (
        notebook.numbers(each, r"\d\.\d+") for each in ("--name view", "def train_step")
    )
    assert len(first) == len(later) == 12 and later[-1] < first[-1] < 0.7 * first[0]
    assert "cross_entropy" in notebook.printed("last_backward_traces").splitlines()[0]
    before, after = (
        notebook.numbers("view.weigh", rf"Saved for backward: {pattern} MB")[0]
        for pattern in (r"(\S+)", r"\S+ MB -> (\S+)")
    )
    assert after <= before / 2
    assert "beyond rounding" not in notebook.printed("view.weigh")
    plain, budgeted, _ = (report["memory"] for report in notebook.reports)
    assert max(plain["kinds"]["activations"]) > max(plain["kinds"]["weights"])
    assert plain["steps"][0]["bytes"] < plain["steps"][-1]["bytes"] < plain["peak"]
    assert budgeted["saved_bytes"] < plain["saved_bytes"] / 2
    assert budgeted["peak"] < 0.8 * plain["peak"]
    whole, phases = notebook.reports[2], ["forward", "backward", "optimizer"]
    assert notebook.printed("def train_step").endswith("compilations: 1\n")
    assert [each["calls"] for each in whole["calls"]] == [12]
    assert [each["phase"] for each in whole["dataflow"]] == phases
    assert all(whole["run"]["seconds"][phase] > 0 for phase in phases)


@slow
def test_08_matches_its_kernel_and_catches_the_wrong_one(execute):
    notebook = execute("08-your-own-kernel-and-pass")
    assert notebook.results == ["match eager", "differ from eager"]
    with_kernel, with_pass = notebook.reports
    for report in with_kernel, with_pass:  # Before the wrong kernel, and after it was mended.
        (swiglu,) = (each for each in report["extensions"] if each["name"] == "swiglu")
        assert len(swiglu["matches"]) == (2 if report is with_kernel else 0)  # No SiLU is left.
        assert [each["fault"] for each in swiglu["checks"]] == ["", ""]
        assert max(each["error"] for each in swiglu["checks"]) < 1e-5
    assert notebook.printed('weigh("swiglu")').count("within rounding") == 2
    (warning,) = (each for each in notebook.outputs("1.05") if each.get("name") == "stderr")
    assert re.search(r"dropped swiglu: .*relative error 0\.05", warning.text)
    assert notebook.warnings == warning.text
    assert notebook.printed('weigh("hard_silu")').count("beyond rounding") == 2
    assert "hard_silu" in [stage["name"] for stage in with_pass["stages"]]


@slow
def test_08_has_right_triton_kernels_for_a_gpu(tmp_path):
    pytest.importorskip("triton")
    cells = cells_of(read("08-your-own-kernel-and-pass"), "code")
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
def test_09_writes_eagers_text_and_keeps_its_perplexity_in_int8(execute):
    notebook = execute("09-generation")
    assert notebook.results == ["match eager"]
    assert [each["mode"] for each in notebook.reports[0]["calls"]].count("prefill") == 1
    assert "decode" in notebook.viewers[0][0]["name"]
    assert "the same as eager's: True" in notebook.printed("cache_misses")
    compiled, reused = notebook.numbers("cache_misses", r"(?:compiled|reused): (\d+)")
    assert (compiled, reused) == (2, 62)
    assert "beyond rounding" in notebook.printed("view.weigh")
    exact, rounded = notebook.numbers("perplexity", r"perplexity (\S+)")
    assert exact != rounded == pytest.approx(exact, rel=0.03)


@slow
def test_10_keeps_llavas_check_and_draws_eagers_picture(execute):
    notebook = execute("10-llava-and-stable-diffusion")
    assert notebook.results == ["match eager"] * 2
    assert ", 32, " in notebook.printed("check_value")
    assert "image tokens do not match" in notebook.printed("except ValueError")
    unet, *others = (run["name"] for run in notebook.viewers[1])
    assert unet == "UNet2DConditionModel" and {"CLIPTextModel", "Decoder"} <= set(others)
    assert any("image/png" in each.get("data", {}) for each in notebook.outputs("%%thunder"))
    assert "compiled: 1, reused: 7" in notebook.printed("eager_image")
    assert notebook.numbers("eager_image", r"(\d+) of 255")[0] <= 1


@slow
def test_11_shows_real_kernels_and_times_them_only_on_a_gpu(execute):
    notebook = execute("11-gpu-kernels")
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
