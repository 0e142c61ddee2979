"""Classification with a twin, as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor

from zoo.data import batches
from zoo.inference.checks import Snapshot, require_targets
from zoo.inference.probabilities import ClassCalibration
from zoo.inference.regressor import KernelRegressor
from zoo.inference.scale import Number
from zoo.inference.solvers import SolverOptions
from zoo.kernels.kernel import Kind

_OF_REGRESSOR = "kernel_", "prior_", "ridge_", "solver_", "n_features_in_", "feature_names_in_"


class KernelClassifier(ClassifierMixin, BaseEstimator):
    """Classify by a twin's regression on one-hot targets, with calibrated probabilities.

    A probability is proportional to softplus(score / softness)^power. Both numbers are fitted to
    the scores of training samples that are each predicted without themselves. A class's only sample
    is then always wrong, and so lowers all confidence a little.

    Args:
        kernel: A twin from `infinite_width`. By default that of an MLP on standardised columns.
        kind: "ntk" or "nngp", as in `KernelRegressor`.
        fit_prior: Learn a scale for each column, `w_std`, `b_std` and the ridge, by the marginal
            likelihood of the one-hot targets.
        ridge: As in `KernelRegressor`. By default it is chosen on the training data.
        solver: "auto", "cholesky", "cg" or "features", as in `KernelRegressor`.
        n_components: About the number of features that "features" regresses on.

    Attributes:
        classes_: The labels, sorted, in the order of the probabilities.
        regressor_: The `KernelRegressor` of the one-hot targets. Its `kernel_`, `prior_`, `ridge_`
            and `solver_` are the classifier's too.
        calibration_: The softness and the power.

    Example:
        >>> labels = ["high" if value > 0 else "low" for value in x[:, 0]]
        >>> zoo.KernelClassifier().fit(x, labels).classes_.tolist()
        ['high', 'low']
    """

    def __init__(
        self,
        kernel: Any = None,
        kind: Kind = "ntk",
        fit_prior: bool = False,
        *,
        ridge: Number | None = None,
        solver: str = SolverOptions.solver,
        n_components: int = SolverOptions.n_components,
    ) -> None:
        self.kernel, self.kind, self.fit_prior = kernel, kind, fit_prior
        self.ridge, self.solver, self.n_components = ridge, solver, n_components

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def __getattr__(self, name: str) -> Any:
        if name in _OF_REGRESSOR and "regressor_" in vars(self):
            return getattr(self.regressor_, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @torch.no_grad()
    def fit(self, x: Any, y: Any, sample_weight: Any = None) -> Self:
        """Regress on the one-hot labels, and calibrate the probabilities.

        Args:
            x: The training samples in the model's view, `[n, ...]`.
            y: Their labels, `[n]`, of any type that can be sorted.
            sample_weight: `[n]`. A sample counts as so many copies of itself.

        Returns:
            The classifier itself.
        """
        if self.solver == "nystrom":
            raise ValueError(
                "solver='nystrom' leaves no sample out to calibrate on: use 'features'"
            )
        require_targets(self, y)
        labels = _labels(y)
        if labels.dtype.kind not in "OMm":  # which refuses measurements
            check_classification_targets(labels)
        try:
            classes, codes = np.unique(labels, return_inverse=True)
        except TypeError:
            raise ValueError("The labels must be of one type, and none may be missing") from None
        if len(classes) == 1:
            raise ValueError(f"All samples are of one class, {classes[0]}. It takes two or more.")
        one_hot = (codes[:, None] == np.arange(len(classes))).astype(np.float64)
        regressor = KernelRegressor(**self.get_params(deep=False))
        rows = regressor.fit(x, one_hot, sample_weight).expansion_.held_out()
        found = ClassCalibration.fit(
            rows.means, rows.targets.argmax(1), rows.weights, rows.distinct
        )
        return self.adopt(regressor, classes, found)

    def adopt(
        self, regressor: KernelRegressor, classes: np.ndarray, calibration: ClassCalibration
    ) -> Self:
        """Become fitted, with what `fit` or a file has for these options."""
        self.regressor_, self.classes_, self.calibration_ = regressor, classes, calibration
        self._snapshot = Snapshot(self.get_params(deep=False))
        return self

    def predict(self, x: Any) -> Any:
        """Return each sample's likeliest label, `[n]`. Tensors give a tensor of numbered labels."""
        scores = self._scores(x)
        labels, given = self.classes_[scores.argmax(1).cpu().numpy()], batches.tensors_of(x)
        is_tensor = given and labels.dtype.kind in "biuf"
        return torch.from_numpy(labels).to(scores.device) if is_tensor else labels

    def predict_log_proba(self, x: Any) -> Any:
        """Return the logarithms of `predict_proba`."""
        scores = self._scores(x)
        logs = self.calibration_.log_probabilities(scores)
        return logs if batches.tensors_of(x) else logs.numpy()

    def predict_proba(self, x: Any) -> Any:
        """Return the probabilities of `classes_`, `[n, classes]` in float64. Arrays give arrays."""
        logs = self.predict_log_proba(x)
        return logs.exp() if isinstance(logs, Tensor) else np.exp(logs)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, for samples and labels on any device."""
        weights = None if sample_weight is None else _labels(sample_weight)
        return float(np.average(_labels(self.predict(X)) == _labels(y), weights=weights))

    def require_unchanged(self) -> None:
        """Refuse a classifier that is not fitted, or whose kernel or options have changed since."""
        check_is_fitted(self)
        self._snapshot.require_same(self.get_params(deep=False))

    def _scores(self, x: Any) -> Tensor:
        self.require_unchanged()
        scores = self.regressor_.predict(x)
        return scores if isinstance(scores, Tensor) else torch.from_numpy(scores)


def _labels(y: Any) -> np.ndarray:
    labels = column_or_1d(y.numpy(force=True) if isinstance(y, Tensor) else y, warn=True)
    if (labels != labels).any():
        raise ValueError("y contains NaN in place of a label. Drop those samples.")
    return labels
