"""Digests of tensors, files and settings. Stored files hold them, so none may change."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's values in row-major order, whatever its dtype, layout or device."""
    dense = tensor.detach().to_dense().cpu().contiguous()
    # `flatten` would keep the stride of a single value, which `view` refuses.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def tensor_digest(tensors: Iterable[Tensor]) -> bytes:
    """Return the SHA-256 of the tensors' shapes, dtypes and values."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.shape} {tensor.dtype}".encode())
        digest.update(tensor_bytes(tensor))
    return digest.digest()


def file_digest(file: Path, algorithm: str = "sha256") -> str:
    """Return the digest of a file's content, in hexadecimal."""
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest()


def json_digest(value: object) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
