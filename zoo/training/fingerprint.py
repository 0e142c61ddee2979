"""What a run has read: the content of its files, and which samples went into which split.

Files are hashed. Samples are summed instead, since the last bits of standardised or generated
values depend on the processor, and a run must be able to move to another.
"""

import cmath
import hashlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data.base import DataModule
from zoo.data.functions.copies import combined
from zoo.data.steps import Samples
from zoo.internals.pytree import keystr, tree_flatten_with_path
from zoo.runtime import atomic
from zoo.runtime.documents import Document, Settings
from zoo.runtime.hashing import file_digest, json_digest
from zoo.runtime.seeding import kept_generators
from zoo.training.data_sets import is_ours

Fingerprint = Document

_PROBED, _PROBE_TOLERANCE = 8, 1e-4
"""Samples of each split that show how known files were split, and their relative tolerance."""
_SKETCHED = 256
_CHUNK, _BLOCK = 64, 2**16
_REMEMBERED_BYTES = 2**26
_SETTLED_SECONDS = 2
"""A file that has changed more recently could change again within one tick of its clock."""


def fingerprint(data: DataModule, arguments: Settings) -> Fingerprint:
    """Identify the data, wherever it lies. `arguments` are its recipe's, which may name files.

    A class that does not list its `sources` has every sample read once. So has a subclass of ours
    that only inherits the list, since it may read more.
    """
    splits, cls = data.splits, type(data)
    sources = cls.sources(data)  # a user's object may have an attribute of that name
    is_listed = sources is not None and (is_ours(cls) or "sources" in vars(cls))
    sources = list(sources or ())
    if not is_listed:
        sources += [path for value in arguments.values() for path in named_files(value, data.root)]
    parts = {"train": splits.train, "val": splits.val, **splits.tests}
    with kept_generators(0):  # a transform may be random
        sums = {name: _summed(data, samples, is_listed) for name, samples in parts.items()}
    if data.is_table:
        for name, samples in parts.items():
            sums[name]["rows"] = _sketch(samples)
    return {
        "files": _digest(sources),
        "is_listed": is_listed,
        "is_generated": is_listed and not sources,
        "classes": list(splits.description.class_names),
        "splits": sums,
    }


def changes(before: Fingerprint, now: Fingerprint, splits: Sequence[str] | None = None) -> str:
    """What differs, in the files or in these splits or all. It is empty if nothing does."""
    names = [name for name in splits or now["splits"] if name in before["splits"]]
    pairs = {name: (before["splits"][name], now["splits"][name]) for name in names}
    for name, (old, new) in pairs.items():
        if old["samples"] != new["samples"]:
            return f"its {name} split had {old['samples']:,} samples and has {new['samples']:,}"
    if before["classes"] != now["classes"]:
        return "it has other classes"
    if before["is_listed"] != now["is_listed"]:
        return "its class has changed"
    if before["files"] != now["files"]:
        return "its files have another content"
    others = (name for name in names if not has_same_samples(before, now, name))
    return next((f"its {name} split has other samples" for name in others), "")


def has_same_samples(before: Fingerprint, now: Fingerprint, split: str) -> bool:
    old, new = before["splits"][split], now["splits"][split]
    shared = old["sums"].keys() & new["sums"].keys()
    sums = ((old["sums"][tensor], new["sums"][tensor]) for tensor in shared)
    return old["samples"] == new["samples"] and all(
        math.dist(a[:2], b[:2]) <= a[2] for a, b in sums
    )


def scores_training_rows(before: Fingerprint, now: Fingerprint, split: str) -> bool:
    """Whether a table's split has clearly more of the earlier training rows than it had then."""

    def shared(found: Fingerprint) -> tuple[int, int]:
        parts = before["splits"]["train"], found["splits"].get(split, {})
        trained, scored = (np.frombuffer(bytes.fromhex(p.get("rows", "")), "<u8") for p in parts)
        if len(trained) == _SKETCHED:  # it tells nothing of higher hashes
            scored = scored[scored <= trained[-1]]
        return int(np.isin(scored, trained).sum()), max(len(scored), 1)

    (natural, of), (count, total) = shared(before), shared(now)
    return count >= 3 and count / total > 2 * natural / of + 0.05


def _sketch(samples: Dataset) -> str:
    """The lowest hashes of a table's rows: a sample that keeps the same rows of every table."""
    if not (isinstance(samples, Samples) and len(samples)):
        return ""
    rows = torch.column_stack([part[samples.rows].double() for part in (samples.x, samples.y)])
    return np.unique(combined(rows.numpy()))[:_SKETCHED].astype("<u8").tobytes().hex()


def named_files(value: object, root: Path) -> list[Path]:
    """The files that a setting names, as they are or under the data's root."""
    if isinstance(value, list | tuple):
        return [path for item in value for path in named_files(item, root)]
    places = [Path(value).expanduser(), root / value] if isinstance(value, str | Path) else []
    return list(filter(os.path.isfile, places))[:1]


def start_digest(file: Path) -> str:
    """Of a file's size and its first 16 MiB, which is all that format 1 knew of its data."""
    with file.open("rb") as stream:
        content = stream.read(2**24) + str(file.stat().st_size).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def _digest(sources: Sequence[Path | str]) -> str:
    """Of the texts and the files' whole contents. That of large files is remembered."""
    stats = {path: path.stat() for path in sources if isinstance(path, Path)}
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats.values()]
    key = json_digest([list(map(str, sources)), stamps])
    memo = platformdirs.user_cache_path("continuum-zoo") / "digests" / key
    is_large = sum(stat.st_size for stat in stats.values()) > _REMEMBERED_BYTES
    if is_large and memo.is_file():
        return memo.read_text()
    is_settled = all(time.time() - stat.st_ctime > _SETTLED_SECONDS for stat in stats.values())
    with ThreadPoolExecutor() as pool:
        contents: dict[Path | str, str] = dict(
            zip(stats, pool.map(file_digest, stats), strict=True)
        )
    digest = json_digest([contents.get(source, source) for source in sources])
    if is_large and is_settled:
        with suppress(OSError):  # it only saves time
            atomic.replace(memo, digest, shared=True)
    return digest


def _summed(data: DataModule, samples: Any, is_probe: bool) -> Document:
    """For each tensor of a batch: sum_k v_k exp(i a_k) over its values v_k, and a tolerance.

    The phases a_k are all different, so a change of any one value or of the order moves the sum.
    Rounding errors e_k add up to about sqrt(sum_k e_k^2), which gives the tolerance.
    """
    count = len(samples or ())
    rows = range(0, count, -(-count // _PROBED) if is_probe and count else 1)
    sums: dict[str, complex] = {}
    squares: dict[str, float] = {}
    for start in range(0, len(rows), _CHUNK):
        for name, tensor in _tensors(data.batch_of(samples, list(rows[start : start + _CHUNK]))):
            tolerance = 1e-12
            if tensor.is_floating_point():
                rounding = max(16 * torch.finfo(tensor.dtype).eps, tolerance)
                tolerance = _PROBE_TOLERANCE if is_probe else rounding
            for block in tensor.detach().cpu().flatten().split(_BLOCK):
                values = block.double().nan_to_num(math.e, math.pi, -math.pi)
                own = complex(*(_phases()[:, : len(values)] @ values).tolist())
                sums[name] = sums.get(name, 0) * cmath.exp(1j) + own
                squares[name] = squares.get(name, 0) + tolerance**2 * float(values @ values)
    found = {name: [z.real, z.imag, math.sqrt(squares[name])] for name, z in sums.items()}
    return {"samples": count, "sums": found}


def _tensors(batch: Any) -> Iterator[tuple[str, Tensor]]:
    """Of a PyG batch only its own: the neighbour lists within it are the model's."""
    is_graph = hasattr(batch, "to_dict")
    for path, leaf in tree_flatten_with_path(batch.to_dict() if is_graph else batch)[0]:
        if isinstance(leaf, Tensor) and not (is_graph and len(path) > 1):
            leaf = leaf.to_dense()
            yield keystr(path), torch.view_as_real(leaf) if leaf.is_complex() else leaf


@cache
def _phases() -> Tensor:
    turns = torch.arange(_BLOCK, dtype=torch.float64).square() * math.sqrt(2) % 1
    return torch.stack([(2 * math.pi * turns).cos(), (2 * math.pi * turns).sin()])
