"""Where a report goes. Paths are checked before the run, and a late failure loses nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from thunderlab.report.export.html import built_file
from thunderlab.report.views import ReportView

# JupyterLab opens a file with this ending in the viewer.
_OWN_SUFFIX = ".thunderlab.json"
# The variables in which torchrun, mpirun and srun give a process its rank, and the number of ranks.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def launched_rank() -> int | None:
    """None unless a launcher has started several processes."""
    for names in _RANK_VARIABLES:
        rank, count = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and count.isdecimal():
            return int(rank) if int(count) > 1 else None
    return None


def checked(name: str, suffixes: tuple[str, ...], inputs: Sequence[str], tag: str = "") -> Path:
    """The absolute path of an output, with `tag` before its suffix, once it is known to be safe."""
    given = Path(os.path.expanduser(name)).absolute()
    lower = given.name.lower()
    if not lower.endswith(suffixes) or lower.endswith(".trace.json"):
        raise ValueError(
            f"cannot write {name}: end the name in {' or '.join(suffixes)}"
            + ", as .trace.json is for timelines" * lower.endswith(".trace.json")
        )
    cut = lower.rindex(_OWN_SUFFIX if lower.endswith(_OWN_SUFFIX) else ".")
    path = given.with_name(given.name[:cut] + tag + given.name[cut:])
    target = Path(os.path.realpath(path))
    if any(_is_same(target, text) for word in inputs for text in (word, word.partition("=")[2])):
        raise ValueError(f"cannot write {name}: the command also names it as an input")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {name}: the folder {target.parent} does not exist")
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise ValueError(
            f"cannot write {name}: it is {'read-only' if target.is_file() else 'no file'}"
        )
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {name}: {error.strerror}") from None
    if lower.endswith(".html"):
        built_file("page.html")
    return path


def _is_same(target: Path, word: str) -> bool:
    with contextlib.suppress(OSError):
        return target.samefile(word)
    return os.path.realpath(word) == str(target)


def replace_with(path: Path, view: ReportView) -> None:
    """The file is never half written: it holds what it did before, or all of the view."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".thunderlab-{secrets.token_hex(4)}.{path.name.rpartition('.')[2]}")
    try:
        view.save(draft)
        with contextlib.suppress(OSError):  # It may be new.
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class Outputs:
    """The files of one process. With none asked for, it takes a name that is still free."""

    def __init__(self, names: Sequence[str], script_name: str, inputs: Sequence[str]) -> None:
        self.rank = launched_rank()
        self._tag = "" if self.rank is None else f".rank{self.rank}"
        self.asked = [checked(name, (".json", ".html"), inputs, self._tag) for name in names]
        self._stem = script_name.removesuffix(".py")
        # Found now, since the script may change either.
        self._folders = Path.cwd(), Path(tempfile.gettempdir())
        self._own: Path | None = None

    def write(self, view: ReportView) -> list[str]:
        """Returns what to tell the user. A second call replaces the same files."""
        lines, is_safe = [], bool(self.asked)
        for path in self.asked:
            try:
                replace_with(path, view)
                lines.append(f"wrote {path}")
            except OSError as error:
                lines.append(f"cannot write {path}: {error.strerror}")
                is_safe = False
        for folder in () if is_safe else self._folders:
            try:
                self._own = self._own or self._claim_a_name(folder)
                replace_with(self._own, view)
                return [*lines, f"wrote {self._own}"]
            except OSError as error:
                lines.append(f"cannot write in {folder}: {error.strerror}")
                if self._own is not None and self._own.is_file() and not self._own.stat().st_size:
                    self._own.unlink()
                self._own = None
        return lines

    def _claim_a_name(self, folder: Path) -> Path:
        """The file is made at once, as other jobs may be writing to the same folder."""
        numbers = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
        while True:
            path = folder / f"{self._stem}{next(numbers)}{self._tag}{_OWN_SUFFIX}"
            with contextlib.suppress(FileExistsError):
                path.touch(0o666 if folder == self._folders[0] else 0o600, exist_ok=False)
                return path
