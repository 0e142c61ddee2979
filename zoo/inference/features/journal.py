"""The work of a pass over the samples, and its files, from which a killed job continues."""

import json
import logging
import os
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from zoo.runtime import atomic
from zoo.runtime.documents import Document
from zoo.runtime.hashing import tensor_bytes
from zoo.runtime.versions import Format

FORMAT = Format(1)
PERIOD = 60.0
"""The seconds of work that a kill may lose, unless the sums take long to write."""

_WRITING = 10  # times as long as writing the sums took, the work goes on before the next
_KEY = "continuum-zoo"

_log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]


class Tally:
    """All that is kept of some pieces of the data, by name. Two tallies of other pieces add up.

    Attributes:
        sums: Tensors to which every piece adds.
        parts: Tensors that each belong to one piece, and never change.
    """

    def __init__(self) -> None:
        self.sums: Tensors = {}
        self.parts: Tensors = {}

    def add(self, name: str, term: Tensor) -> None:
        """Add to a sum, in float64."""
        if name in self.sums:
            self.sums[name] += term
        else:
            self.sums[name] = term.to(
                torch.float64, memory_format=torch.contiguous_format, copy=True
            )

    def parts_of(self, prefix: str) -> list[Tensor]:
        """Return the parts whose names start so, in the order of their names."""
        return [self.parts[name] for name in sorted(self.parts) if name.startswith(prefix)]


class Journal:
    """A folder with a *share* for each process that has worked on a job.

    A share's file holds its sums, and names its pieces and the files of its parts. It is replaced
    as a whole, so a kill at any time leaves a consistent share.

    Args:
        folder: That of this job alone. Without one, nothing is kept.
        device: Where the work is done.

    Attributes:
        tally: This process's work, and after `collect` that of all.
    """

    def __init__(self, folder: Path | None, device: torch.device) -> None:
        self.folder, self.device, self.tally = folder, device, Tally()
        self._name = f"share-{uuid.uuid4().hex}"
        self._pieces: list[int] = []
        self._files: list[str] = []
        self._written: set[str] = set()
        self._is_saved, self._due = True, time.monotonic() + PERIOD

    def note(self, piece: int) -> None:
        """Record that the tally has all of a piece, and save it from time to time."""
        self._pieces.append(piece)
        self._is_saved = False
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        """Write this process's share."""
        if self.folder is None or self._is_saved:
            return
        start = time.monotonic()
        if new := {k: v for k, v in self.tally.parts.items() if k not in self._written}:
            self._files.append(f"parts-{uuid.uuid4().hex}")
            self._write(self._files[-1], new, {})
            self._written.update(new)
        summing = time.monotonic()
        self._write(self._name, self.tally.sums, {"pieces": self._pieces, "parts": self._files})
        end = time.monotonic()
        self._is_saved, self._due = True, max(start + PERIOD, end + _WRITING * (end - summing))

    def finished(self) -> dict[str, list[int]]:
        """Return the pieces of the whole shares on the disk, of which no two have one in common."""
        shares: dict[str, list[int]] = {}
        taken: set[int] = set()
        for file in sorted(self.folder.glob("share-*")) if self.folder else ():
            found = self._read(file.stem)
            if found is None or not all(map(self._read, found[1]["parts"])):
                continue
            if taken.isdisjoint(pieces := found[1]["pieces"]):  # unless two jobs ran at once
                shares[file.stem] = pieces
                taken.update(pieces)
        return shares

    @property
    def name(self) -> str | None:
        """That of this process's share, if it has done any work."""
        return self._name if self._pieces else None

    def collect(self, shares: Iterable[str]) -> None:
        """Add the shares of other processes to the tally."""
        for share in shares:
            sums, document = self._required(share)
            for name, term in sums.items():
                self.tally.add(name, term.to(self.device))
            for file in document["parts"]:
                parts = self._required(file)[0]
                self.tally.parts |= {name: part.to(self.device) for name, part in parts.items()}

    def kept(self, name: str, compute: Callable[[], Tensors], always: bool = False) -> Tensors:
        """Return what an earlier process has saved, or compute it and save it if that took long."""
        if found := self._read(name):
            return {key: tensor.to(self.device, copy=True) for key, tensor in found[0].items()}
        start = time.monotonic()
        tensors = compute()
        if self.folder is not None and (always or time.monotonic() - start >= PERIOD / 6):
            self._write(name, tensors, {})
        return tensors

    def _write(self, name: str, tensors: Tensors, document: Document) -> None:
        assert self.folder is not None
        file = self.folder / f"{name}.safetensors"
        tensors = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        document = document | {"version": FORMAT.version, "crc32": _checksum(tensors)}
        try:
            with atomic.drafted(file, self.folder / f".{self._name}.partial") as draft:
                draft.touch()
                mode = draft.stat().st_mode  # safetensors ignores the umask
                save_file(tensors, draft, {_KEY: json.dumps(document)})
                draft.chmod(mode)
                with draft.open("rb+") as stream:
                    os.fsync(stream.fileno())
        except (OSError, SafetensorError) as error:
            raise OSError(f"Cannot write {file}: {error}") from error

    def _read(self, name: str) -> tuple[Tensors, Document] | None:
        """The tensors are mapped from the file, so they take no memory that cannot be reclaimed."""
        if self.folder is None or not (file := self.folder / f"{name}.safetensors").exists():
            return None
        try:
            with safe_open(file, "pt") as stream:
                document = json.loads((stream.metadata() or {})[_KEY])
                tensors = {key: stream.get_tensor(key) for key in stream.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError, ValueError):
            pass
        else:
            FORMAT.require(document.get("version"), file)
            if document.get("crc32") == _checksum(tensors):
                return tensors, document
        _log.warning("%s is damaged, and its work is done again", file)
        return None

    def _required(self, name: str) -> tuple[Tensors, Document]:
        if (found := self._read(name)) is None:
            raise OSError(f"{self.folder} lacks {name}. It must be on a disk that all ranks share.")
        return found


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensor_bytes(tensors[name]), checksum)
    return checksum
