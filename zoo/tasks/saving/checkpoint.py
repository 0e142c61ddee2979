"""Reads what `torch.save` wrote, without running any of it."""

import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

MEND = "Have callbacks and schedulers keep plain values in their state."


class DamagedError(ValueError):
    """A file is not as it was written."""


def load(file: Path) -> Any:
    """On the CPU, with its checksums verified, which `torch.load` does not do."""
    return loads(file.read_bytes(), str(file))


def loads(content: bytes, name: str) -> Any:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if entry := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum of {entry}")
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{name} holds objects other than tensors and plain values, and loading them could run "
            f"code. {MEND}"
        ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
        reason = str(error).splitlines()[0].replace("File is not a zip file", "it may be cut off")
        raise DamagedError(f"{name} is damaged ({reason})") from error
