"""A store's files. A matrix is a JSON index of tiles, and a tile a `.npz` with its checksums."""

import json
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from zoo.runtime.atomic import drafted
from zoo.runtime.versions import Format, VersionError

FORMAT = Format(2)
KINDS = "nngp", "ntk"
INDEXES = "*x*-*.json"

_ABANDONED_SECONDS = 3600


class DamagedTileError(OSError):
    pass


@dataclass(frozen=True)
class Tile:
    """Both kernels between two blocks of samples. Its name is the keys of all that made it."""

    store: Path
    name: str
    shape: tuple[int, int, int]
    """Matrices, rows and columns. Only outputs in a basis have several matrices."""

    @property
    def file(self) -> Path:
        return self.store / "tiles" / f"{self.name}.npz"

    def write(self, both: np.ndarray) -> None:
        with _whole_or_not_at_all(self.store, self.file) as stream:
            np.savez(stream, version=FORMAT.version, name=self.name, nngp=both[0], ntk=both[1])

    def read(self, kind: str) -> np.ndarray:
        try:
            with zipfile.ZipFile(self.file) as archive:
                name, values = (_checked(archive, member) for member in ("name", kind))
        except (PermissionError, MemoryError):
            raise
        except Exception as error:  # a damaged archive can raise nearly anything
            raise self._damaged(str(error)) from error
        if name != self.name or values.shape != self.shape:
            raise self._damaged("it holds another tile")
        return values

    def is_whole(self) -> bool:
        try:
            for kind in KINDS:
                self.read(kind)
        except DamagedTileError:
            return False
        return True

    def _damaged(self, reason: str) -> DamagedTileError:
        return DamagedTileError(
            f"The tile {self.file} is missing or damaged: {reason}. "
            "Run the job that made it again, which computes only such tiles."
        )


@dataclass(frozen=True)
class Index:
    """Which tiles make up a matrix. A block of samples is its key and its number of rows."""

    kernel: str
    backend: str
    dtype: str
    matrices: int
    rows: list[tuple[str, int]]
    columns: list[tuple[str, int]]
    symmetric: bool
    """Only the tiles on and above the diagonal exist."""
    inherited: dict[str, str] = field(default_factory=dict)
    """By a tile's name, that of a tile of format 1 which stands in for it."""
    version: int = FORMAT.version

    @property
    def heights(self) -> list[int]:
        return [count for _, count in self.rows]

    @property
    def widths(self) -> list[int]:
        return [count for _, count in self.columns]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.heights), sum(self.widths)

    def tile(self, store: Path, row: int, column: int) -> Tile:
        (left, height), (right, width) = self.rows[row], self.columns[column]
        if left == right and not self.is_own(row, column):
            right += "-copy"  # dropout tells a sample from its copy
        name = f"{self.kernel}/{left}/{right}"
        return Tile(store, self.inherited.get(name, name), (self.matrices, height, width))

    def is_own(self, row: int, column: int) -> bool:
        """Whether the tile is of a block with itself."""
        return self.symmetric and row == column

    def places(self) -> Iterator[tuple[int, int]]:
        for row in range(len(self.rows)):
            for column in range(row if self.symmetric else 0, len(self.columns)):
                yield row, column

    def write(self, file: Path) -> None:
        text = json.dumps(asdict(self)).encode()
        if not (file.is_file() and file.read_bytes() == text):
            with _whole_or_not_at_all(file.parent, file) as stream:
                stream.write(text)

    @classmethod
    def read(cls, file: Path) -> "Index":
        try:
            fields = json.loads(file.read_bytes())
            FORMAT.require(fields["version"], file)
            return cls(**fields)
        except VersionError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{file} is not a Gram matrix's index: {error}. Run the job that made it again."
            ) from None


def unversioned_kernels(store: Path, like: Index) -> list[str]:
    """The kernels of format 1 that may be this index's. Their keys ignored our formulas."""
    kernels = set()
    for file in store.glob(INDEXES):
        with suppress(ValueError):  # a damaged or a newer index is none of format 1
            index = Index.read(file)
            if (index.version, index.backend, index.dtype) == (1, like.backend, like.dtype):
                kernels.add(index.kernel)
    return sorted(kernels)


def remove_abandoned(store: Path) -> None:
    """What a killed job was writing. A younger file may be that of another job."""
    for file in (store / "tiles").glob("*.partial"):
        try:
            if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                file.unlink()
        except FileNotFoundError:
            continue


def _checked(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    with archive.open(f"{member}.npy") as stream:
        values = np.lib.format.read_array(stream, allow_pickle=False)
        if stream.read(1):  # the checksum is compared only at the end
            raise ValueError("its header is wrong")
    return values


@contextmanager
def _whole_or_not_at_all(store: Path, file: Path) -> Iterator[BinaryIO]:
    """Two jobs may write one tile at once: both write the same, and either rename is right."""
    partial = store / "tiles" / f"{uuid.uuid4().hex}.partial"
    try:
        with drafted(file, partial), partial.open("xb") as stream:
            yield stream
    except OSError as error:
        raise OSError(
            f"Cannot write to the Gram store {store}: {error.strerror}. "
            "Its finished tiles are kept, and the same command goes on from them."
        ) from error
