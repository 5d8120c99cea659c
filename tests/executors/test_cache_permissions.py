"""The disk cache holds code, so nothing is taken from where another user could have put it."""

import os
import uuid

import pytest

from thunderlab.executors import native
from thunderlab.executors.native import cache, toolchain


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """Source that answers 7, and its entry, which holds a sound library that answers 8."""
    native.unavailable_reason()
    monkeypatch.setenv("THUNDERLAB_CACHE_DIR", str(tmp_path / "cache"))
    source = f"int answer(void) {{ return 7; }} /* {uuid.uuid4()} */"
    native.build(source.replace("return 7", "return 8"))
    (other,) = tmp_path.rglob("*.so")
    name = f"native/{cache.digest(native.machine_key(), source)}.so"
    cache.write(name, cache.read(f"native/{other.name}"))
    return source, tmp_path / "cache" / name


def test_a_private_entry_is_loaded_from_folders_made_private(planted):
    source, entry = planted
    assert native.build(source).answer() == 8
    assert [each.stat().st_mode & 0o077 for each in (entry, *entry.parents[:2])] == [0, 0, 0]


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("mode", [0o707, 0o770])
def test_a_folder_that_others_can_write_to_is_not_used(planted, level, mode, monkeypatch):
    source, entry = planted
    monkeypatch.setattr(cache, "_is_own_group", lambda group: False)
    entry.parents[level].chmod(mode)
    before = entry.read_bytes()
    with pytest.warns(RuntimeWarning, match="other users can write") as caught:
        assert native.build(source).answer() == 7
    assert len(caught) == 1 and str(entry.parents[level]) in str(caught[0].message)
    assert entry.read_bytes() == before


def test_a_file_that_others_can_write_to_is_built_again(planted):
    source, entry = planted
    entry.chmod(0o666)
    assert native.build(source).answer() == 7
    assert not entry.stat().st_mode & 0o077


def test_another_users_folder_is_not_used(planted, monkeypatch):
    source, entry = planted
    if os.geteuid() == 0:
        os.chown(entry.parent, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert native.build(source).answer() == 7


def test_a_private_folder_inside_a_sticky_one_is_used(planted):
    source, entry = planted
    entry.parents[1].chmod(0o1777)
    assert native.build(source).answer() == 8


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it needs Linux")
def test_the_folder_that_was_checked_is_the_one_that_is_loaded_from(planted, monkeypatch):
    source, entry = planted
    load = toolchain._load

    def after_a_swap(*arguments):
        entry.parent.rename(entry.parent.with_name("moved"))
        entry.parent.mkdir()
        entry.write_text("no library")
        load(*arguments)

    monkeypatch.setattr(toolchain, "_load", after_a_swap)
    assert native.build(source).answer() == 8
