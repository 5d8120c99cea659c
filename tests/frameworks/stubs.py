"""Stands in for what NeMo imports and a CPU lacks. The programs run only apex's GroupNorm."""

import importlib.machinery
import sys
import types

import torch


class _Shell(types.ModuleType):
    """Has an empty class under any name."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {}))
        return vars(self)[name]


class _Shells:
    """Imports these packages as shells, but for the one module that is `kept`."""

    def __init__(self, packages, kept=""):
        self._prefixes, self._kept = tuple(f"{each}." for each in packages), kept

    def find_spec(self, name, path, target=None):
        if name == self._kept or not f"{name}.".startswith(self._prefixes):
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        if self._kept.startswith(f"{name}."):
            real = importlib.machinery.PathFinder.find_spec(name, path)
            spec.submodule_search_locations = list(real.submodule_search_locations)
        return spec

    def create_module(self, spec):
        return _Shell(spec.name)

    def exec_module(self, module):
        pass


class GroupNorm(torch.nn.GroupNorm):
    def __init__(self, *args, act="", **kwargs):
        super().__init__(*args, **kwargs)
        self.act = act

    def forward(self, x):
        x = super().forward(x)
        return torch.nn.functional.silu(x) if self.act else x


def for_speech():
    sys.meta_path.insert(0, _Shells(["nemo.lightning.one_logger_callback"]))


def for_multimodal():
    unused = (
        "nlp", "vision", "multimodal.data", "multimodal.parts.utils",
        "multimodal.models.vision_language_foundation",
    )  # fmt: skip
    packages = ["apex", "megatron", "open_clip", "taming"]
    packages += [f"nemo.collections.{each}" for each in unused]
    adapters = "nemo.collections.nlp.modules.common.megatron.adapters.parallel_adapters"
    sys.meta_path.insert(0, _Shells(packages, kept=adapters))
    importlib.import_module("apex.contrib.group_norm").GroupNorm = GroupNorm
