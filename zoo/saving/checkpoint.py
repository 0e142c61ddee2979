"""Writes what `torch.save` does, whole or not at all, and reads it without running any of it."""

import io
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from zoo.runtime import atomic
from zoo.runtime.documents import State
from zoo.runtime.versions import Format

FORMAT = Format(2)
_MEND = "Have callbacks and schedulers keep plain values in their state."


class DamagedError(ValueError):
    """A file is not as it was written."""


def serialised(state: object) -> io.BytesIO:
    torch.save(state, buffer := io.BytesIO())  # torch's own writer hides the reason of a failure
    return buffer


def save_state(state: object, file: Path) -> None:
    """Save a state, or one that is `serialised` already."""
    buffer = state if isinstance(state, io.BytesIO) else serialised(state)
    atomic.replace(file, buffer.getbuffer())
    buffer.seek(0)
    if names := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        warnings.warn(f"A checkpoint with {names[0]} in it cannot be loaded. {_MEND}", stacklevel=1)


def load_state(file: Path) -> Any:
    """Load it to the CPU, and verify its checksums, which `torch.load` does not do."""
    return loads(file.read_bytes(), str(file))


def loads(content: bytes, name: str) -> Any:
    if is_safetensors(content):
        raise ValueError(f"{name} is a model file, and no checkpoint. zoo.load reads it.")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if entry := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum of {entry}")
            entries = {entry.partition("/")[2] for entry in archive.namelist()}
        if "data.pkl" in entries and "constants.pkl" not in entries:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{name} holds objects other than tensors and plain values, and loading them could run "
            f"code. Of a whole network, save its state_dict(). {_MEND}"
        ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
        reason = str(error).splitlines()[0].replace("File is not a zip file", "it may be cut off")
        raise DamagedError(f"{name} is damaged ({reason})") from error
    raise DamagedError(
        f"{name} is damaged, or is an archive of another kind, such as TorchScript or an export"
    )


def require_version(checkpoint: Mapping[str, Any]) -> None:
    if checkpoint.get("is_twin"):
        raise ValueError(
            "It is a KernelBaseline's checkpoint, which holds no solution. "
            "Save a solved twin with zoo.save(twin, path)."
        )
    FORMAT.require(checkpoint.get("zoo_version", 1), "The checkpoint")


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and not any(start[4:8])


def weights_in(saved: Any, name: str) -> State:
    """Lightning's `state_dict`; or the only one, under any key, of a training loop's checkpoint."""
    entries = saved if isinstance(saved, Mapping) else {}
    states = {k: v for k, v in entries.items() if _is_state(v) and "_extra_state" not in str(k)}
    if len(states) > 1 and "state_dict" not in states:
        raise ValueError(f"{name} holds several sets of weights, {list(states)}. Save one alone.")
    weights = states.get("state_dict") or next(iter(states.values()), saved)
    if not _is_state(weights):
        raise ValueError(f"{name} holds no weights: neither a state_dict nor a checkpoint with one")
    return dict(weights)


def _is_state(value: object) -> bool:
    if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
        return False
    return any(isinstance(item, torch.Tensor) for item in value.values())
