"""`.ci/frameworks` runs each file here with the packages that it needs."""

import pytest

pytest.register_assert_rewrite("tests.frameworks.checking")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
