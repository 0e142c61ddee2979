"""The model file: safetensors, whose metadata is one JSON document.

In that document {"$tensor": name} stands for one of the file's tensors, and {"$items": pairs} for a
mapping whose keys JSON cannot hold. Only what touches tensors imports torch.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.runtime import atomic
from zoo.runtime.documents import Document, Settings, State
from zoo.runtime.versions import Format

FORMAT = Format(2)
SUFFIX = ".safetensors"
FINAL = "final.ckpt"
"""The checkpoint with which a run ends."""
_KEY = "continuum-zoo"


def write(file: Path, document: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    """Whole or not at all. The same content gives the same bytes."""
    import safetensors.torch
    import torch

    from zoo.saving.values import plain

    if others := [name for name, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise TypeError(f"A model file holds tensors alone as weights, and {others[0]} is not one")
    tensors = dict(weights)
    encoded = {"version": FORMAT.version, **_encoded(plain(document), "", tensors)}
    seen = set()
    for name, value in tensors.items():
        tensor = value.detach().cpu().resolve_conj().contiguous()
        is_tied = (place := tensor.untyped_storage().data_ptr()) in seen  # safetensors refuses that
        tensors[name] = tensor.clone() if is_tied else tensor
        seen.add(place)
    encoded["sha256"] = _checksum(encoded, tensors)
    atomic.replace(file, safetensors.torch.save(tensors, {_KEY: json.dumps(encoded)}), shared=True)


def read(file: Path) -> tuple[Document | None, State]:
    """The document and the weights. A safetensors file of another program has no document."""
    import safetensors.torch

    encoded = read_document(file)
    try:
        tensors = safetensors.torch.load_file(file)
    except safetensors.SafetensorError as error:
        raise _damaged(file, str(error)) from None
    # Copies outlast the file, and lie aligned in memory, on which a matmul's rounding can depend.
    tensors = {name: tensors[name].clone() for name in sorted(tensors)}
    if encoded is None:
        return None, tensors
    if encoded.pop("sha256", None) != _checksum(encoded, tensors):
        raise _damaged(file, "its checksum is wrong")
    return _decoded(encoded, tensors), tensors


def read_document(file: Path) -> Document | None:
    """From the header alone: without its tensors, and with no test of the checksum."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if 8 + length > size:
            raise _damaged(file, f"it is cut off after {size:,} bytes")
        text = stream.read(length)
    try:
        header = json.loads(text)
        metadata = header.pop("__metadata__", None) or {}
        whole = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        document = json.loads(metadata[_KEY]) if _KEY in metadata else None
        version = FORMAT.version if document is None else document["version"]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _damaged(file, "its header cannot be read") from None
    if size < whole:
        raise _damaged(file, f"it is cut off after {size:,} of {whole:,} bytes")
    FORMAT.require(version, file)
    return document


def _damaged(file: Path, how: str) -> ValueError:
    return ValueError(f"{file} is damaged: {how}. Copy or download it again.")


def _checksum(encoded: Settings, tensors: State) -> str:
    from zoo.runtime.hashing import tensor_bytes

    digest = hashlib.sha256(json.dumps(encoded, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor_bytes(tensor))
    return digest.hexdigest()


def _encoded(value: Any, path: str, tensors: State) -> Any:
    """Its tensors go into `tensors`, named by their paths, which start with a slash."""
    if isinstance(value, list):
        return [_encoded(item, f"{path}/{at}", tensors) for at, item in enumerate(value)]
    if isinstance(value, dict):
        if all(isinstance(key, str) and not {"$", "/"} & set(key) for key in value):
            return {key: _encoded(item, f"{path}/{key}", tensors) for key, item in value.items()}
        return {"$items": _encoded([list(pair) for pair in value.items()], path, tensors)}
    if value is None or isinstance(value, int | float | str):
        return value
    tensors[path] = value
    return {"$tensor": path}


def _decoded(value: object, tensors: State) -> Any:
    """It takes its tensors out of `tensors`, which leaves the weights."""
    if isinstance(value, list):
        return [_decoded(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return tensors.pop(value["$tensor"])
    if "$items" in value:
        return dict(_decoded(value["$items"], tensors))
    return {key: _decoded(item, tensors) for key, item in value.items()}
