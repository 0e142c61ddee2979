"""How an ensemble of infinitely wide networks moves under gradient descent (Lee et al., 2019)."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.checks import (
    Snapshot,
    cannot_pass,
    columns_of,
    require_columns,
    require_graph,
    wants_gradient,
)
from zoo.inference.posterior import needs_float64
from zoo.inference.variance import Explained, covariance_bytes, write_covariance
from zoo.kernels.gram.structured import eigh
from zoo.kernels.inputs import as_input, as_targets, as_tensor
from zoo.kernels.kernel import Kernel
from zoo.runtime.memory import require_memory


class TrainingDynamics:
    """The outputs of infinitely wide networks during full-batch training on the squared error.

    Let K be the NNGP and T the NTK, on the training samples D and the new ones *, and eta the
    learning rate. With A = T*D TDD^-1 (I - (I - eta TDD)^steps), the mean over random initial
    weights is A y, and the covariance is K** - A KD* - K*D A^T + A KDD A^T (Lee et al., 2019).
    Gradient flow has exp(-eta steps TDD) in place of the power.
    Predictions are differentiable in the targets and in the new samples.

    Args:
        kernel: A twin from `infinite_width`, for a model whose outputs are vectors.
        loss: "sum" is half the sum of the squared errors, and "mean" is `nn.MSELoss()`.

    Example:
        >>> dynamics = zoo.TrainingDynamics(zoo.infinite_width(model)).fit(x, y)
        >>> means = dynamics.predict(x_new, [10, 100], dynamics.max_learning_rate / 2)
    """

    def __init__(self, kernel: Kernel, loss: Literal["sum", "mean"] = "sum") -> None:
        if loss not in ("sum", "mean"):
            raise ValueError(f"loss must be 'sum' or 'mean', not {loss!r}")
        self.kernel, self.loss = kernel, loss

    def fit(self, x: Inputs, y: ArrayLike | Tensor) -> Self:
        """Decompose the training samples' NTK. A change of the kernel needs another fit.

        Args:
            x: The training samples in the model's view, `[n, ...]`.
            y: Their targets, `[n]` or `[n, outputs]`.

        Returns:
            The object itself.
        """
        columns, x = columns_of(x), batches.map_tensors(Tensor.clone, as_input(x, "x"))
        self._require_constant(batches.tensors_of(x))
        if self.kernel.output_positions(x) != ():
            raise ValueError("Training dynamics take a model whose outputs have no positions")
        count, device = batches.count(x), batches.values_of(x).device
        y = as_tensor(y, "y")
        targets = as_targets(y, count, device).clone()
        require_memory(5 * 8 * count**2, device, f"The dynamics of {count:,} samples")
        nngp, ntk = self.kernel(x, dtype=torch.float64)
        spectrum, self._vectors = eigh(ntk)
        self._x, self._y, self._nngp, self._columns = x, targets, nngp, columns
        self._spectrum = spectrum.where(spectrum > 1e-13 * spectrum[-1], 0)
        self._scale = 1.0 if self.loss == "sum" else 2 / targets.numel()
        self._dtype = torch.float64 if needs_float64(y) else torch.float32
        self._snapshot = Snapshot(self._options)
        return self

    @property
    def max_learning_rate(self) -> float:
        """The rate from which gradient descent diverges: 2 over the loss's largest curvature."""
        self._snapshot.require_same(self._options)
        return 2 / (self._scale * self._spectrum[-1].item())

    def predict(
        self,
        x: Inputs,
        steps: float | Sequence[float] | Tensor,
        learning_rate: float,
        *,
        flow: bool = False,
        return_cov: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Predict the networks' outputs on new samples after some steps of training.

        Args:
            x: The new samples, `[m, ...]`.
            steps: Their number, which may be `math.inf`. A sequence adds a first axis to results.
            learning_rate: That of gradient descent, below `max_learning_rate`.
            flow: Follow gradient flow for the time `steps * learning_rate`, which never diverges.
            return_cov: Also return the covariance over random initial weights.

        Returns:
            The mean, `[m]` or `[m, outputs]`, and if asked the covariance, `[m, m]`, which all
            outputs share.
        """
        self._snapshot.require_same(self._options)
        require_columns(x, self._columns)
        self._require_constant([steps, learning_rate])
        times = torch.as_tensor(steps, dtype=torch.float64, device=self._y.device)
        if not (learning_rate > 0 and (times >= 0).all()):
            raise ValueError("learning_rate must be positive, and steps not negative")
        if not flow and (learning_rate >= self.max_learning_rate or (times != times.round()).any()):
            raise ValueError(
                f"Gradient descent takes whole steps, and diverges from a learning rate of "
                f"{self.max_learning_rate:.4g}. Lower it, or pass flow=True."
            )
        home = batches.values_of(x := as_input(x, "x")).device
        x = batches.to_device(x, self._y.device)
        dtype = torch.promote_types(batches.values_of(x).dtype, self._dtype)
        count, rate = batches.count(x), learning_rate * self._scale
        if return_cov:
            require_memory(
                covariance_bytes(count, times.numel(), dtype) + 5 * 8 * count * len(self._y),
                self._y.device,
                f"The covariance of {count:,} samples at {times.numel():,} times",
                "Ask for fewer samples or steps at a time.",
            )
        nngp, ntk = self.kernel(x, self._x, dtype=torch.float64)
        require_graph(batches.tensors_of(x), [nngp, ntk] if return_cov else [ntk])
        filters = [self._filter(time, rate, flow)[:, None] for time in times.flatten().tolist()]
        y = self._vectors.T @ self._y.reshape(len(self._y), -1)
        means = torch.stack([ntk @ (self._vectors @ (learned * y)) for learned in filters])
        means = means.view(*times.shape, count, *self._y.shape[1:]).to(dtype)
        if not return_cov:
            return means.to(home)
        prior = self.kernel(x, dtype=torch.float64, against=self._x).nngp
        rotated = self._vectors.T @ ntk.T
        covariances = means.new_empty(len(filters), count, count, 1)
        for at, learned in enumerate(filters):
            write_covariance(covariances[at], prior, self._explained(rotated, learned, nngp))
        return means.to(home), covariances.view(*times.shape, count, count).to(home)

    def _explained(self, rotated: Tensor, learned: Tensor, nngp: Tensor) -> Explained:
        """`rotated` is TD* in the NTK's eigenvectors, and `nngp` is K*D."""
        weights = self._vectors @ (learned * rotated)
        halves = torch.addmm(nngp.T, self._nngp, weights, alpha=-0.5)
        return Explained(weights, halves, nngp.new_zeros(len(nngp)))

    @property
    def _options(self) -> dict[str, object]:
        return {"kernel": self.kernel, "loss": self.loss}

    def _require_constant(self, values: Sequence[object]) -> None:
        if wants_gradient([*values, *self.kernel.settings().values()]):
            what = "training dynamics, except to the targets and the new samples"
            raise cannot_pass(what, "Detach the rest, use a KernelRegressor")

    def _filter(self, time: float, rate: float, flow: bool) -> Tensor:
        """The share of each eigendirection that has been learned, over its eigenvalue."""
        speeds = rate * self._spectrum
        if time == math.inf:
            learned = torch.ones_like(speeds)
        elif flow:
            learned = -(-time * speeds).expm1()
        else:
            slow = -(time * (-speeds.clamp(max=0.5)).log1p()).expm1()
            learned = slow.where(speeds < 0.5, 1 - (1 - speeds) ** time)
        return (learned / self._spectrum).where(self._spectrum > 0, 0)


def log_marginal_likelihood(gram: Tensor, y: ArrayLike | Tensor, noise: float | Tensor) -> Tensor:
    """Return a Gaussian process's evidence, log N(y; 0, gram + noise I), summed over the outputs.

    Args:
        gram: The samples' kernel, `[n, n]`, such as `kernel(x).nngp`.
        y: The targets, `[n]` or `[n, outputs]`.
        noise: The variance of the targets' noise.

    Returns:
        A number in float64, which is differentiable in `gram` and in `noise`.
    """
    if gram.ndim != 2 or gram.shape[0] != gram.shape[1]:
        raise ValueError(f"gram must be a square matrix, not {list(gram.shape)}")
    y = as_targets(y, len(gram), gram.device).reshape(len(gram), -1)
    copies = 5 if wants_gradient([gram, noise]) else 2  # with the backward pass
    what, remedy = f"The likelihood of {len(gram):,} samples", "Use fewer samples."
    require_memory(copies * 8 * gram.numel(), gram.device, what, remedy)
    covariance = gram.to(torch.float64, copy=True)
    covariance.diagonal().add_(noise.to(gram.device) if isinstance(noise, Tensor) else noise)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if failed:
        raise ValueError("The Gram matrix with this noise is singular: raise the noise")
    fit = torch.linalg.solve_triangular(factor, y, upper=False).square().sum()
    return (
        -fit / 2 - y.shape[1] * factor.diagonal().log().sum() - y.numel() * math.log(math.tau) / 2
    )
