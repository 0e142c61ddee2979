"""Writes what `torch.save` does, whole or not at all."""

import io
import warnings
from pathlib import Path

import torch

from zoo.runtime import atomic
from zoo.saving.checkpoint import MEND, DamagedError, load

__all__ = ["DamagedError", "load", "save", "serialised"]


def serialised(state: object) -> io.BytesIO:
    torch.save(state, buffer := io.BytesIO())  # torch's own writer hides the reason of a failure
    return buffer


def save(state: object, file: Path) -> None:
    """Save a state, or one that is `serialised` already."""
    buffer = state if isinstance(state, io.BytesIO) else serialised(state)
    atomic.replace(file, buffer.getbuffer())
    buffer.seek(0)
    if names := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        warnings.warn(f"A checkpoint with {names[0]} in it cannot be loaded. {MEND}", stacklevel=1)
