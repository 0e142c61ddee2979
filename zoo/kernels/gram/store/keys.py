"""Names a kernel program, or some samples, by all that they hold."""

import dataclasses
import hashlib
import sys
import types
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, fx

from zoo.data import batches
from zoo.kernels.program.formulas import formula_of
from zoo.runtime.hashing import tensor_bytes

_PLAIN = bool | int | float | complex | str | bytes | None | torch.dtype | slice
_LIBRARIES = {"zoo", "torch", "torch_geometric", "numpy", *sys.stdlib_module_names}
_LIBRARIES |= {"pytorch_lightning", "lightning", "lightning_fabric", "torchmetrics"}


def key_of(value: object, digits: int | None = None) -> str:
    """Equal keys mean equal values. What cannot be read, as a C object, counts by its address.

    Args:
        digits: Only so many of each float's count, though all of a tensor's do.
    """
    return _digest(value, {}, digits).hex()[:24]


def _digest(value: object, seen: dict[int, tuple[object, bytes]], digits: int | None) -> bytes:
    """`seen` holds each object, so that no other takes its id."""
    if id(value) in seen:
        return seen[id(value)][1]
    seen[id(value)], digest = (value, b"a cycle"), hashlib.sha256()
    if isinstance(value, Tensor):
        digest.update(f"{value.dtype} {list(value.shape)}".encode())
        if not value.is_meta:  # as a twin's copy of a weight is
            digest.update(tensor_bytes(value))
    elif isinstance(value, np.ndarray):
        digest.update(f"{value.dtype} {value.shape}".encode() + value.tobytes())
    elif digits and isinstance(value, float):
        digest.update(f"{value:.{digits}g}".encode())
    elif (parts := _parts(value)) is None:
        digest.update(_name(value).encode())
    else:
        kind = str(formula_of(type(value)) or type(value).__name__)
        digest.update(kind.encode() + b"".join(_digest(part, seen, digits) for part in parts))
    seen[id(value)] = value, digest.digest()
    return digest.digest()


def _name(value: object) -> str:
    if isinstance(value, torch.device):
        return "device"  # ranks have one each
    if isinstance(value, type) and (formula := formula_of(value)):
        return str(formula)
    if isinstance(value, type | types.BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    return value.__name__ if isinstance(value, types.ModuleType) else repr(value)


def _parts(value: object) -> Sequence[object] | None:
    match value:
        case type() if not _is_library(value.__module__):
            return _class_parts(value)
        case type() | types.ModuleType() | fx.Node():
            return None
        case tuple() | list():
            return list(value)
        case set() | frozenset():
            return sorted(map(key_of, value))
        case Mapping():
            return list(value.items())
        case weakref.ref():
            return [value()]
        case partial():
            return [value.func, value.args, value.keywords]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case types.BuiltinMethodType(__self__=Tensor() as tensor):
            return [value.__name__, tensor]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case cached_property():
            return [value.func]
        case types.CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case types.FunctionType():
            return _function_parts(value)
    if isinstance(value, _PLAIN):
        return None
    if batches.of(value).is_ragged:
        return batches.tensors_of(value)
    attributes = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if _is_library(type(value).__module__):  # where a private field is a cache
            return [item for name, item in fields.items() if not name.startswith("_")]
        attributes |= fields
    elif not hasattr(value, "__dict__"):
        return None
    caches = {name for name, item in vars(type(value)).items() if isinstance(item, cached_property)}
    return [type(value), *(item for item in attributes.items() if item[0] not in caches)]


def _is_library(module: str | None) -> bool:
    """Its code goes by name and `formula`, so a release keeps the tiles. A user's code is read."""
    return (module or "").partition(".")[0] in _LIBRARIES


def _class_parts(kind: type) -> Sequence[object]:
    members = [
        (name, member)
        for name, member in vars(kind).items()
        if name == "__call__" or not name.startswith(("__", "_abc_"))
    ]
    return [_name(kind), kind.__bases__, members]


def _function_parts(function: types.FunctionType) -> Sequence[object]:
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [formula_of(function) or function.__qualname__, enclosed]
    if _is_library(function.__module__):
        return parts
    names = _names_in(function.__code__)
    named, searched = [*enclosed, *map(function.__globals__.get, names)], set()
    for home in named:  # it grows by what `config.gain` may mean
        if isinstance(home, types.ModuleType) and home not in searched:
            searched.add(home)
            named += [] if _is_library(home.__name__) else map(vars(home).get, names)
    return [*parts, function.__code__, function.__defaults__, function.__kwdefaults__, named]


def _names_in(code: types.CodeType) -> list[str]:
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    return [*code.co_names, *(name for part in inner for name in _names_in(part))]
