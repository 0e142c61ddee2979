"""What a model needs to know of its training data to take raw input, as values for a file."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from zoo.internals.pytree import tree_leaves

_KINDS: dict[str, type["Preparation"]] = {}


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

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind} | {f.name: getattr(self, f.name) for f in fields(self)}

    def equals(self, other: "Preparation") -> bool:
        ours, theirs = tree_leaves(self.state()), tree_leaves(other.state())
        return len(ours) == len(theirs) and all(map(_is_equal, ours, theirs))

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Preparation":
        values = dict(state)
        if (kind := values.pop("kind")) not in _KINDS:
            raise ValueError(f"The model takes {kind!r}. Upgrade continuum-zoo to load it.")
        return _KINDS[kind](**values)


def _is_equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return torch.equal(ours, theirs)
    return not (isinstance(ours, Tensor) or isinstance(theirs, Tensor)) and ours == theirs
