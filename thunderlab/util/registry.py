"""A table of executors or transforms by name, whether ours, a package's or the user's."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import warnings
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")

DEFAULT = "default"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Registry(Generic[Item]):
    """`built_in` maps names to "module:attribute", as an entry point does. Both load on first use.

    Packages list theirs in the entry-point group "thunderlab.executors" or "thunderlab.transforms".
    """

    def __init__(self, noun: str, kind: type[Item], built_in: Mapping[str, str]) -> None:
        self.noun, self.kind, self.built_in = noun, kind, built_in
        self.version = 0
        self.loaded: dict[str, Item] = {}

    @functools.cached_property
    def _installed(self) -> dict[str, importlib.metadata.EntryPoint]:
        points = importlib.metadata.entry_points(group=f"thunderlab.{self.noun}s")
        return {point.name: point for point in points if point.name not in self.built_in}

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in, *self._installed, *self.loaded]))

    def require(self, name: Any) -> None:
        if not isinstance(name, str) or not (name in self.built_in or name in self.names()):
            valid = ", ".join(self.names()) or "none yet"
            raise ValueError(f"unknown {self.noun} {name!r}; the valid ones are {valid}")

    def __getitem__(self, name: str) -> Item:
        if name not in self.loaded:
            self.require(name)
            self.loaded[name] = self._load(name)
        return self.loaded[name]

    def _load(self, name: str) -> Item:
        if name in self.built_in:
            return importlib.metadata.EntryPoint(name, self.built_in[name], "").load()  # type: ignore[no-any-return]
        point = self._installed[name]
        where = f"the {self.noun} {name!r} ({point.value})"
        try:
            item = point.load()
        except Exception as error:
            raise ValueError(f"{where} failed to load: {error!r}") from error
        if not isinstance(item, self.kind) or getattr(item, "name", None) != name:
            raise ValueError(f"{where} is not a thunderlab {self.noun} of that name")
        return item

    def all(self) -> dict[str, Item]:
        """One broken package does not hide the rest."""
        found = {}
        for name in self.names():
            try:
                found[name] = self[name]
            except ValueError as error:
                warnings.warn(f"thunderlab: {error}", RuntimeWarning, stacklevel=2)
        return found

    def add(self, name: Any, item: Item) -> None:
        """It replaces an earlier one of that name."""
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} cannot name a thunderlab {self.noun}: use ASCII letters, digits and "
                "underscores. A lambda needs `name=`."
            )
        if name in self.built_in or name == DEFAULT:
            raise ValueError(f"the name {name!r} belongs to a built-in {self.noun}")
        self.loaded[name] = item
        self.version += 1
