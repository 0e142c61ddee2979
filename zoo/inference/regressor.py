"""Regression with a twin, as a scikit-learn estimator."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from zoo.data import batches
from zoo.inference.calibration import Calibration, calibrate
from zoo.inference.checks import (
    Snapshot,
    columns_of,
    require_columns,
    require_signal,
    settings_of,
)
from zoo.inference.covariance import Explained, covariance_bytes, write_covariance
from zoo.inference.gradients import cannot_pass, require_graph, wants_gradient
from zoo.inference.posterior import SOLVE_BYTES, SOLVED_ENTRIES, Factored, Posterior, dense, factor
from zoo.inference.ridge import Solution, solve
from zoo.inference.rows import count_rows, from_rows, needs_float64, to_rows
from zoo.inference.solver import Method, Solver
from zoo.inference.system import System
from zoo.kernels.gram.store import GramStore
from zoo.kernels.gram.store.store import gram_matrices
from zoo.kernels.gram.structured import DenseGram, ModalGram
from zoo.kernels.inputs import as_input, as_tensor
from zoo.kernels.kernel import Kernels
from zoo.runtime.memory import require_memory

Kind = Literal["ntk", "nngp"]

_CROSS_ENTRIES = 2**24  # of the kernel between new and training samples, held at once

_log = logging.getLogger(__name__)


class KernelRegressor(RegressorMixin, BaseEstimator):
    """Kernel ridge regression with a twin: b + k(x, X) (k(X, X) + penalty I)^-1 (y - b).

    It is solved in float64, and is differentiable in the inputs, the targets and the priors. Once
    the kernel or an option has changed, it must be fitted again before it predicts.

    Args:
        kernel: A twin from `infinite_width`. Or "precomputed": then each `x` is a kernel to the
            training samples, as one matrix or as the pair that a twin gives.
        kind: "nngp" for the GP posterior, "ntk" for the ensemble of networks trained to the end.
        ridge: The penalty, relative to the mean diagonal of the Gram matrix, which an intercept
            centres first. By default it is chosen on the training data.
        noise: The targets' noise variance in the prior's units: the penalty, in place of `ridge`.
        fit_intercept: Fit the constant b of each output, which is not penalised. Otherwise it is
            zero, as in the plain regression of the papers.
        calibrate: Fit each output's amplitude and noise, so that a standard deviation is that of a
            new target. Otherwise it is the function's under the prior, without noise. By default
            they are fitted unless `noise` is given.
        store: A `GramStore` or its folder, to hold the Gram matrices in place of memory.
        solver: "cholesky"; "cg" for conjugate gradients; "auto" for the first while it fits in
            memory; or "nystrom", which is approximate.
        tolerance: The relative residual at which "cg" stops.
        landmarks: The number of samples that "nystrom" is built on, and "cg"'s preconditioner.

    Attributes:
        ridge_: The relative ridge that was used.
        penalty_: The absolute one.
        dual_coef_: The weights of the Gram matrix's rows.
        intercept_: The constant of each output.
        solver_: The method that was used.
        residual_: The solve's relative residual. None for "nystrom".
        approximate_: Whether the predictions are those of an approximation to the kernel.
    """

    _factored: Factored | None
    _found: Posterior | None
    _calibration: Calibration | None

    def __init__(
        self,
        kernel: Any,
        kind: Kind = "ntk",
        ridge: float | Tensor | None = None,
        *,
        noise: float | Tensor | None = None,
        fit_intercept: bool = True,
        calibrate: bool | None = None,
        store: GramStore | str | os.PathLike | None = None,
        solver: Method = "auto",
        tolerance: float = Solver.tolerance,
        landmarks: int = Solver.landmarks,
    ) -> None:
        self.kernel, self.kind, self.ridge = kernel, kind, ridge
        self.noise, self.fit_intercept, self.calibrate = noise, fit_intercept, calibrate
        self.store, self.solver = store, solver
        self.tolerance, self.landmarks = tolerance, landmarks

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def fit(self, x: Any, y: Any) -> Self:
        """Solve for targets shaped as the model's output, or without the axis of a single channel.

        To classify, give one-hot targets. Where the outputs have positions, NaN marks one without
        a target, such as padding.
        """
        if self.kind not in ("ntk", "nngp"):
            raise ValueError(f"kind must be 'ntk' or 'nngp', not {self.kind!r}")
        if self.ridge is not None and self.noise is not None:
            raise ValueError("Give a relative ridge or an absolute noise, but not both")
        solver, columns, y = self._solver, columns_of(x), as_tensor(y, "y")
        precision, leave_one_out = torch.float64, self.ridge is None and self.noise is None
        if self.kernel == "precomputed":
            if solver.is_approximate:
                raise ValueError("solver='nystrom' takes no precomputed kernel")
            grams, precision = self._given(x)
            self._require_direct([getattr(grams, self.kind)])
            count, copies = len(grams.ntk), 1 + (grams.nngp is not None)
            what = f"Solving a {count:,} by {count:,} precomputed kernel"
            workspace = 4 if leave_one_out else 1  # an eigendecomposition, or a factor
            require_memory((copies + workspace) * grams.ntk.nbytes, grams.ntk.device, what)
            grams = Kernels(*(k if k is None else k.clone() for k in grams))
            if not _is_symmetric(gram := getattr(grams, self.kind)):
                raise ValueError("A precomputed kernel of the training samples must be symmetric")
            x = support = None
            targets, has_channels = _targets(y, gram, ())
        else:
            x = batches.map_tensors(Tensor.clone, as_input(x, "x"))
            self._require_direct(sources := self._sources(x))
            targets, has_channels = _targets(y, x, self.kernel.output_positions(x))
            support = solver.support(self.kernel, x)
            (grams,) = solver.matrices(self.kernel, x, support, [], self._store, leave_one_out)
            require_graph(sources, [gram := getattr(grams, self.kind)])
            if isinstance(gram, ModalGram) and wants_gradient([gram, self.ridge, self.noise]):
                grams = Kernels(*(DenseGram(k.dense(), k.rows, k.rows) for k in grams))
                gram = getattr(grams, self.kind)
        if len(targets) != gram.shape[0]:
            raise ValueError(f"y has {len(targets)} rows for {gram.shape[0]} output points")

        solution = solve(gram, targets, self.ridge, solver, None, self.noise, self.fit_intercept)
        require_signal(self.kernel, self.kind, solution.signal, x, targets, precision)
        # Nothing is set before this, so a fit that fails leaves the last one whole.
        self._adopt(
            **fitted_attributes(solution, support, ~targets.isnan().any(1), has_channels),
            grams_=None if solver.is_approximate else grams,
            is_float64_=needs_float64(y),
            columns_=columns,
        )
        self._factored = solution.factored
        return self

    def predict(
        self, x: Any, return_std: bool = False, return_cov: bool = False, *, prior: Any = None
    ) -> Any:
        """Predict the targets of new samples. Arrays give arrays, and tensors stay on their device.

        Args:
            x: Samples like those of `fit`. A DataFrame must have the same columns, in order.
            return_std: Also return the standard deviation, in the shape of the mean.
            return_cov: Also return the covariance between all rows, `[rows, rows]`. Several
                calibrated outputs each have their own, on a last axis.
            prior: The NNGP of the new samples with themselves, which either of the two needs with
                a precomputed kernel.

        Returns:
            The mean, shaped as y was, in float64 if the inputs or the targets were.
        """
        self._require_unchanged()
        require_columns(x, self.columns_)
        if return_std and return_cov:
            raise ValueError("Ask for the deviation or for the covariance, but not both")
        as_array = not batches.tensors_of(x)
        with torch.set_grad_enabled(not as_array and self._has_graph(x, prior)):
            results = self._predict(x, return_std, return_cov, prior)
        device = "cpu" if as_array else batches.tensors_of(x)[0].device
        moved = (result.to(device) for result in results)
        given_back = [result.numpy() if as_array else result for result in moved]
        return tuple(given_back) if return_std or return_cov else given_back[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean over the outputs of R^2, for samples and targets on any device.

        Where the outputs have positions, each counts as a row, unless its target is NaN.
        """
        with torch.no_grad():
            predicted = as_tensor(self.predict(X), "The prediction").cpu()
            positions = () if self.x_ is None else self.kernel.output_positions(as_input(X, "X"))
            pair = as_tensor(y, "y"), predicted
            truth, predicted = (_targets(part, predicted, positions)[0] for part in pair)
        known = ~truth.isnan().any(1)
        if sample_weight is not None:
            weights = as_tensor(sample_weight, "sample_weight").detach().cpu()
            sample_weight = weights.repeat_interleave(math.prod(positions or ()))[known].numpy()
        arrays = truth[known].numpy(), predicted[known].numpy()
        return float(r2_score(*arrays, sample_weight=sample_weight))

    def _predict(self, x: Any, return_std: bool, return_cov: bool, prior: Any) -> list[Tensor]:
        spread, sources = return_std or return_cov, [] if self.x_ is None else self._sources(x)
        posterior = self._posterior() if spread else None
        amplitude, noise = self.calibration() if spread and self._calibrates else (1.0, 0.0)
        crosses: Iterable[Kernels]
        if self.x_ is None:
            given, dtype = self._given(x, columns=len(self.dual_coef_))
            given = batches.to_device(given, self.dual_coef_.device)
            crosses, positions, rows = [given], (), len(given.ntk)
            prior = _given_prior(prior, given, return_cov) if spread else None
        else:
            x = batches.to_device(as_input(x, "x"), self.dual_coef_.device)
            positions, dtype = self.kernel.output_positions(x), batches.values_of(x).dtype
            crosses, rows = self._crosses(x), count_rows(x, positions)
        dtype = torch.promote_types(dtype, torch.float64 if self.is_float64_ else torch.float32)
        outputs = len(self.intercept_) if self._calibrates else 1
        if spread:
            self._require_room(rows, outputs if return_cov else 0, dtype)

        means, explained = [], list[Any]()
        for cross in crosses:
            require_graph(sources, cross if spread else [getattr(cross, self.kind)])
            means.append(getattr(cross, self.kind) @ self.dual_coef_ + self.intercept_)
            if posterior and return_cov:
                explained += posterior.explained_covariance(cross)
            elif posterior:
                explained.append(posterior.explained_variances(cross))
            del cross  # before the next is made

        def shaped(values: Tensor) -> Tensor:
            values = from_rows(values, positions).to(dtype)
            return values if self.has_channels_ else values[:, 0]

        mean = shaped(torch.cat(means))
        if not spread:
            return [mean]
        joined: Any = Explained.joined(explained) if return_cov else torch.cat(explained)
        explained.clear()
        if self.x_ is not None:
            own = self.kernel if return_cov else self.kernel.diagonal
            prior = dense(own(x, dtype=torch.float64, against=self.x_).nngp)
            require_graph(sources, [prior])
        if return_std:
            return [mean, shaped(self._deviation(prior - joined))]
        covariance = mean.new_empty(rows, rows, outputs)
        write_covariance(covariance, prior, joined, amplitude, noise)
        return [mean, covariance.squeeze(2)]

    def calibration(self) -> Calibration:
        """Return each output's `amplitude` and `noise`, which are fitted when first needed.

        A new target's variance is the amplitude times the variance under the prior, plus the
        noise. Without `calibrate` they are 1 and 0.
        """
        self._require_unchanged()
        if not self._calibrates:
            ones = torch.ones_like(self.intercept_)
            return Calibration(ones, 0 * ones)
        if self._calibration is None:
            with self._as_in_fit():
                self._calibration = calibrate(self._posterior(), self.dual_coef_, self._sizes())
        return self._calibration

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns, where `fit` was given a DataFrame."""
        if self.columns_ is None:
            raise AttributeError("feature_names_in_ is only known after a fit on a DataFrame")
        return np.array(self.columns_, dtype=object)

    def _adopt(
        self,
        *,
        x_: Any,
        grams_: Kernels | None,
        ridge_: float,
        penalty_: Any,
        dual_coef_: Tensor,
        intercept_: Tensor,
        solver_: str,
        residual_: float | None,
        has_target_: Tensor,
        has_channels_: bool,
        is_float64_: bool = False,
        columns_: list[str] | None = None,
    ) -> Self:
        """Take a solution for the present options, from `fit`, a comparison or a file."""
        self.x_, self.grams_, self.ridge_, self.penalty_ = x_, grams_, ridge_, penalty_
        self.dual_coef_, self.intercept_ = dual_coef_, intercept_
        self.solver_, self.residual_, self.approximate_ = solver_, residual_, solver_ == "nystrom"
        self.has_target_, self.has_channels_ = has_target_, has_channels_
        self.is_float64_, self.columns_ = is_float64_, columns_
        self.n_features_in_ = len(dual_coef_) if x_ is None else batches.values_of(x_)[0].numel()
        self._snapshot = Snapshot(self._options)
        self._factored = self._found = self._calibration = None
        return self

    @property
    def _options(self) -> dict[str, Any]:
        """Those that the solution depends on."""
        options = self.get_params(deep=False)
        return {name: options[name] for name in options if name not in ("store", "calibrate")}

    @property
    def _calibrates(self) -> bool:
        return self.noise is None if self.calibrate is None else self.calibrate

    @property
    def _solver(self) -> Solver:
        return Solver(self.solver, self.tolerance, self.landmarks)

    @property
    def _store(self) -> GramStore | None:
        return self.store if isinstance(self.store, GramStore | None) else GramStore(self.store)

    def _require_unchanged(self) -> None:
        check_is_fitted(self)
        self._snapshot.require_same(self._options)

    def _sources(self, x: Any) -> list[Any]:
        """Return all that a gradient of the kernel on these samples may be wanted in."""
        return [*batches.tensors_of(x), *settings_of(self.kernel).values()]

    def _require_direct(self, sources: list[Any]) -> None:
        is_direct = self.solver in ("auto", "cholesky") and self.store is None
        if not is_direct and wants_gradient([*sources, self.ridge, self.noise]):
            raise cannot_pass(
                "a Gram store, or the solvers 'cg' and 'nystrom', except to the targets",
                "Use solver='cholesky' without a store",
            )

    def _has_graph(self, x: Any, prior: Any) -> bool:
        """Tell whether to record a prediction. Priors get all of their gradient or none of it."""
        if self.dual_coef_.requires_grad or not wants_gradient(settings_of(self.kernel).values()):
            return torch.is_grad_enabled()
        if wants_gradient([*batches.tensors_of(x), prior]):
            raise cannot_pass(
                "a solution that was found without them, to the kernel's priors",
                "Fit again with gradients on, give the priors as numbers",
            )
        return False

    @contextmanager
    def _as_in_fit(self) -> Iterator[None]:
        """What is computed once and kept has a graph if the solution has, whoever asks first."""
        with torch.inference_mode(False), torch.set_grad_enabled(self.dual_coef_.requires_grad):
            yield

    def _posterior(self) -> Posterior:
        """A regressor from a file has no factor, until a standard deviation needs it."""
        if self.approximate_:
            raise ValueError("solver='nystrom' gives no deviation: its own would be too small")
        if self._found is None:
            with self._as_in_fit():
                if (grams := self.grams_) is None:
                    _log.info("The deviation needs the twin's Gram matrix, which is computed again")
                    x, store = self.x_, self._store
                    (grams,) = self._solver.matrices(self.kernel, x, x, [], store, False)
                if grams.nngp is None:
                    raise ValueError("That needs `prior`, and for 'ntk' both kernels throughout")
                factored = self._factored or self._factor(getattr(grams, self.kind))
                self._found = Posterior(factored, grams.nngp if self.kind == "ntk" else None)
        return self._found

    def _factor(self, gram: Any) -> Factored:
        system = System(gram, self.has_target_, self._solver, self.fit_intercept)
        # A file of format 1 has only the ridge, which was relative to the uncentred diagonal.
        return factor(system, self.penalty_ or self.ridge_ * system.scale.size)

    def _deviation(self, variances: Tensor) -> Tensor:
        amplitude, noise = self.calibration()
        variances = variances.clamp(min=0)[:, None] * amplitude + noise
        is_positive = variances > 0  # elsewhere the root's gradient would be NaN
        return variances.where(is_positive, 1).sqrt() * is_positive

    def _require_room(self, rows: int, covariances: int, dtype: torch.dtype) -> None:
        """Check for the standard deviations of so many rows, or for their covariances."""
        entries = rows * len(self.dual_coef_)
        crosses, solved = min(entries, _CROSS_ENTRIES), min(entries, SOLVED_ENTRIES)
        size = 2 * 8 * crosses + SOLVE_BYTES * solved
        what, remedy = "standard deviation", "Predict fewer samples at a time."
        if covariances:
            terms = 2 * 8 * entries  # of `Explained`, which are held twice while they are joined
            solving = size - 2 * 8 * solved  # which ends in those terms
            size = terms + max(terms, solving, covariance_bytes(rows, covariances, dtype))
            what, remedy = "covariance", "Predict fewer samples at a time, or ask for return_std."
        require_memory(size, self.dual_coef_.device, f"The {what} of {rows:,} rows", remedy)

    def _crosses(self, x: Any) -> Iterable[Kernels]:
        """The kernel from x to the support, in parts that fit in memory or from the store."""
        if self._store is not None and not wants_gradient(self._sources(x)):
            return gram_matrices(self.kernel, [(x, self.x_)], self._store)
        parts = batches.split(x, self._samples_at_once())
        return (self.kernel(part, self.x_, dtype=torch.float64) for part in parts)

    def _given(self, x: Any, columns: int | None = None) -> tuple[Kernels, torch.dtype]:
        """Return precomputed kernels in float64, and their own dtype. One is of this `kind`."""
        pair: Any = x if isinstance(x, Kernels) else (x if self.kind == "nngp" else None, x)
        nngp, ntk = pair[0], as_input(pair[1], "The kernel")
        nngp = nngp if nngp is None else as_input(nngp, "The kernel").double()
        if ntk.ndim != 2 or ntk.shape[1] != (columns or ntk.shape[1]):
            raise ValueError(
                f"The kernel must have a column for each training sample: {list(ntk.shape)}"
            )
        return Kernels(nngp, ntk.double()), ntk.dtype if ntk.is_floating_point() else torch.float64

    def _sizes(self) -> list[int]:
        """Return the number of each training sample's rows."""
        rows = len(self.dual_coef_)
        if self.x_ is not None and self.kernel.output_positions(self.x_) is None:
            return batches.cloud_sizes(self.x_)
        count = rows if self.x_ is None else batches.count(self.x_)
        return [rows // count] * count

    def _samples_at_once(self) -> int:
        rows_a_sample = math.ceil(len(self.dual_coef_) / batches.count(self.x_))
        return max(_CROSS_ENTRIES // (len(self.dual_coef_) * rows_a_sample), 16)


def fitted_attributes(
    solution: Solution, support: Any, has_target: Tensor, has_channels: bool
) -> dict[str, Any]:
    """Return a solution under the names that a fitted regressor has for it."""
    return {
        "x_": support,
        "ridge_": solution.ridge,
        "penalty_": solution.penalty,
        "dual_coef_": solution.coefficients,
        "intercept_": solution.intercept,
        "solver_": solution.method,
        "residual_": solution.residual,
        "has_target_": has_target,
        "has_channels_": has_channels,
    }


def _targets(y: Tensor, x: Any, positions: tuple[int, ...] | None) -> tuple[Tensor, bool]:
    """Return the targets as [rows, outputs], and whether they came with an axis of channels."""
    y, count = y.to(batches.values_of(x).device, torch.float64), batches.count(x)
    has_channels = y.ndim != 1 + len(positions or ())
    y = y if has_channels else y[:, None]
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
    return to_rows(y), has_channels


def _is_symmetric(gram: Tensor) -> bool:
    """Compare bands, since `allclose` holds several copies of what it is given."""
    bands = zip(gram.split(256), gram.T.split(256), strict=True)
    return gram.shape[0] == gram.shape[1] and all(torch.allclose(*pair, 1e-4) for pair in bands)


def _given_prior(prior: Any, cross: Kernels, whole: bool) -> Tensor:
    if prior is None or cross.nngp is None:
        raise ValueError("That needs `prior`, and for 'ntk' both kernels throughout")
    prior, rows = as_tensor(prior, "prior").to(cross.ntk.device, torch.float64), len(cross.ntk)
    if whole and prior.shape != (rows, rows):
        raise ValueError(f"A covariance needs a `prior` of {[rows, rows]}, not {list(prior.shape)}")
    return prior.diagonal() if prior.ndim == 2 and not whole else prior
