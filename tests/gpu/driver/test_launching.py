import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

HERE = Path(__file__).parent


def test_tuning_and_launching_against_a_pretend_driver(tmp_path):
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    subprocess.run(["cc", *library, "-I", headers, HERE.parent / "pretend" / "cuda.c"], check=True)
    folders = ("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR", "THUNDERLAB_CACHE_DIR")
    finished = subprocess.run(
        [sys.executable, "-m", "tests.gpu.driver.launch"],
        env={**os.environ, "TRITON_INTERPRET": "0", **dict.fromkeys(folders, str(tmp_path))},
        cwd=HERE.parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.stdout == "launched\n", finished.stderr
