"""Lightning is published twice: as `pytorch_lightning`, which we import, and as `lightning`.

The two have the same code and no class in common, so neither's Trainer takes the other's objects.
"""

import pkgutil
import sys
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

import pytorch_lightning

Kind = TypeVar("Kind")

_OURS = {"lightning.pytorch.": "pytorch_lightning.", "lightning.fabric.": "lightning_fabric."}
_BARE = "Callback", "LightningDataModule", "Logger"
"""These keep next to no state, so an object of any release works with our methods."""
_TYPE_CHECKS = tuple(
    f"lightning.pytorch.{module}"
    for module in ("trainer.trainer", "utilities.compile", "utilities.model_helpers")
)
"""Where the other Trainer looks at the type of what it is given."""
MEND = "Import pytorch_lightning in place of lightning or lightning.pytorch."


def our_name(name: str) -> str:
    """An import path, in our namespace if it lies in the other."""
    for theirs, ours in _OURS.items():
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return name


def is_foreign(cls: type) -> bool:
    """Whether it derives from a class of the other namespace, and not from ours too."""
    return any(map(_is_theirs, cls.__mro__)) and "_foreign_class" not in vars(cls)


@cache
def native_class(cls: type) -> type:
    """Ours for a class of the other namespace, and for a subclass of one, that on top of ours."""
    if not is_foreign(cls):
        return cls
    theirs = [base for base in cls.__mro__ if _is_theirs(base)]
    ours = [_counterpart(base, cls) for base in theirs]
    releases = {_release(sys.modules["lightning"]), _release(pytorch_lightning)}
    if len(releases) > 1 and theirs[0].__name__ not in _BARE:
        raise _unusable(cls, f"The two are of different releases, {' and '.join(sorted(releases))}")
    if cls is theirs[0]:
        return ours[0]
    # The user's methods come first, and their `super()` reaches our classes before the others.
    first = cls.__mro__.index(theirs[0])
    rest = [base for base in cls.__mro__[first:] if base is not object]
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    members = names | {"_foreign_class": cls, "__reduce__": _reduce}
    return type(cls.__name__, (*cls.__mro__[:first], *ours, *rest), members)


def native(given: Kind) -> Kind:
    """An object that our Trainer takes. It shares all its attributes with the given one."""
    if not is_foreign(type(given)):
        return given
    own = _blank(type(given))
    object.__setattr__(own, "__dict__", vars(given))
    return own


class OneNamespace:
    """Under the other Trainer it names the import to change, which Lightning's errors do not."""

    # `isinstance` asks for it when the type itself does not match. No hook is called before that.
    @property
    def __class__(self) -> type:
        if (
            "lightning" in sys.modules
            and sys._getframe(1).f_globals.get("__name__") in _TYPE_CHECKS
        ):
            raise TypeError(
                f"{type(self).__name__} is built on pytorch_lightning, and this Trainer is that of "
                f"lightning.pytorch. {MEND}"
            )
        return type(self)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        vars(object)["__class__"].__set__(self, cls)


def _is_theirs(cls: type) -> bool:
    return str(cls.__module__).startswith(tuple(_OURS))


def _counterpart(base: type, cls: type) -> type:
    try:
        return pkgutil.resolve_name(f"{our_name(base.__module__)}:{base.__qualname__}")
    except (ImportError, AttributeError):
        raise _unusable(cls, f"That has no {base.__name__}") from None


def _release(package: ModuleType) -> str:
    return ".".join(package.__version__.split(".")[:2])


def _unusable(cls: type, reason: str) -> ValueError:
    return ValueError(
        f"{cls.__name__} is built on lightning.pytorch, and continuum-zoo on pytorch_lightning. "
        f"{reason}. {MEND}"
    )


def _blank(cls: type) -> Any:
    return object.__new__(native_class(cls))


def _reduce(self: Any) -> tuple[Any, ...]:
    """No import path leads to the class, so a copy or a pickle makes it again."""
    return _blank, (self._foreign_class,), self.__getstate__()
