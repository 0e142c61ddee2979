"""What baselines share: their register, the samples that they learn from, and their tuning."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import cache
from typing import Any, TypeVar, cast

from torch.utils.data import Dataset

from zoo.comparison.predictors.base import Predictor
from zoo.comparison.setups import Setup
from zoo.data.batches import LoaderBatch
from zoo.report.results import BASELINE, Details

T = TypeVar("T")
Grid = Mapping[str, Sequence[float]]
"""The values that each setting may take, in rising order. A search starts in their middle."""


class TooCostlyError(Exception):
    """A baseline's `fit` raises it to be left out. Its message is the reason, for the report."""


class Baseline(Predictor):
    """A simple predictor with a row of its own, on the splits of the network and of the twin.

    A subclass gives `label`, `applies`, `fit` and `predict`, and is decorated with `register`.
    What it puts in `settings` becomes further columns of its row.
    """

    kind = BASELINE

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.settings: Details = {}
        self.prepared: dict[object, Any] = {}
        """What `once` keeps. The baselines of one setup share it."""

    @abstractmethod
    def applies(self) -> bool:
        """Tell whether it suits the task and the data of `self.setup`."""

    @property
    def model_name(self) -> str:
        return type(self).__name__

    def scored_splits(self) -> dict[str, Dataset]:
        splits = self.setup.data.splits
        return {"val": splits.val, "test": splits.tests["test"]}

    def details(self) -> Details:
        return self.settings

    def read(self, samples: Dataset, most: int) -> Iterator[LoaderBatch]:
        """Return the batches of at most so many of a split's samples, which the seed picks."""
        data, count = self.setup.data, len(cast(Sized, samples))
        picked = data.shuffled(count)[:most].sort().values
        for indices in picked.split(data.batch_size) if count else ():
            yield data.batch_of(samples, indices.tolist())

    def once(self, name: object, samples: Dataset, most: int, prepare: Callable[[], T]) -> T:
        """Return what `prepare` makes of at most so many samples, or what another baseline has.

        Args:
            name: Tells apart the ways of preparing them. The result must be left unchanged.
        """
        key = name, id(samples), min(most, len(cast(Sized, samples)))
        if key not in self.prepared:
            self.prepared[key] = samples, prepare()
        return self.prepared[key][1]


BASELINES: list[type[Baseline]] = []
"""All that are registered, in the order of their rows."""

B = TypeVar("B", bound=type[Baseline])


def register(baseline: B) -> B:
    """Add a class to every comparison that it applies to."""
    BASELINES.append(baseline)
    return baseline


def baselines_of(setup: Setup) -> Iterator[Baseline]:
    """Yield one of each kind. Together they read and prepare the samples once."""
    prepared: dict[object, Any] = {}
    for kind in BASELINES:
        baseline = kind(setup)
        baseline.prepared = prepared
        yield baseline


def descend(grid: Grid, error: Callable[[dict[str, float]], float]) -> dict[str, float]:
    """Return settings with a lower `error` than all their neighbours on the grid.

    The search follows one setting for as long as the error falls, and then the next. So a wide
    grid costs few fits.
    """

    def settings(place: tuple[int, ...]) -> dict[str, float]:
        return {name: grid[name][index] for name, index in zip(grid, place, strict=True)}

    error_at = cache(lambda place: error(settings(place)))
    best, before = tuple(len(values) // 2 for values in grid.values()), None
    while best != before:
        before = best
        for axis, values in enumerate(grid.values()):
            for step in (1, -1):
                while 0 <= (index := best[axis] + step) < len(values):
                    other = (*best[:axis], index, *best[axis + 1 :])
                    if not error_at(other) < error_at(best):
                        break
                    best = other
    return settings(best)
