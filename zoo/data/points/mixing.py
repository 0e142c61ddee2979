"""New training scans from a few real ones: mixed, with pasted objects, and as from other lidars.

Scans are in metres about their sensor, with z up. Every change keeps what a lidar's geometry
implies: the side of an object that is seen, and its density at its distance.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zoo.data.points.beams import every_nth_beam
from zoo.errors import DataError

_GAP, _LEAST_POINTS, _LONGEST = 0.8, 20, 15.0
"""An object is at least so many points, with no such gap between them, within so many metres."""
_BEAM_STEPS = (2, 2, 2, 3, 4)


class Sweep(NamedTuple):
    """One turn of a lidar, or a part of it."""

    points: np.ndarray
    """float32 rows of x, y, z and remission."""
    y: np.ndarray
    beam: np.ndarray

    def take(self, rows: np.ndarray) -> "Sweep":
        return Sweep(*(array.take(rows, axis=0) for array in self))

    def mapped(self, matrix: np.ndarray, shift: np.ndarray | None = None) -> "Sweep":
        """Return it with each point p as `matrix @ p + shift`."""
        points = self.points @ matrix.T.astype(np.float32)
        if shift is not None:
            for column, offset in zip(points.T, shift.tolist(), strict=True):
                column += offset  # NumPy is slow along rows of four
        return self._replace(points=points)


class Thing(NamedTuple):
    """An object that was cut from a scan, about the ground under its middle, seen along x."""

    sweep: Sweep
    distance: float


def joined(sweeps: Iterable[Sweep]) -> Sweep:
    return Sweep(*map(np.concatenate, zip(*sweeps, strict=True)))


def things_in(sweep: Sweep, classes: Sequence[int], ground: Sequence[int]) -> list[Thing]:
    """Cut out the connected groups of points of these classes that have the first of them."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import cKDTree

    floor = sweep.points[np.isin(sweep.y, ground)]
    if classes[0] not in sweep.y or not len(floor):
        return []
    sweep = sweep.take(np.flatnonzero(np.isin(sweep.y, classes)))
    cells, cell = np.unique(np.round(sweep.points[:, :3] * 4 / _GAP), axis=0, return_inverse=True)
    pairs = cKDTree(cells).query_pairs(4, output_type="ndarray").T
    count, group = connected_components(
        coo_array((np.ones(pairs.shape[1]), pairs), (len(cells), len(cells))), directed=False
    )
    things = []
    for part in (sweep.take(np.flatnonzero(group[cell.ravel()] == n)) for n in range(count)):
        plan = part.points[:, :2]
        if (part.y == classes[0]).sum() >= _LEAST_POINTS and np.ptp(plan, axis=0).max() < _LONGEST:
            x, y = middle = plan.mean(0)
            height = floor[np.square(floor[:, :2] - middle).sum(1).argmin(), 2]
            turn = _turn(-math.atan2(y, x))
            things.append(Thing(part.mapped(turn, turn @ [-x, -y, -height, 0]), math.hypot(x, y)))
    return things


@dataclass(frozen=True)
class Mixing:
    """The random changes to a training scan. `SemanticKITTI` tells what each number means."""

    mix: float
    paste: int
    drop_beams: float
    drop_remission: float
    miscalibrate: float

    def __post_init__(self) -> None:
        for name in "mix", "drop_beams", "drop_remission":
            if not 0 <= (share := getattr(self, name)) <= 1:
                raise DataError(f"{name} is a share of the scans, from 0 to 1, not {share}")
        for name in "paste", "miscalibrate":
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise DataError(f"{name} must be 0 or more, not {value}")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __call__(
        self,
        sweep: Sweep,
        other: Callable[[], Sweep],
        things: Mapping[str, Sequence[Thing]],
        ground: Sequence[int],
        rng: np.random.Generator,
    ) -> Sweep:
        """`other` draws a training scan, `things` are by kind, and `ground` are classes."""
        sweep = self._miscalibrated(sweep, rng)
        if rng.random() < self.mix:
            sweep = mixed(sweep, self._miscalibrated(other(), rng), rng)
        if self.paste and (kinds := [kind for kind in things.values() if kind]):
            drawn = [_draw(kinds[n], rng) for n in rng.integers(len(kinds), size=self.paste)]
            sweep = pasted(sweep, drawn, ground, rng)
        if rng.random() < self.drop_beams:
            step = int(rng.choice(_BEAM_STEPS))
            sweep = sweep.take(every_nth_beam(sweep.beam, step, int(rng.integers(step))))
        if rng.random() < self.drop_remission:  # any constant, so that any stands in for it later
            points = sweep.points.copy()
            points[:, 3] = rng.choice(points[:, 3])
            sweep = sweep._replace(points=points)
        return sweep

    def _miscalibrated(self, sweep: Sweep, rng: np.random.Generator) -> Sweep:
        if not self.miscalibrate:
            return sweep
        roll, pitch, lift, gain = self.miscalibrate * rng.uniform(-1, 1, 4)
        matrix = _turn(math.radians(roll), (1, 2)) @ _turn(math.radians(pitch), (2, 0))
        matrix[3, 3] = 1.25**gain
        return sweep.mapped(matrix, np.array([0, 0, 0.1 * lift, 0]))


def mixed(sweep: Sweep, other: Sweep, rng: np.random.Generator) -> Sweep:
    """Swap a sector (PolarMix, Xiao et al. 2022), or bands of beams (LaserMix, Kong et al. 2023).

    The other scan is first turned about its sensor.
    """
    both = sweep, other.mapped(_turn(rng.uniform(0, 2 * math.pi)))
    if rng.random() < 0.5:
        x, y = _turn(rng.uniform(0, 2 * math.pi))[:2, 0].tolist()
        own, others = (s.points[:, 0] * x + s.points[:, 1] * y > 0 for s in both)
    else:
        band = (int(sweep.beam.max()) + 1) // int(rng.integers(3, 7)) + 1
        first = int(rng.integers(2 * band))
        own, others = ((s.beam + first) // band % 2 == 0 for s in both)
    result = joined([both[0].take(np.flatnonzero(own)), both[1].take(np.flatnonzero(~others))])
    return result if len(result.y) else sweep


def pasted(
    sweep: Sweep, things: Sequence[Thing], ground: Sequence[int], rng: np.random.Generator
) -> Sweep:
    """Stand each object on a point of the ground, no nearer than it was and thinned to match."""
    some = sweep.take(rng.integers(len(sweep.y), size=4096))
    places = some.points[np.isin(some.y, ground)]
    distances, parts = np.hypot(places[:, 0], places[:, 1]), [sweep]
    for thing in things if len(places) else ():
        at = np.abs(distances - thing.distance * rng.uniform(1, 2)).argmin()
        x, y, z, _ = places[at]
        size, side = rng.uniform(0.85, 1.15), rng.choice([-1, 1])
        matrix = _turn(math.atan2(y, x)) * [size, size * side, size, 1]
        share = (thing.distance / max(distances[at], 1)) ** 2
        kept = np.flatnonzero(rng.random(len(thing.sweep.y)) < share)
        parts.append(thing.sweep.take(kept).mapped(matrix, np.array([x, y, z, 0])))
    return joined(parts)


def _draw(things: Sequence[Thing], rng: np.random.Generator) -> Thing:
    """Small ones are drawn less often: many are fragments."""
    weights = np.sqrt([len(thing.sweep.y) for thing in things])
    return things[rng.choice(len(things), p=weights / weights.sum())]


def _turn(angle: float, axes: tuple[int, int] = (0, 1)) -> np.ndarray:
    """Return the rotation from one axis towards another, as a map of rows with their remission."""
    matrix, cos, sin = np.eye(4), math.cos(angle), math.sin(angle)
    matrix[np.ix_(axes, axes)] = [[cos, -sin], [sin, cos]]
    return matrix
