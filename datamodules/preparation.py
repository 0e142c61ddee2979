"""What a model needs to know of its training data to take raw input, as values for a file."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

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

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Preparation":
        values = dict(state)
        if (kind := values.pop("kind")) not in _KINDS:
            raise ValueError(f"The model takes {kind!r}. Upgrade continuum-zoo to load it.")
        return _KINDS[kind](**values)
