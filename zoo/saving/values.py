"""The values that a file may hold: what JSON can, and tensors."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def plain(value: object) -> Any:
    """Of built-in types alone, which `weights_only=True` loads. A tuple becomes a list."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, int | float | str):  # a subclass, such as an enum
        return json.loads(json.dumps(value))
    raise TypeError(f"A {type(value).__name__} cannot be stored: only plain values and tensors can")


def name_of(thing: object) -> str:
    """For a message. Nothing is ever imported by it."""
    return getattr(thing, "__qualname__", type(thing).__qualname__)
