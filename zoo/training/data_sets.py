"""Finds our package `datamodules`, whose name many projects give to a package of their own."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_ZOO = Path(__file__).resolve().parents[1]
HOMES = _ZOO, _ZOO.with_name("datamodules")
"""The folders of our two packages."""


def data_sets() -> ModuleType:
    """Import our `datamodules`, or say what hides it."""
    require_visible()
    return import_module("datamodules")


def require_visible() -> None:
    spec = find_spec("datamodules")
    if spec and spec.origin and not _is_home(spec.origin):
        raise ValueError(
            f"The zoo's data sets are in its package `datamodules`, which {spec.origin} hides. "
            "Rename yours to use them, or name a datamodule of your own as module.Class."
        )


def is_ours(cls: type) -> bool:
    """Whether the zoo defines a class. Its module's name alone does not tell."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return file is not None and _is_home(file)


def _is_home(file: str) -> bool:
    return any(map(Path(file).resolve().is_relative_to, HOMES))
