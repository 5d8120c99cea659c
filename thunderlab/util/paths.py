"""Prefixes by which a file name is known to be thunderlab's, torch's or a library's."""

from __future__ import annotations

import glob
import os
import sys
import sysconfig

import torch


def _installation_folders() -> list[str]:
    """Where else pip has put packages, as with `--user` or `--target`, but for the user's own."""
    folders = [os.path.join(each, "") for each in sys.path[1:] if os.path.isabs(each)]
    own = [os.path.join(os.path.abspath(each), "") for each in (*sys.path[:1], *sys.argv)]
    return [
        folder
        for folder in folders
        if glob.glob("*.dist-info", root_dir=folder)
        and not any(each.startswith(folder) for each in own)
    ]


OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH_FOLDER = torch.__path__[0] + os.sep
MODULE_CALLS = torch.nn.modules.module.__file__
GENERATED_CODE = "<thunderlab "
LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    sysconfig.get_path("scripts") + os.sep,  # such as the `thunderlab` command itself
    *_installation_folders(),
    OUR_FOLDER,
    TORCH_FOLDER,
    GENERATED_CODE,
    "<frozen",
)
