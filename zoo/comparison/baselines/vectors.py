"""A linear model for any samples of one shape, and scikit-learn's usual ones for tables."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.comparison.baselines.base import Baseline, Grid, TooCostlyError, descend, register
from zoo.comparison.baselines.constant import target_rows
from zoo.comparison.baselines.ridge import Ridge
from zoo.data import batches
from zoo.data.batches import LoaderBatch
from zoo.data.tensors import Tensors
from zoo.tasks import Classification, Regression

Function = Callable[[np.ndarray], np.ndarray]
"""From standardised inputs to standardised targets, or to a score for each class."""

_MOST_NUMBERS = 30_000_000
"""Of the inputs that are held, in float64."""
_FEWEST_SAMPLES = 1000
"""A subset must have so many to stand for larger data."""
_HELD_SHARE = 0.2


class Arrays(NamedTuple):
    """Inputs `[n, features]`, and targets or one-hot rows `[n, outputs]`."""

    x: np.ndarray
    y: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Arrays":
        return Arrays(self.x[rows], self.y[rows])


class OnVectors(Baseline):
    """Learns from flattened and standardised inputs, with the settings that validate best.

    They are judged by the squared error, as a twin's ridge is, which for classes is the Brier
    score. Without a validation split, a fifth of the training samples stands in for it.
    """

    grid: ClassVar[Grid] = {}
    most_samples = 1_000_000
    """It is fitted on at most so many."""
    tuning_samples = 2000
    """Each setting is tried on at most so many."""

    @abstractmethod
    def fitted(self, train: Arrays, is_trial: bool, **settings: float) -> Function:
        """Fit it with some settings. A trial only has to rank them, and may be rough."""

    def applies(self) -> bool:
        if not isinstance(self.setup.task, Classification | Regression):
            return False
        if self.setup.data.view == "points":
            return False
        x = batches.unpack(next(self.read(self.setup.data.splits.train, 1))).inputs
        self.shape = x.shape[1:] if isinstance(x, Tensor) else torch.Size()
        return isinstance(x, Tensor) and x.is_floating_point()

    @property
    def has_classes(self) -> bool:
        return isinstance(self.setup.task, Classification)

    @property
    def is_table(self) -> bool:
        data = self.setup.data
        return data.views == ("vector",) or (isinstance(data, Tensors) and data.source.x.ndim == 2)

    def fit(self) -> None:
        splits, total = self.setup.data.splits, self.setup.samples[0]
        most = min(self.most_samples, _MOST_NUMBERS // self.shape.numel())
        if most < total and not (self.is_table and most >= _FEWEST_SAMPLES):
            raise TooCostlyError(f"{total:,} samples of {self.shape.numel():,} numbers are many")
        x, y = self._tensors(splits.train, most)
        self._x_mean, self._x_scale = x.mean(0), self._scale_of(x)
        self._y_mean = y.new_zeros(()) if self.has_classes else y.mean(0)
        self._y_scale = y.new_ones(()) if self.has_classes else _std(y, (0,))
        train = self._arrays(x, y)
        train = train.take(self.setup.data.shuffled(len(x)).numpy())
        held = self._arrays(*self._tensors(splits.val, most)) if splits.val else None
        self.train_samples = min(total, most)
        if (train.y == train.y[0]).all() or (train.x == train.x[0]).all():  # nothing to learn
            self._function: Function = lambda x: np.tile(train.y.mean(0), (len(x), 1))
            return
        with warnings.catch_warnings(action="ignore"):  # of trials that converge slowly
            self._function = self.tuned(train, held)

    def tuned(self, train: Arrays, held: Arrays | None) -> Function:
        """Choose the settings, and fit them on all of `train`."""
        trial = train
        if held is None:
            count = math.ceil(_HELD_SHARE * len(train.x))
            trial, held = train.take(slice(count, None)), train.take(slice(count))
        chosen = self.chosen(*(part.take(slice(self.tuning_samples)) for part in (trial, held)))
        self.settings |= chosen
        return self.fitted(train, False, **chosen)

    def chosen(self, trial: Arrays, held: Arrays) -> dict[str, float]:
        """Return the settings with which a fit of `trial` does best on `held`."""
        grid = self.choices(trial.x.shape[1])
        return descend(grid, lambda some: _error(self.fitted(trial, True, **some), held))

    def choices(self, columns: int) -> Grid:
        """Return the settings that suit so many columns."""
        return self.grid

    def predict(self, batch: LoaderBatch) -> Tensor:
        x = batches.unpack(batch).inputs
        output = torch.from_numpy(self._function(self._standardised(x.cpu())))
        return (output.reshape(len(x), -1) * self._y_scale + self._y_mean).to(x.device)

    def estimator(self, model: Any, train: Arrays) -> Function:
        """Fit one of scikit-learn's. A class that it has not seen gets the probability 0."""
        if not self.has_classes:
            return model.fit(
                train.x, train.y.squeeze(1) if train.y.shape[1] == 1 else train.y
            ).predict
        labels, every = train.y.argmax(1), np.eye(train.y.shape[1])
        if (labels == labels[0]).all():
            return lambda x: every[labels[:1].repeat(len(x))]
        fitted = model.fit(train.x, labels)
        return lambda x: fitted.predict_proba(x) @ every[fitted.classes_]

    def _tensors(self, samples: Dataset, most: int) -> tuple[Tensor, Tensor]:
        return self.once(OnVectors, samples, most, lambda: self._joined(samples, most))

    def _joined(self, samples: Dataset, most: int) -> tuple[Tensor, Tensor]:
        pairs = [
            (batches.unpack(batch).inputs, target_rows(self.setup.task, batch))
            for batch in self.read(samples, most)
        ]
        x, y = (torch.cat(side).double() for side in zip(*pairs, strict=True))
        known = ~y.isnan().any(1)
        return (x, y) if known.all() else (x[known], y[known])

    def _scale_of(self, x: Tensor) -> Tensor:
        """One for each column or channel. Flattened images, and a `Table`, have theirs already."""
        is_scaled = x.ndim == 2 and (self.setup.data.is_table or not self.is_table)
        return _std(x, (0, 1) if is_scaled else (0, *range(2, x.ndim)))

    def _standardised(self, x: Tensor) -> np.ndarray:
        return ((x - self._x_mean) / self._x_scale).flatten(1).numpy()

    def _arrays(self, x: Tensor, y: Tensor) -> Arrays:
        return Arrays(self._standardised(x), ((y - self._y_mean) / self._y_scale).numpy())


@register
class Linear(OnVectors):
    """Logistic regression for classes, and ridge regression for numbers."""

    label = "linear"
    tuning_samples = 10_000
    most_samples = 100_000

    def choices(self, columns: int) -> Grid:
        """Start where the logits' prior variance is about 3: a weak penalty converges slowly."""
        middle = round(math.log10(3 / columns))
        return {"C": [10.0 ** (middle + step) for step in range(-5, 6)]}

    def fitted(self, train: Arrays, is_trial: bool, **settings: float) -> Function:
        from sklearn.linear_model import LogisticRegression

        steps = 60 if is_trial and train.x.size > 1_000_000 else 300
        return self.estimator(LogisticRegression(max_iter=steps, **settings), train)

    def tuned(self, train: Arrays, held: Arrays | None) -> Function:
        if self.has_classes:
            return super().tuned(train, held)
        x, y = map(torch.from_numpy, train)
        ridge = Ridge(x, y, held and (torch.from_numpy(held.x), torch.from_numpy(held.y)))
        self.settings["ridge"] = ridge.ridge
        return lambda x: ridge(torch.from_numpy(x)).numpy()


class OnTables(OnVectors):
    def applies(self) -> bool:
        return super().applies() and self.is_table


@register
class RBFKernel(OnTables):
    """Kernel ridge regression with exp(-gamma |x - x'|^2 / (the inputs' total variance)).

    On many samples it takes Nystrom's features.
    """

    label = "RBF kernel"
    grid: ClassVar[Grid] = {"gamma": [3.0**power for power in range(-6, 6)]}
    ridges = 10.0 ** np.arange(-7, 3.5, 0.5)
    most_samples, tuning_samples = 20_000, 1000
    exact_samples, landmarks = 3000, 1000

    def chosen(self, trial: Arrays, held: Arrays) -> dict[str, float]:
        """Try every ridge with each gamma: one at a time, the search would stop in side valleys."""
        from sklearn.metrics.pairwise import rbf_kernel

        size, mean = trial.x.var(0).sum() or 1.0, trial.y.mean(0)

        @cache
        def errors(gamma: float) -> list[float]:
            values, vectors = np.linalg.eigh(rbf_kernel(trial.x, gamma=gamma / size))
            rows = rbf_kernel(held.x, trial.x, gamma / size) @ vectors
            projected, truth = vectors.T @ (trial.y - mean), held.y - mean
            outputs = (rows / (values + ridge) @ projected for ridge in self.ridges)
            return [np.square(output - truth).mean() for output in outputs]

        gamma = descend(self.grid, lambda some: min(errors(some["gamma"])))["gamma"]
        return {"gamma": gamma, "ridge": float(self.ridges[np.argmin(errors(gamma))])}

    def fitted(self, train: Arrays, is_trial: bool, **settings: float) -> Function:
        from sklearn import kernel_approximation, kernel_ridge, linear_model, pipeline

        gamma, ridge = settings["gamma"] / (train.x.var(0).sum() or 1.0), settings["ridge"]
        model = kernel_ridge.KernelRidge(ridge, kernel="rbf", gamma=gamma)
        if len(train.x) > self.exact_samples:
            self.settings["landmarks"] = self.landmarks
            features = kernel_approximation.Nystroem(
                gamma=gamma, n_components=self.landmarks, random_state=self.setup.data.seed % 2**32
            )
            model = pipeline.make_pipeline(features, linear_model.Ridge(ridge, copy_X=False))
        mean = train.y.mean(0)
        model.fit(train.x, train.y - mean)
        return lambda x: model.predict(x).reshape(len(x), -1) + mean


@register
class RandomForest(OnTables):
    """A random forest of 128 trees, each on at most 5,000 rows."""

    label = "random forest"
    grid: ClassVar[Grid] = {"max_features": [0.1, 0.33, 1.0], "min_samples_leaf": [1, 3, 10]}
    tuning_samples = 1000

    def choices(self, columns: int) -> Grid:
        """A tree's time grows with its rows times the columns that a split tries."""
        tried = max(32, 4 * math.sqrt(columns), 100_000 / self.train_samples)
        most = min(tried / columns, 1.0)
        return {**self.grid, "max_features": [most * share for share in self.grid["max_features"]]}

    def fitted(self, train: Arrays, is_trial: bool, **settings: float) -> Function:
        from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

        model = (RandomForestClassifier if self.has_classes else RandomForestRegressor)(
            32 if is_trial else 128,
            max_samples=min(len(train.x), 5000),
            random_state=self.setup.data.seed % 2**32,
            **settings,
        )
        return self.estimator(model, train)


@register
class GradientBoosting(OnTables):
    """Boosted trees on histograms. It has a model for each class or output.

    Each model's time and memory grow with the columns, however few the rows. So of a wide table it
    takes the columns that correlate most with a training target.
    """

    label = "gradient boosting"
    grid: ClassVar[Grid] = {"max_leaf_nodes": [4, 12, 36], "max_iter": [25, 75, 225]}
    most_samples, most_outputs = 100_000, 30

    def fitted(self, train: Arrays, is_trial: bool, **settings: float) -> Function:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
        from sklearn.multioutput import MultiOutputRegressor

        if (outputs := train.y.shape[1]) > self.most_outputs:
            raise TooCostlyError(f"it needs a model for each of {outputs:,} outputs")
        models = 1 if self.has_classes and outputs == 2 else outputs
        columns = _most_correlated(train, max(600 // models, 100))
        if len(columns) < train.x.shape[1]:
            self.settings["columns"] = len(columns)
        if is_trial and models > 2:  # the same way in longer steps
            settings |= {"learning_rate": 0.3, "max_iter": settings["max_iter"] // 3}
        kind = HistGradientBoostingClassifier if self.has_classes else HistGradientBoostingRegressor
        model = kind(
            min_samples_leaf=min(20, 1 + len(train.x) // 100),
            early_stopping=False,
            random_state=self.setup.data.seed % 2**32,
            **settings,
        )
        model = model if self.has_classes or outputs == 1 else MultiOutputRegressor(model)
        function = self.estimator(model, Arrays(train.x[:, columns], train.y))
        return lambda x: function(x[:, columns])


def _most_correlated(train: Arrays, count: int) -> np.ndarray:
    """The places of so many columns, in their order."""
    x_std, y_std = (np.where((std := side.std(0)) > 0, std, np.inf) for side in train)
    strengths = np.abs(train.x.T @ ((train.y - train.y.mean(0)) / y_std)).max(1) / x_std
    return np.sort(np.argsort(-strengths, kind="stable")[:count])


def _error(function: Function, held: Arrays) -> float:
    return float(np.square(function(held.x).reshape(held.y.shape) - held.y).mean())


def _std(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The standard deviation about each entry's own mean, pooled over axes, or 1 for 0."""
    is_constant = (values == values[0]).all(0, keepdim=True)
    variances = values.var(0, correction=0, keepdim=True).masked_fill(is_constant, 0)
    std = variances.mean(axes, keepdim=True).sqrt()[0]
    return std.where(std > 0, 1)
