"""Runs a script or a module as `__main__`, in this process, the way that `python` would."""

from __future__ import annotations

import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType, TracebackType

from thunderlab.runtime.interception import without_our_frames
from thunderlab.util.paths import OUR_FOLDER


class Script:
    """Making one raises OSError if the script cannot be read."""

    def __init__(self, target: str, arguments: Sequence[str], *, is_module: bool) -> None:
        self.name = target if is_module else os.path.basename(os.path.abspath(target))
        self.module = ModuleType("__main__")
        self._target, self._arguments, self._is_module = target, arguments, is_module
        self._path = os.path.join(os.getcwd(), target)
        self._source: bytes | None = None
        if is_module:
            self._import_from = None if sys.flags.safe_path else os.getcwd()
        elif pkgutil.get_importer(self._path) is not None:  # a folder, or a zip file
            self._import_from = self._path
        else:
            with io.open_code(self._path) as file:
                self._source = file.read()
            folder = os.path.dirname(os.path.realpath(target))
            self._import_from = None if sys.flags.safe_path else folder

    def run(self) -> None:
        """It stays `__main__` afterwards, for its threads and its `atexit` functions."""
        sys.argv = ["-m" if self._is_module else self._target, *self._arguments]
        if not sys.flags.safe_path:
            del sys.path[0]  # our own launcher's folder
        if self._import_from is not None:
            sys.path.insert(0, self._import_from)
            _forget_shadowed_modules(self._import_from)
        # A spawned process calls the script `__mp_main__`, and pickles its classes by that name.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = self.module
        namespace = vars(self.module)
        namespace["__builtins__"] = builtins
        if sys.version_info < (3, 14):
            namespace["__annotations__"] = {}
        if self._source is None:
            # This is what `python -m` calls. `run_module` would discard the module when it returns.
            name = self._target if self._is_module else "__main__"
            runpy._run_module_as_main(name, self._is_module)  # type: ignore[attr-defined]
        else:
            loader = importlib.machinery.SourceFileLoader("__main__", self._path)
            namespace.update(__file__=self._path, __cached__=None, __loader__=loader)
            exec(compile(self._source, self._path, "exec", dont_inherit=True), namespace)


def _forget_shadowed_modules(folder: str) -> None:
    """A `statistics.py` beside the script is the script's, although we have imported Python's."""
    own = {each.name for each in pkgutil.iter_modules([folder])} - {"thunderlab", "torch"}
    for name in own.intersection(sys.modules):
        spec = getattr(sys.modules[name], "__spec__", None)
        if spec and spec.has_location and not spec.origin.startswith(os.path.join(folder, name)):
            for each in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[each]


def hide_our_frames(error: BaseException) -> None:
    """For an error that goes on to Python, which then shows it and picks the exit code."""
    scripts, hook = error.__traceback__, sys.excepthook
    while scripts is not None and scripts.tb_frame.f_code.co_filename.startswith(OUR_FOLDER):
        scripts = scripts.tb_next

    def show(
        kind: type[BaseException], raised: BaseException, frames: TracebackType | None
    ) -> None:
        sys.excepthook = hook
        if raised is error:
            frames = sys.last_traceback = raised.__traceback__ = without_our_frames(scripts)
        hook(kind, raised, frames)

    if not isinstance(error, SystemExit):
        sys.excepthook = show
