"""The names and versions under which our formulas enter the keys of a Gram store."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

Definition = TypeVar("Definition", bound=Callable[..., object])


class Formula(NamedTuple):
    """What identifies a formula of ours in stored files."""

    name: str
    """It never changes, even when the class or the function is renamed or moved."""
    version: int
    """Raise it whenever the results change, so that the tiles stored before are not reused."""


def formula(name: str, version: int = 1) -> Callable[[Definition], Definition]:
    """Give a stored name and a version to an operation, a dual, or a function that one holds.

    Code without a name of its own, such as a helper, a lambda or a layer's method, is part of the
    formula that calls it. A user's operation needs no name, since the store reads its code.
    """

    def named(definition: Definition) -> Definition:
        definition.stored_as = Formula(name, version)  # type: ignore[attr-defined]
        return definition

    return named


def formula_of(definition: object) -> Formula | None:
    """The formula of a class or a function, if it has one. A subclass does not inherit it."""
    return getattr(definition, "__dict__", {}).get("stored_as")
