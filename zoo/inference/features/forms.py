"""The two forms in which the features of the training rows are kept: summed, or row by row.

A row's features are f = mean + directions a + r. The few large directions hold most of its norm,
and their coefficients a stay in float64. So the rounding of the rest r, which is what costs time
and memory, is relative to the small eigenvalues and not to the largest.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from zoo.inference.features.journal import Tally
from zoo.kernels.backends.products import inner, normal_product
from zoo.kernels.gram.structured import eigh

PANEL = 1024
"""The width of a panel of the sums."""

_DIRECTIONS = 64
_BAND_ENTRIES = 2**25


class Frame(NamedTuple):
    """What is taken off each row, in the precision of the products. Any frame is exact."""

    mean: Tensor
    """`[features]`."""
    directions: Tensor
    """`[features, k]`, about orthonormal."""

    @classmethod
    def of(cls, features: Tensor, dtype: torch.dtype) -> Self:
        """Return the mean of a few rows and, unless `dtype` is float64, their main directions."""
        mean = features.double().mean(0)
        if dtype == torch.float64:
            return cls(mean, mean.new_zeros(len(mean), 0))
        rows = features - mean
        values, vectors = eigh(rows @ rows.T)
        kept = (values > 1e-10 * values[-1]).nonzero()[-_DIRECTIONS:, 0]
        return cls(mean.to(dtype), (rows.T @ (vectors[:, kept] / values[kept].sqrt())).to(dtype))

    @property
    def basis(self) -> Tensor:
        """[mean, directions] in float64, which the first columns of a row's side multiply."""
        return torch.cat([self.mean[:, None], self.directions], 1).double()

    def split(self, features: Tensor, beside: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rest r of each row, and its side [1, a, `beside`] in float64."""
        rest = features.to(self.mean.dtype) - self.mean
        along = rest @ self.directions
        rest.addmm_(along, self.directions.T, alpha=-1)
        return rest, torch.cat([torch.ones_like(beside[:, :1]), along.double(), beside], 1)


class Moments(NamedTuple):
    """Weighted sums over the rows, of products of their rests r and sides s."""

    cross: Tensor
    """r s^T."""
    own: Tensor
    """s s^T."""
    squares: Tensor
    """The diagonal of r r^T."""

    @classmethod
    def of(cls, rest: Tensor, side: Tensor) -> Self:
        return cls(rest.double().T @ side, side.T @ side, rest.square().sum(0).double())


class Form(ABC):
    """R, the weighted sum of r r^T over some sets of rows, which are held in a tally.

    Each method works on the leading features alone, as many as its argument has.

    Args:
        tally: Where the rows are held.
        names: Those of the sets. `add` adds to the first.
        dtype: The precision in which a row is multiplied, or stored.
    """

    def __init__(self, tally: Tally, names: list[str], dtype: torch.dtype) -> None:
        self.tally, self.names, self.dtype = tally, names, dtype

    @abstractmethod
    def add(self, key: str, rest: Tensor, side: Tensor) -> None:
        """Take rows that are scaled by the roots of their weights, and that `key` sorts."""

    @abstractmethod
    def moments(self) -> Moments:
        """Return the sums beside R."""

    @abstractmethod
    def times(self, v: Tensor) -> Tensor:
        """Return R v."""

    @abstractmethod
    def sketched(self, sketch: "Sketch") -> Tensor:
        """Return R times the sketch's matrix, `[features, rank]`."""


class Sketch:
    """A random `[size, rank]` matrix with one sign in each row, whose product costs one pass."""

    def __init__(self, size: int, rank: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        self.size, self.rank = size, rank
        self._signs = (2 * torch.randint(2, (size,), generator=generator) - 1).to(device)
        self._shifts = torch.randint(rank, (size // rank + 1,), generator=generator).tolist()

    def __call__(self, rows: Tensor, start: int = 0) -> Tensor:
        """Multiply `[n, columns]`, whose columns are those from `start` on, by the matrix."""
        out, signs = rows.new_zeros(len(rows), self.rank), self._signs[start:].to(rows.dtype)
        at = 0
        while at < rows.shape[1]:  # each run of `rank` columns is rotated by a shift of its own
            run, place = divmod(start + at, self.rank)
            to = (place + self._shifts[run]) % self.rank
            width = min(self.rank - max(place, to), rows.shape[1] - at)
            out[:, to : to + width].addcmul_(rows[:, at : at + width], signs[at : at + width])
            at += width
        return out


class Sums(Form):
    """The lower half of R, in panels of float64. Its memory does not grow with the rows."""

    def add(self, key: str, rest: Tensor, side: Tensor) -> None:
        name, columns = self.names[0], rest.T.contiguous()
        for field, term in Moments.of(rest, side)._asdict().items():
            self.tally.add(f"{name}/{field}", term)
        for start in range(0, len(columns), PANEL):
            product = inner(columns[start:], columns[start : start + PANEL])
            self.tally.add(f"{name}/panel/{start}", product)

    def moments(self) -> Moments:
        return Moments(*(self._summed(field) for field in Moments._fields))

    def times(self, v: Tensor) -> Tensor:
        out = torch.zeros_like(v)
        for start, panel in self._panels(len(v)):
            end = start + panel.shape[1]
            out[start:].addmm_(panel, v[start:end])
            out[start:end].addmm_(panel[end - start :].T, v[end:])
        return out

    def sketched(self, sketch: Sketch) -> Tensor:
        out = self._summed("own").new_zeros(sketch.size, sketch.rank)
        for start, panel in self._panels(sketch.size):
            end = start + panel.shape[1]
            out[start:] += sketch(panel, start)
            if end < sketch.size:
                out[start:end] += sketch(panel[end - start :].T, end)
        return out

    def lower(self, start: int, end: int, size: int) -> Tensor:
        """Return a copy of R[start:size, start:end], in which only the lower half is certain."""
        out = self._summed("own").new_zeros(size - start, min(end, size) - start)
        for first, panel in self._panels(size):
            left, right = max(first, start), min(first + panel.shape[1], end)
            if left < right:
                out[left - start :, left - start : right - start] = panel[
                    left - first :, left - first : right - first
                ]
        return out

    def _panels(self, size: int) -> Iterator[tuple[int, Tensor]]:
        for start in range(0, size, PANEL):
            yield start, self._summed(f"panel/{start}")[: size - start, : size - start]

    def _summed(self, field: str) -> Tensor:
        """The sets are merged for good when they are first used together."""
        sums, first = self.tally.sums, f"{self.names[0]}/{field}"
        for name in self.names[1:]:
            if (other := sums.pop(f"{name}/{field}", None)) is not None:
                self.tally.add(first, other)
        return sums[first]


class Rows(Form):
    """The rests themselves. Where rows are few beside the features, this costs less than R.

    Each piece is stored with a scale of its own, so that float16 holds any units.
    """

    def add(self, key: str, rest: Tensor, side: Tensor) -> None:
        largest = max(rest.amax().item(), -rest.amin().item(), 1e-30)
        scale = 2.0 ** (math.frexp(largest)[1] - 15)  # a power of two, which rounds nothing
        stored = {"rest": rest.div_(scale).to(self.dtype), "side": side}
        for field, part in (stored | {"scale": side.new_tensor([scale])}).items():
            self.tally.parts[f"{self.names[0]}/{field}/{key}"] = part

    def sides(self) -> Tensor:
        """Return the sides of all rows, or an empty vector if there are none."""
        return torch.cat(self._parts("side") or [torch.zeros(0)])

    def rests(self, size: int | None = None) -> Iterator[Tensor]:
        """Yield the rests of all rows in parts, in float64."""
        for stored, scale in self._stored():
            for block in stored[:, :size].split(max(_BAND_ENTRIES // 4 // stored.shape[1], 1)):
                yield block.to(torch.float64, copy=True).mul_(scale)

    def moments(self) -> Moments:
        sides, start, total = self.sides(), 0, None
        for rest in self.rests():
            terms = Moments.of(rest, sides[start : (start := start + len(rest))])
            total = terms if total is None else Moments(*map(Tensor.add_, total, terms))
        assert total is not None
        return total

    def times(self, v: Tensor) -> Tensor:
        # Columns of any size would leave the range of float32.
        sizes = v.abs().amax(0).clamp(min=torch.finfo(v.dtype).tiny)
        unit = max(scale for _, scale in self._stored())
        pieces = [(stored, (scale / unit) ** 2) for stored, scale in self._stored()]
        return normal_product(pieces, (v / sizes).to(self._arithmetic)).to(v) * (sizes * unit**2)

    def sketched(self, sketch: Sketch) -> Tensor:
        pieces = [(stored[:, : sketch.size], scale) for stored, scale in self._stored()]
        unit = max(scale for _, scale in pieces)
        images = [sketch(rows.to(self._arithmetic)) * (scale / unit) ** 2 for rows, scale in pieces]
        transposed = torch.cat(images).T.contiguous()
        images.clear()
        out = transposed.new_empty(sketch.size, sketch.rank, dtype=torch.float64)
        width = max(_BAND_ENTRIES // transposed.shape[1], 1)
        for start in range(0, sketch.size, width):
            band = torch.cat([rows[:, start : start + width] for rows, _ in pieces])
            out[start : start + width] = inner(band.to(self._arithmetic).T, transposed)
        return out.mul_(unit**2)

    @property
    def _arithmetic(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def _parts(self, field: str) -> list[Tensor]:
        return [part for name in self.names for part in self.tally.parts_of(f"{name}/{field}/")]

    def _stored(self) -> Iterator[tuple[Tensor, float]]:
        return zip(self._parts("rest"), map(Tensor.item, self._parts("scale")), strict=True)
