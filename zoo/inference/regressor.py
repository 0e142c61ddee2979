"""Regression with a twin, as a scikit-learn estimator."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from zoo import batches
from zoo.inference.ridge import inverse_of, solve
from zoo.inference.rows import from_rows, to_rows
from zoo.inference.solver import Method, Solver
from zoo.kernels.grams import ModalGram
from zoo.kernels.inputs import as_input, as_tensor
from zoo.kernels.kernel import Kernels
from zoo.kernels.store import GramStore, StoredGram
from zoo.kernels.store.store import gram_matrices

Kind = Literal["ntk", "nngp"]

_CROSS_ENTRIES = 2**24  # of the kernel between new and training samples, held at once
_KEPT_ROWS = 2048  # a matrix of 34 MB

_log = logging.getLogger(__name__)


class KernelRegressor(RegressorMixin, BaseEstimator):
    """The mean is k(x, X) (k(X, X) + ridge)^-1 y, solved in float64.

    Args:
        kernel: A twin from `infinite_width`. Or "precomputed": then each `x` is a kernel to the
            training samples, as one matrix or as the pair that a twin gives.
        kind: "nngp" for the GP posterior, "ntk" for the ensemble of networks trained to the end.
        ridge: Relative to the Gram matrix's mean diagonal. By default it is chosen on the
            training data.
        noise: The targets' noise variance: an absolute ridge, in place of `ridge`.
        fit_intercept: Add a constant that is not penalised. Otherwise the prior's mean is zero.
        store: A `GramStore` or its folder, to hold the Gram matrices in place of memory.
        solver: "cholesky"; "cg" for conjugate gradients; "auto" for the first while it fits in
            memory; or "nystrom", which is approximate.
        tolerance: The relative residual at which "cg" stops.
        landmarks: The number of samples that "nystrom" is built on, and "cg"'s preconditioner.

    Attributes:
        ridge_: The relative ridge that was used.
        dual_coef_: The weights of the Gram matrix's rows.
        intercept_: The constant of each output.
        solver_: The method that was used.
        residual_: The solve's relative residual. None for "nystrom".
        approximate_: Whether the predictions are those of an approximation to the kernel.
    """

    def __init__(
        self,
        kernel: Any,
        kind: Kind = "ntk",
        ridge: float | None = None,
        *,
        noise: float | None = None,
        fit_intercept: bool = False,
        store: GramStore | str | os.PathLike | None = None,
        solver: Method = "auto",
        tolerance: float = Solver.tolerance,
        landmarks: int = Solver.landmarks,
    ) -> None:
        self.kernel, self.kind, self.ridge = kernel, kind, ridge
        self.noise, self.fit_intercept = noise, fit_intercept
        self.store, self.solver = store, solver
        self.tolerance, self.landmarks = tolerance, landmarks

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    @torch.no_grad()
    def fit(self, x: Any, y: Any) -> Self:
        """For targets shaped as the model's output, or without its channel axis for one channel.

        To classify, give one-hot targets. Where the outputs have positions, NaN marks one without
        a target, such as padding.
        """
        if self.kind not in ("ntk", "nngp"):
            raise ValueError(f"kind must be 'ntk' or 'nngp', not {self.kind!r}")
        if self.ridge is not None and self.noise is not None:
            raise ValueError("Give a relative ridge or an absolute noise, but not both")
        solver = Solver(self.solver, self.tolerance, self.landmarks)
        if solver.is_approximate and (self.fit_intercept or self.kernel == "precomputed"):
            raise ValueError("solver='nystrom' takes neither an intercept nor a precomputed kernel")
        if self.kernel == "precomputed":
            grams = self._given(x)
            gram = getattr(grams, self.kind)
            if gram.shape[0] != gram.shape[1] or not torch.allclose(gram, gram.T, 1e-4):
                raise ValueError("A precomputed kernel of the training samples must be symmetric")
            self.x_, targets = None, self._targets(y, gram, ())
        else:
            x = batches.map_tensors(Tensor.clone, as_input(x, "x"))
            targets = self._targets(y, x, self.kernel.output_positions(x))
            self.x_ = solver.support(self.kernel, x)
            leave_one_out = self.ridge is None and self.noise is None
            (grams,) = solver.matrices(self.kernel, x, self.x_, [], self._store, leave_one_out)
            gram = getattr(grams, self.kind)
        if len(targets) != gram.shape[0]:
            raise ValueError(f"y has {len(targets)} rows for {gram.shape[0]} output points")

        centre = targets.nanmean(0) * self.fit_intercept
        self.ridge_, self.dual_coef_, self.solver_, self.inverse_, self.residual_ = solve(
            gram, targets - centre, self.ridge, solver, noise=self.noise
        )
        self.approximate_, self.has_target_ = solver.is_approximate, ~targets.isnan().any(1)
        self.constant_, self.intercept_ = None, centre
        if self.fit_intercept:  # generalised least squares, which makes the weights sum to zero
            assert self.inverse_ is not None
            self.constant_ = self.inverse_(torch.ones_like(targets[:, :1]))
            rest = self.dual_coef_.sum(0) / self.constant_.sum()
            self.dual_coef_, self.intercept_ = (
                self.dual_coef_ - self.constant_ * rest,
                centre + rest,
            )
        self.nngp_ = grams.nngp if self.kind == "ntk" and not self.approximate_ else None
        self.grams_ = None if self.approximate_ else if_small(grams)
        self.n_features_in_ = (
            len(targets) if self.x_ is None else batches.values_of(self.x_)[0].numel()
        )
        return self

    @torch.no_grad()
    def predict(
        self, x: Any, return_std: bool = False, return_cov: bool = False, *, prior: Any = None
    ) -> Any:
        """The mean, shaped as y was. Tensors give tensors, and arrays give arrays.

        On request it gives the deviation in the same shape, or the covariance of one output
        between all rows. Both are the function's, without noise, in the units of the prior. With a
        precomputed kernel they need `prior`, the NNGP of the new samples with themselves.
        """
        check_is_fitted(self)
        if return_std and return_cov:
            raise ValueError("Ask for the deviation or for the covariance, but not both")
        as_array, spread = not batches.tensors_of(x), return_std or return_cov
        if spread and self.approximate_:
            raise ValueError("solver='nystrom' gives no deviation: its own would be too small")
        crosses: Iterable[Kernels]
        if self.x_ is None:
            crosses, positions = [given := self._given(x, columns=len(self.dual_coef_))], ()
            dtype = (batches.tensors_of(x) or [given.ntk])[0].dtype
            prior = self._given_prior(prior, given, return_cov) if spread else None
        else:
            x = as_input(x, "x")
            positions, dtype = self.kernel.output_positions(x), batches.values_of(x).dtype
            crosses = self._crosses(x, whole=return_cov)
            if spread:
                self._factor()
                own = self.kernel if return_cov else self.kernel.diagonal
                prior = _dense(own(x, dtype=torch.float64).nngp)

        means, explained = [], []
        for cross in crosses:
            means.append(getattr(cross, self.kind) @ self.dual_coef_ + self.intercept_)
            if return_cov:
                explained.append(self._explained(Kernels(*map(_dense, cross)), whole=True))
            elif return_std:
                explained += self._explained_variances(cross)

        def given_back(result: Tensor, is_rows: bool = True) -> Any:
            result = result.to(torch.promote_types(dtype, torch.float32))
            if is_rows:
                result = from_rows(result, positions)
                result = result if self.has_channels_ else result[:, 0]
            return result.cpu().numpy() if as_array else result

        mean = torch.cat(means)
        if not spread:
            return given_back(mean)
        posterior = prior - torch.cat(explained)
        if return_std:
            return given_back(mean), given_back(
                posterior.clamp(min=0).sqrt()[:, None].repeat(1, mean.shape[1])
            )
        posterior.diagonal().clamp_(min=0)
        return given_back(mean), given_back((posterior + posterior.T) / 2, is_rows=False)

    @property
    def _store(self) -> GramStore | None:
        return self.store if isinstance(self.store, GramStore | None) else GramStore(self.store)

    def _factor(self) -> None:
        """A regressor from a file has no factor, until a deviation needs it."""
        if self.inverse_ is None:
            solver = Solver(self.solver, self.tolerance, self.landmarks)
            if (grams := self.grams_) is None:
                _log.info("The deviation needs the twin's Gram matrix, which is computed once more")
                (grams,) = solver.matrices(self.kernel, self.x_, self.x_, [], self._store, False)
            self.nngp_ = grams.nngp if self.kind == "ntk" else None
            gram = getattr(grams, self.kind)
            self.inverse_ = inverse_of(gram, self.has_target_, self.ridge_, solver)

    def _crosses(self, x: Any, whole: bool) -> Iterable[Kernels]:
        """The kernel from x to the support, in parts that fit in memory or from the store."""
        if self._store is not None:
            return gram_matrices(self.kernel, [(x, self.x_)], self._store)
        parts = [x] if whole else batches.split(x, self._samples_at_once())
        return (self.kernel(part, self.x_, dtype=torch.float64) for part in parts)

    def _given_prior(self, prior: Any, cross: Kernels, whole: bool) -> Tensor:
        if prior is None or cross.nngp is None or (self.kind == "ntk" and self.nngp_ is None):
            raise ValueError("That needs `prior`, and for kind='ntk' both kernels throughout")
        prior = as_tensor(prior, "prior").double()
        return prior.diagonal() if prior.ndim == 2 and not whole else prior

    def _targets(self, y: Any, x: Any, positions: tuple[int, ...] | None) -> Tensor:
        y, count = (
            as_tensor(y, "y").to(batches.values_of(x).device, torch.float64),
            batches.count(x),
        )
        self.has_channels_ = y.ndim != 1 + len(positions or ())
        y = y if self.has_channels_ else y[:, None]
        if (
            y.ndim < 2
            or y.shape[2:] != (positions or ())
            or (positions is not None and len(y) != count)
        ):
            axes = "points" if positions is None else count, "outputs", *(positions or ())
            raise ValueError(
                f"y must have the shape [{', '.join(map(str, axes))}], not {list(y.shape)}"
            )
        as_input(y if positions == () else y.nan_to_num(posinf=math.inf, neginf=-math.inf), "y")
        return to_rows(y)

    def _given(self, x: Any, columns: int | None = None) -> Kernels:
        """A single matrix is the kernel of this `kind`."""
        pair: Any = x if isinstance(x, Kernels) else (x if self.kind == "nngp" else None, x)
        nngp, ntk = pair[0], as_input(pair[1], "The kernel").double()
        nngp = nngp if nngp is None else as_input(nngp, "The kernel").double()
        if ntk.ndim != 2 or ntk.shape[1] != (columns or ntk.shape[1]):
            raise ValueError(
                f"The kernel must have a column for each training sample: {list(ntk.shape)}"
            )
        return Kernels(nngp, ntk)

    def _samples_at_once(self) -> int:
        rows_a_sample = math.ceil(len(self.dual_coef_) / batches.count(self.x_))
        return max(_CROSS_ENTRIES // (len(self.dual_coef_) * rows_a_sample), 16)

    def _explained_variances(self, cross: Kernels) -> list[Tensor]:
        """An output with fewer modes than points has them from the covariance of its modes."""
        basis = cross.ntk.left if isinstance(cross.ntk, ModalGram) else None
        if basis is None or self.constant_ is not None or len(basis) <= basis.shape[1]:
            return [self._explained(part, whole=False) for part in _dense_parts(cross)]
        modes = torch.eye(basis.shape[1]).to(basis)
        parts = _dense_parts(Kernels(*(replace(k, left=modes) for k in cross)))
        return [(basis @ self._explained(part, whole=True) * basis).sum(1) for part in parts]

    def _explained(self, cross: Kernels, whole: bool) -> Tensor:
        """What the data takes off the prior: K*D (K + ridge)^-1 KD* for the NNGP.

        For the NTK, with A = T*D (T + ridge)^-1, it is A KD* + K*D A^T - A K A^T: a trained network
        is its initial function plus A times the initial residual (Lee et al., 2019).
        """

        def product(left: Tensor, right: Tensor) -> Tensor:
            return left.T @ right if whole else (left * right).sum(0)

        assert self.inverse_ is not None
        a, k = self.inverse_(getattr(cross, self.kind).T), cross.nngp.T
        if self.constant_ is not None:
            missing = 1 - a.sum(0, keepdim=True)  # the intercept's weight in the prediction
            if self.nngp_ is None:
                return product(a, k) - product(missing, missing) / self.constant_.sum()
            a = a + self.constant_ * missing / self.constant_.sum()
        if self.nngp_ is None:
            return product(a, k)
        return product(a, k) + product(k, a) - product(a, self.nngp_ @ a)


def if_small(grams: Kernels) -> Kernels | None:
    """Small matrices are kept, since a file may hold them."""
    return grams if grams.ntk.shape[0] <= _KEPT_ROWS else None


def _dense(k: Any) -> Any:
    return k if isinstance(k, Tensor | None) else k.dense()


def _dense_parts(cross: Kernels) -> Iterator[Kernels]:
    if isinstance(cross.ntk, Tensor):
        yield cross
    elif isinstance(cross.ntk, StoredGram):
        for rows in torch.arange(cross.ntk.shape[0]).split(cross.ntk.rows):
            yield Kernels(*(k[rows] for k in cross))
    else:
        for at in range(len(cross.ntk.rows)):
            yield Kernels(*(k.between(slice(at, at + 1), slice(None)).dense() for k in cross))
