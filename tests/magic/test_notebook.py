from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from thunderlab.jupyter.snapshot import MIME_TYPE

FIRST_LOOK = Path(__file__).parents[2] / "notebooks" / "01-first-look.ipynb"


def test_it_is_stored_ready_to_run():
    notebook = nbformat.read(FIRST_LOOK, as_version=4)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
def test_each_magic_cell_ends_with_one_measured_viewer(tmp_path):
    notebook = nbformat.read(FIRST_LOOK, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    cells = [cell for cell in notebook.cells if cell.source.startswith("%%thunder")]
    assert len(cells) == 2
    for cell in cells:
        assert [each for each in cell.outputs if MIME_TYPE in each.get("data", {})] == [
            cell.outputs[-1]
        ]
        assert "match eager" in cell.outputs[-1].data["text/plain"]
        assert not [each for each in cell.outputs if each.get("name") == "stderr"]
