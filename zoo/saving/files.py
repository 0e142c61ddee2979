"""Files that are whole or absent."""

import io
import os
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch

from zoo.runtime.drafts import drafted
from zoo.saving.checkpoint import MEND, DamagedError, load

__all__ = ["DamagedError", "load", "replace", "save", "serialised"]


def replace(file: Path, content: str | bytes | memoryview, shared: bool = False) -> None:
    """Write beside the file, and rename: a kill or a full disk leaves what was there before.

    A `shared` file is one that several ranks may write at once.
    """
    partial = file.with_name(f".{uuid.uuid4().hex if shared else file.name}.partial")
    try:
        with drafted(file, partial), partial.open("xb") as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise OSError(f"Cannot write {file}: {error.strerror or error}") from error


def serialised(state: Any) -> io.BytesIO:
    torch.save(state, buffer := io.BytesIO())  # torch's own writer hides the reason of a failure
    return buffer


def save(state: Any, file: Path) -> None:
    """Save a state, or one that is `serialised` already."""
    buffer = state if isinstance(state, io.BytesIO) else serialised(state)
    replace(file, buffer.getbuffer())
    buffer.seek(0)
    if names := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        warnings.warn(f"A checkpoint with {names[0]} in it cannot be loaded. {MEND}", stacklevel=1)
