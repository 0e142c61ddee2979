"""`zoo.GramStore`."""

import heapq
import logging
import math
import os
import shutil
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch

from zoo.data.batches import Inputs
from zoo.errors import require_positive, suggest
from zoo.kernels.gram.store.files import INDEXES, KINDS, Index, remove_abandoned
from zoo.kernels.gram.store.gram import StoredGram
from zoo.kernels.gram.store.matrix import TiledMatrix
from zoo.kernels.gram.tiling import entries_bar
from zoo.kernels.kernel import Kernel, Kernels
from zoo.runtime.memory import held_bytes
from zoo.runtime.progress import duration, write_line
from zoo.runtime.ranks import Ranks

Pairs = Sequence[tuple[Inputs, Inputs | None]]
Note = Callable[[], str]

LONG_SECONDS = 60
SMALL = 8192**2  # entries

_log = logging.getLogger(__name__)


class _Place(NamedTuple):
    matrix: TiledMatrix
    row: int
    column: int

    @property
    def entries(self) -> int:
        return self.matrix.entries(self.row, self.column)


class GramStore(Mapping[str, Kernels]):
    """A folder that holds Gram matrices in tiles, so that no entry is computed twice.

    Any kernels and data may share one, and a job that was killed goes on from its finished tiles.
    As a mapping, it gives the NNGP and the NTK of each stored matrix by its name.

    Args:
        path: The folder. It is made when it is first written to.
        distributed: Share the tiles among the ranks of `torch.distributed`. All must make the same
            calls, and see the same folder.
        block: The number of samples along a tile's side. By default a tile takes ten seconds.

    Attributes:
        reused: The share of the last job's entries that were stored already.

    Example:
        >>> ntk = zoo.GramStore("grams").compute(kernel, x).ntk
        >>> ntk[:2, :2], ntk @ y  # each reads only the tiles that it needs
    """

    def __init__(
        self, path: str | os.PathLike, *, distributed: bool = False, block: int | None = None
    ) -> None:
        if block is not None:
            require_positive(block=block)
        self.path, self.distributed, self.block = Path(path).expanduser(), distributed, block
        self.reused = 0.0

    def __repr__(self) -> str:
        return f"GramStore({str(self.path)!r})"

    def __iter__(self) -> Iterator[str]:
        return (file.stem for file in sorted(self.path.glob(INDEXES)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Kernels:
        if name not in list(iter(self)):
            raise KeyError(f"{self.path} has no matrix {name!r}. {suggest(name, list(self))}")
        index = Index.read(self._index_file(name))
        if index.matrices > 1:
            raise ValueError(f"{name} has a matrix for each mode, so it opens only by `compute`")
        return self._opened(index, torch.device("cpu"))

    def compute(self, kernel: Kernel, x1: Inputs, x2: Inputs | None = None) -> Kernels:
        """Return `kernel(x1, x2)` from the disk, and compute only the tiles that it lacks.

        Args:
            kernel: An exact twin from `infinite_width`.
            x1: The samples of the rows, `[n1, ...]`.
            x2: The samples of the columns, `[n2, ...]`. By default they are x1.

        Returns:
            The NNGP and the NTK, `[n1, n2]` in float64, which are read when they are sliced or
            multiplied. The small matrices of outputs in a basis come back in memory.
        """
        (matrix,) = self._fill(kernel, [(x1, x2)])
        return self._kernels(matrix)

    def _fill(self, kernel: Kernel, pairs: Pairs, afterwards: Note = str) -> list[TiledMatrix]:
        """Several matrices as one job, which is checked and shared out as a whole."""
        ranks = Ranks(self.distributed)
        matrices = [TiledMatrix(self.path, kernel.job(*pair), self.block) for pair in pairs]
        names = ranks.each(lambda: [matrix.name for matrix in matrices])
        if any(theirs != names[0] for theirs in names):
            raise ValueError("The ranks differ in their model, data or back end: seed them alike")
        everywhere = (_Place(m, *place) for m in matrices for place in m.index.places())
        places = list({p.matrix.tile(p.row, p.column).name: p for p in everywhere}.values())
        inherited = ChainMap(*ranks.each(lambda: _inheritable(places[ranks.rank :: ranks.size])))
        for matrix in matrices:
            own = sorted(matrix.tile(*place).name for place in matrix.index.places())
            matrix.index.inherited.update({n: inherited[n] for n in own if n in inherited})
        lacking = ranks.each(lambda: self._lacking(places, ranks))
        missing = [places[number] for number in sorted(n for part in lacking for n in part)]
        ranks.first(lambda: self._begin(matrices, missing, len(places)))
        if missing:
            ranks.each(lambda: self._require_shared(matrices[0]))

        share, total = _shared_out(missing, ranks.size)[ranks.rank], _entries(missing)
        self.reused = 1 - total / _entries(places)
        is_shown = kernel.progress and ranks.rank == 0

        def foretell(first: _Place, took: float) -> None:
            if (seconds := took * _entries(share) / first.entries) > LONG_SECONDS and is_shown:
                words = estimate(seconds, total, ranks.size, _bytes(missing), first.matrix.device)
                write_line(f"{words} {afterwards()}".strip())

        with entries_bar(total, is_shown) as bar:
            ranks.work(_computed(share, foretell), lambda done: bar.update(done - bar.n))
        return matrices

    def _kernels(self, matrix: TiledMatrix) -> Kernels:
        if matrix.job.bases:
            return matrix.assembled()
        return self._opened(matrix.index, matrix.device)

    def _opened(self, index: Index, device: torch.device) -> Kernels:
        return Kernels(*(StoredGram(self.path, index, kind, device) for kind in KINDS))

    def _index_file(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def _lacking(self, places: list[_Place], ranks: Ranks) -> list[int]:
        """Of this rank's share of them. Each tile that exists is read, for its checksums."""
        lacking, checked = [], set()
        for number in range(ranks.rank, len(places), ranks.size):
            matrix, row, column = places[number]
            tile = matrix.tile(row, column)
            if not tile.is_whole():
                lacking.append(number)
                if tile.file.exists():
                    _log.warning("%s is damaged, and is computed again", tile.file)
            elif matrix not in checked:
                matrix.require_current(row, column)
                checked.add(matrix)
        return lacking

    def _begin(self, matrices: list[TiledMatrix], missing: list[_Place], tiles: int) -> None:
        remove_abandoned(self.path)
        require_disk(self.path, _bytes(missing))
        for matrix in matrices:
            with nullcontext() if missing else suppress(OSError):  # a full store may be read-only
                matrix.index.write(self._index_file(matrix.name))
        _log.info("%s has %d of this job's %d tiles", self.path, tiles - len(missing), tiles)

    def _require_shared(self, matrix: TiledMatrix) -> None:
        if not self._index_file(matrix.name).exists():
            raise OSError(f"The Gram store {self.path} must be on a disk that all ranks share")


def gram_matrices(
    kernel: Kernel, pairs: Pairs, store: GramStore | None, afterwards: Note = str
) -> list[Kernels]:
    """In float64, and in memory if small or without a store. `afterwards` ends the estimate."""
    if store is None:
        return [kernel(*pair, dtype=torch.float64) for pair in pairs]
    return [
        matrix.assembled() if math.prod(matrix.index.shape) <= SMALL else store._kernels(matrix)
        for matrix in store._fill(kernel, pairs, afterwards)
    ]


def require_disk(store: Path, size: int) -> None:
    folder = next(folder for folder in (store, *store.resolve().parents) if folder.exists())
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"The Gram store {store} needs {size / 1e9:,.1f} GB more, and its disk has "
            f"{free / 1e9:,.1f} GB free. Choose another folder or fewer samples: in a recipe, set "
            "twin.store or twin.max_train_samples."
        )


def _inheritable(places: list[_Place]) -> dict[str, str]:
    """The name of a tile of format 1 for each of these that is absent, where one agrees."""
    found = {}
    for matrix, row, column in places:
        tile = matrix.tile(row, column)
        if not tile.file.exists() and (older := matrix.inheritable(row, column)):
            found[tile.name] = older.name
    return found


def _computed(share: list[_Place], foretell: Callable[[_Place, float], None]) -> Iterator[int]:
    is_first = True
    for place in share:
        matrix, row, column = place
        if not matrix.tile(row, column).is_whole():  # another job may have got there
            if is_first:
                matrix.corner(row, column)  # so that compiling is not timed
            start = perf_counter()
            matrix.compute(row, column)
            if is_first:
                foretell(place, perf_counter() - start)
            is_first = False
        yield place.entries


def _entries(places: list[_Place]) -> int:
    return sum(place.entries for place in places)


def _bytes(places: list[_Place]) -> int:
    return sum(matrix.bytes(row, column) for matrix, row, column in places)


def _shared_out(places: list[_Place], ranks: int) -> list[list[_Place]]:
    """The largest first, each to the rank that has least so far."""
    shares: list[list[_Place]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for place in sorted(places, key=lambda place: -place.entries):
        load, rank = loads[0]
        shares[rank].append(place)
        heapq.heapreplace(loads, (load + place.entries, rank))
    return shares


def estimate(seconds: float, entries: int, ranks: int, disk: int, device: torch.device) -> str:
    memory = f"{held_bytes() / 1e9:,.1f} GB of memory"
    if device.type == "cuda":
        memory += f", and {torch.cuda.max_memory_reserved(device) / 1e9:,.1f} GB on its GPU"
    return (
        f"By its first tile, this job takes about {duration(seconds)} for {entries:,} entries on "
        f"{ranks} rank{'s' * (ranks > 1)}, and {disk / 1e9:,.1f} GB of disk. A rank takes {memory}."
    )
