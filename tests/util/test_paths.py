import sys

from thunderlab.util import paths


def test_a_folder_that_pip_has_filled_is_a_library_unless_it_has_the_script(tmp_path, monkeypatch):
    packages, project, bundle = folders = [tmp_path / name for name in ("a", "b", "c")]
    for folder in (packages / "x-1.dist-info", project / "x.egg-info", bundle / "x-1.dist-info"):
        folder.mkdir(parents=True)
    monkeypatch.setattr(sys, "path", ["/launcher", *map(str, folders), str(tmp_path / "absent")])
    monkeypatch.setattr(sys, "argv", ["thunderlab", "run", str(bundle / "train.py")])
    assert paths._installation_folders() == [f"{packages}/"]
