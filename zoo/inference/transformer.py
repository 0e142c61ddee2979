"""A twin's features, as a scikit-learn transformer."""

from typing import Any, Self

import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from zoo.data import batches
from zoo.inference.checks import Snapshot, cannot_pass, columns_of, require_columns, wants_gradient
from zoo.kernels.feature_error import measured_error
from zoo.kernels.feature_map import Kind
from zoo.kernels.inputs import as_input
from zoo.kernels.kernel import Kernel


class KernelFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Features z of a twin, with z(x) . z(x') close to its kernel, at a cost linear in the samples.

    The twin's kernel program is run on vectors. Linear steps are exact, and each activation is
    replaced by Nystrom's method on landmarks from the training data (Mairal, 2016).

    Args:
        kernel: A twin from `infinite_width`, or a `SignKernel`.
        kind: "ntk" or "nngp".
        n_components: About the number of features. The error falls as it grows.
        random_state: The seed of the choice of landmarks.

    Attributes:
        n_components_: The number of features. Few training samples give fewer than were asked for.

    Example:
        >>> features = zoo.KernelFeatures(zoo.infinite_width(model), n_components=1024).fit(x)
        >>> z = features.transform(x_new)  # z @ z.T is close to kernel(x_new).ntk
        >>> features.error(x_new)
    """

    def __init__(
        self, kernel: Kernel, kind: Kind = "ntk", n_components: int = 4096, *, random_state: int = 0
    ) -> None:
        self.kernel, self.kind = kernel, kind
        self.n_components, self.random_state = n_components, random_state

    def fit(self, x: Any, y: Any = None) -> Self:
        """Choose the landmarks, from as many random samples as the rank needs.

        Args:
            x: Training samples in the model's view, `[n, ...]`.
            y: Ignored.

        Returns:
            The transformer itself.

        Raises:
            NoTwinError: A step of the twin has no features. The message names it.
            MemoryError: The rank cannot fit in memory. No work has been done then.
        """
        if not isinstance(self.kernel, Kernel):
            raise TypeError(
                f"kernel must be a twin from zoo.infinite_width, not {type(self.kernel).__name__}"
            )
        columns, x = columns_of(x), as_input(x, "x")
        features = self.kernel.features([self.kind], self.n_components).fit(x, self.random_state)
        self.n_components_ = features(batches.take(x, slice(1)))[self.kind].shape[-1]
        self.map_, self.columns_ = features, columns
        self.n_features_in_ = batches.values_of(x)[0].numel()
        self._n_features_out = self.n_components_
        self._snapshot = Snapshot(self.get_params(deep=False))
        return self

    def transform(self, x: Any) -> Any:
        """Compute the features of samples. Arrays give arrays, and tensors stay on their device.

        Args:
            x: Samples like those of `fit`. A DataFrame must have the same columns, in order.

        Returns:
            `[n, n_components_]`. Where the model's outputs have positions, there is a row for each
            position of each sample in turn. They are float64 where the kernel needs that.
        """
        self._require_fit_for(x)
        if wants_gradient(given := batches.tensors_of(x)):
            raise cannot_pass("features", "Detach the inputs")
        features = self.map_(x)[self.kind]
        return features if given else features.numpy()

    @torch.no_grad()
    def error(self, x: Any) -> float:
        """Measure the relative error of the centred Gram matrix, in the Frobenius norm.

        Args:
            x: Samples that `fit` has not seen. It takes up to 64 of them, as the cost of their
                exact entries allows, and cuts them down if even a few cost too much.

        Returns:
            |H (Z Z^T - K) H| / |H K H|, where H takes off the mean over the samples. It is
            NaN if the exact entries cost too much at every size that the model takes.
        """
        self._require_fit_for(x)
        return measured_error(self.kernel, self.map_, as_input(x, "x")).errors[self.kind]

    def _require_fit_for(self, x: Any) -> None:
        check_is_fitted(self)
        self._snapshot.require_same(self.get_params(deep=False))
        require_columns(x, self.columns_)
