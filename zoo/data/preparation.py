"""What a model needs to know of its training data to take raw input, as values for a file."""

from dataclasses import dataclass, fields
from functools import cached_property
from importlib import import_module
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor

from zoo.internals.pytree import tree_leaves
from zoo.runtime.documents import Document, Settings

View = Literal["vector", "grid", "points"]

_KINDS: dict[str, type["Preparation"]] = {}
_HOMES = {
    "functions": "functions.preparation",
    "images": "images.preparation",
    "labelled functions": "functions.labelled",
    "scan pairs": "points.scan_preparation",
    "scans": "points.scan_preparation",
    "shapes": "points.shape_preparation",
    "table": "tables.preparation",
    "tensors": "tensor_preparation",
}
"""The module of each of our kinds. A model waits only for the libraries of its own."""


@dataclass(frozen=True, eq=False)
class Preparation:
    """Base of the ways from raw input to a model's view, one for each kind of data.

    A subclass is a dataclass with a `kind`. Its fields hold tensors and what JSON can, in lists
    and dicts too. A tuple comes back from a file as a list.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def state(self) -> Document:
        return {"kind": self.kind} | {f.name: getattr(self, f.name) for f in fields(self)}

    def equals(self, other: "Preparation") -> bool:
        ours, theirs = tree_leaves(self.state()), tree_leaves(other.state())
        return len(ours) == len(theirs) and all(map(_is_equal, ours, theirs))

    @staticmethod
    def from_state(state: Document) -> "Preparation":
        values = dict(state)
        if (kind := values.pop("kind")) in _HOMES:
            import_module(f"zoo.data.{_HOMES[kind]}")
        if kind not in _KINDS:
            raise ValueError(f"The model takes {kind!r}. Upgrade continuum-zoo to load it.")
        return _KINDS[kind](**values)


@dataclass(frozen=True, eq=False)
class DataSpec:
    """What a trained model knows of its training data. Plain loaders tell nothing.

    Attributes:
        preparation_state: The `state` of the way from raw input to the model's view.
        class_names: The name of each output of a classifier.
        target_name: The name of what a regression predicts.
        transform: The name of the user's transform or hook that the inputs went through.
    """

    preparation_state: Document | None = None
    class_names: tuple[str, ...] = ()
    target_name: str = "target"
    transform: str | None = None

    @cached_property
    def preparation(self) -> Preparation | None:
        """Built on first use, since training on needs no module of that kind of data."""
        return Preparation.from_state(self.preparation_state) if self.preparation_state else None

    @classmethod
    def from_document(cls, saved: Settings) -> Self:
        names = tuple(saved["class_names"])
        return cls(saved["preparation"], names, saved["target_name"], saved["transform"])

    def to_document(self) -> Document:
        return {
            "preparation": self.preparation_state,
            "class_names": list(self.class_names),
            "target_name": self.target_name,
            "transform": self.transform,
        }


def _is_equal(ours: object, theirs: object) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return torch.equal(ours, theirs)
    return not (isinstance(ours, Tensor) or isinstance(theirs, Tensor)) and ours == theirs
