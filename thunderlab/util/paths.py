"""Prefixes by which a file name is known to be thunderlab's, torch's or a library's."""

from __future__ import annotations

import os
import sysconfig

import torch

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH_FOLDER = torch.__path__[0] + os.sep
GENERATED_CODE = "<thunderlab "
LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    sysconfig.get_path("scripts") + os.sep,  # such as the `thunderlab` command itself
    OUR_FOLDER,
    TORCH_FOLDER,
    GENERATED_CODE,
    "<frozen",
)
