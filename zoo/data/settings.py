"""Snapshots of a datamodule's settings, which tell whether what it has loaded still holds."""

import inspect
from collections.abc import Collection
from pathlib import PurePath


class Snapshot:
    """The public attributes of an object as they are now, but for the `ignored` ones."""

    def __init__(self, owner: object, ignored: Collection[str]) -> None:
        self.ignored = ignored
        self.values = _copied(self._of(owner))

    def holds_for(self, owner: object) -> bool:
        return _same(self.values, self._of(owner))

    def _of(self, owner: object) -> dict[str, object]:
        return {k: v for k, v in vars(owner).items() if k[0] != "_" and k not in self.ignored}


def is_argument(cls: type, name: str) -> bool:
    """Whether the class's constructor takes it, or one of the constructors that it inherits."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    functions = filter(inspect.isfunction, constructors)
    return any(name in inspect.signature(function).parameters for function in functions)


def _copied(value: object) -> object:
    """Lists and dicts may be changed in place. Anything else is kept by reference."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value


def _same(old: object, new: object) -> bool:
    if type(old) is type(new) is dict:
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    if type(old) is type(new) is list:
        return len(old) == len(new) and all(map(_same, old, new))
    is_plain = type(old) is type(new) and isinstance(old, str | int | float | PurePath)
    return old is new or (is_plain and old == new)
