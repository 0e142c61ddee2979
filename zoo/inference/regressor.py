"""Regression with a twin, as a scikit-learn estimator."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.utils.data import DataLoader

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.errors import require_positive
from zoo.inference.calibration import Calibration
from zoo.inference.checks import (
    Snapshot,
    cannot_pass,
    columns_of,
    require_columns,
    require_signal,
    require_targets,
    settings_of,
    wants_gradient,
)
from zoo.inference.defaults import as_table, default_twin
from zoo.inference.examples import Examples, shaped_targets, targets_of, weights_of, with_weight
from zoo.inference.posterior import Expansion, Query, from_rows, needs_float64, to_rows
from zoo.inference.prior.search import fit_prior, require_learnable, some_rows
from zoo.inference.scale import Number
from zoo.inference.solvers import Problem, Solver, SolverOptions, Workload
from zoo.inference.solvers.exact import ExactSolver, GaussianProcess, Given, PrecomputedProcess
from zoo.inference.system import UNWEIGHTED
from zoo.kernels.gram.store import GramStore
from zoo.kernels.inputs import as_input, as_tensor
from zoo.kernels.kernel import Kernels, Kind
from zoo.kernels.refitted import RefittedKernel, starting_prior
from zoo.runtime.memory import require_memory

_PROBED = 8  # samples, from which the cost of all is told
_FEW = 10  # samples, from which `partial_fit` keeps nothing


class KernelRegressor(RegressorMixin, BaseEstimator):
    """Kernel ridge regression with a twin: b + k(x, X) (k(X, X) + penalty I)^-1 (y - b).

    It is solved in float64, and is differentiable in the inputs, the targets and the priors. Once
    the kernel or an option has changed, it must be fitted again before it predicts.

    Args:
        kernel: A twin from `infinite_width`. By default that of an MLP on standardised columns. Or
            "precomputed": then each `x` is a kernel to the training samples, as one matrix or as
            the pair that a twin gives.
        kind: "nngp" for the GP posterior, "ntk" for the ensemble of networks trained to the end.
        ridge: The penalty, relative to the mean diagonal of the Gram matrix, which an intercept
            centres first. By default it is chosen on the training data.
        noise: The targets' noise variance in the prior's units: the penalty, in place of `ridge`.
        fit_prior: Learn a scale for each column, `w_std`, `b_std`, the amplitude and the noise by
            marginal likelihood, on at most 1,200 samples. A given `noise` is then in the targets'
            units, and stays.
        fit_intercept: Fit the constant b of each output, which is not penalised. Otherwise it is
            zero, as in the plain regression of the papers.
        calibrate: Fit each output's amplitude and noise, so that a standard deviation is that of a
            new target. Otherwise it is the function's under the prior, without noise. By default
            they are fitted unless `noise` is given.
        store: A `GramStore` or its folder, to hold the Gram matrices in place of memory.
            "features" keeps its work there, and continues from it after a kill.
        solver: "cholesky", or "cg" for conjugate gradients, which are exact. "features" or
            "nystrom", which are approximate. "auto" is exact while that takes up to ten minutes of
            one core and fits in memory, and otherwise takes "features". It stays exact with a
            `store`, for gradients, and where the kernel has no features or they would cost more.
            A Monte Carlo twin takes "features" for all but small problems on vectors.
        tolerance: The relative residual at which "cg" stops. For "features" of a high rank, the
            share by which the loss may exceed its least.
        landmarks: The number of samples that "nystrom" is built on, and "cg"'s preconditioner.
        n_components: About the number of features that "features" regresses on: its rank.

    Attributes:
        kernel_: The twin that predicts, with any fitted prior.
        prior_: What `fit_prior` has learnt, for `zoo.parameterize(model, prior=...)`. For the
            default kernel alone it is the standardisation, and otherwise None.
        ridge_: The relative ridge that was used.
        penalty_: The absolute one.
        dual_coef_: The weights of the Gram matrix's rows, or of the features.
        intercept_: The constant of each output.
        solver_: The method that was used.
        residual_: The solve's relative residual. None for an approximate one.
        approximate_: Whether the predictions are those of an approximation to the kernel.
        details_: For "features", the rank `n_components`, the kernel's `centred_error`, and the
            R^2 on held-out rows at that rank and at half of it: `held_out_r2`, `half_rank_r2`.

    Example:
        >>> gp = zoo.KernelRegressor(zoo.infinite_width(zoo.models.MLP(4, 1))).fit(x, y)
        >>> mean, std = gp.predict(x_new, return_std=True)
    """

    def __init__(
        self,
        kernel: Any = None,
        kind: Kind = "ntk",
        ridge: Number | None = None,
        *,
        noise: Number | None = None,
        fit_prior: bool = False,
        fit_intercept: bool = True,
        calibrate: bool | None = None,
        store: GramStore | str | os.PathLike | None = None,
        solver: str = SolverOptions.solver,
        tolerance: float = SolverOptions.tolerance,
        landmarks: int = SolverOptions.landmarks,
        n_components: int = SolverOptions.n_components,
    ) -> None:
        self.kernel, self.kind, self.ridge = kernel, kind, ridge
        self.noise, self.fit_intercept, self.calibrate = noise, fit_intercept, calibrate
        self.fit_prior, self.store, self.solver = fit_prior, store, solver
        self.tolerance, self.landmarks, self.n_components = tolerance, landmarks, n_components

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        noise: Any = None,
        validation: Any = None,
        class_weights: Any = None,
        copies: Sequence[Any] = (),
    ) -> Self:
        """Solve for the coefficients, and choose the ridge unless it or `noise` is given.

        Args:
            x: The training samples in the model's view, `[n, ...]`, which are copied. Without y,
                batches `(x, y)` that can be read more than once, such as a `DataLoader`.
            y: The targets, shaped as the model's output or without the axis of a single channel.
                To classify, give them one-hot. Where the outputs have positions, NaN marks one
                without a target, such as padding.
            sample_weight: `[n]`. A sample counts as so many copies of itself: its noise is that of
                a new target over its weight.
            noise: `[n]`, the known variance of each target, in place of the option `noise`.
            validation: A tuple `(x, y)`, or batches, on which the ridge is chosen.
            class_weights: `[outputs]`, for one-hot targets. Only "features" takes them.
            copies: Augmented copies of the samples, each like x and in its order. A sample and its
                copies together weigh as one sample. Only "features" takes them.

        Returns:
            The regressor itself.
        """
        if self.kind not in ("ntk", "nngp"):
            raise ValueError(f"kind must be 'ntk' or 'nngp', not {self.kind!r}")
        solver, columns = self.chosen_solver(), columns_of(x)
        problem = Problem(self.kernel, [self.kind], (), self.ridge, self.noise, self.fit_intercept)
        if noise is not None and not problem.chooses_ridge:
            raise ValueError("With a noise for each sample, leave the options ridge and noise out")
        problem = replace(problem, store=self._store, noise=self.noise if noise is None else 1.0)
        if (
            is_weighted := sample_weight is not None or noise is not None
        ) and solver.is_approximate:
            raise ValueError(UNWEIGHTED.format(solver.name))
        if self.kernel == "precomputed":
            extras = validation is not None or class_weights is not None or len(copies)
            if y is None or extras or is_weighted or self.fit_prior:
                raise ValueError("A precomputed kernel is fitted on its matrix and y alone")
            y = as_tensor(y, "y")
            found = self._fit_precomputed(solver, problem, x, y)
            return self.adopt(*found, needs_float64(y), columns)
        if is_weighted or (self.kernel is None and not isinstance(x, DataLoader)):
            require_targets(self, y)
        weights = None
        if y is not None:
            for copy in copies:
                require_columns(copy, columns)
            x = batches.map_tensors(Tensor.clone, self._inputs(x))
            x, y, weights = with_weight(x, y, weights_of(sample_weight, noise, x))
            x, copies = [(x, y)], [[(copy, y)] for copy in copies]
        train = Examples(self.kernel, x)
        alike = partial(Examples, self.kernel, outputs=train.outputs)
        if isinstance(validation, tuple):
            require_columns(validation[0], columns)
            validation = [validation]
        if class_weights is not None:
            class_weights = as_tensor(class_weights, "class_weights")
        problem = replace(
            problem,
            train=train,
            validation=() if validation is None else alike(validation),
            class_weights=class_weights,
            copies=list(map(alike, copies)),
            weights=weights,
        )
        problem, with_penalty = self._with_prior(problem, train)
        if self.solver == "auto":
            solver = solver.resolved(self._workload(with_penalty, train))
        if weights is not None and solver.is_approximate:
            raise ValueError(UNWEIGHTED.format(solver.name))
        self._require_gradients(solver, batches.tensors_of(train.first[0]))
        # What features miss of the kernel acts as further noise, so they choose their own ridge.
        is_own = solver.is_approximate and problem.chooses_ridge
        expansion = solver.fit(problem if is_own else with_penalty).expansions[self.kind]
        # Nothing is set before this, so a fit that fails leaves the last one whole.
        return self.adopt(
            expansion, train.has_channels, train.is_float64, columns, noise is not None
        )

    def partial_fit(self, x: Any, y: Any, sample_weight: Any = None, *, noise: Any = None) -> Self:
        """Add samples to those of the last fit, for a few solves and no new factorisation.

        The kernel, any fitted prior and `penalty_` stay, so it predicts as a new fit on all
        samples with those would. Only a first call, or one on fewer than ten earlier samples, fits.

        Args:
            x: The new samples, `[n, ...]`.
            y: Their targets.
            sample_weight: As in `fit`.
            noise: As in `fit`. It is given to both or to neither.

        Returns:
            The regressor itself.
        """
        if not hasattr(self, "expansion_"):
            return self.fit(x, y, sample_weight, noise=noise)
        self.require_unchanged()
        require_columns(x, self.columns_)
        process, x = self.expansion_, self._inputs(x, self.n_features_in_)
        if not (isinstance(process, GaussianProcess) and process.can_grow and self.store is None):
            raise ValueError(
                "partial_fit needs solver='cholesky' without a store, samples in a tensor, and "
                "outputs without positions. Call fit on all samples."
            )
        if (noise is not None) != self.has_sample_noise_:
            raise ValueError("Give each sample's noise to both fit and partial_fit, or to neither")
        if x.shape[1:] != (shape := batches.values_of(self.x_).shape[1:]):
            raise ValueError(f"Each sample must have the shape {list(shape)}, as in fit")
        x = x.to(self.dual_coef_.device)
        x, y, weights = with_weight(x, y, weights_of(sample_weight, noise, x))
        x, targets = (new := Examples(self.kernel, [(x, y)], len(self.intercept_))).first
        if wants_gradient([x, targets, self.dual_coef_]):
            raise cannot_pass("partial_fit", "Call fit on all samples")
        with torch.no_grad():
            grown = process.grown(x, targets, weights)
            if len(self.dual_coef_) < _FEW and (
                self.kernel is None or self.fit_prior or self._chooses_ridge
            ):
                return self._fit_again(grown)
        is_float64 = self.is_float64_ or new.is_float64
        return self.adopt(grown, self.has_channels_, is_float64, self.columns_, noise is not None)

    def _fit_again(self, process: GaussianProcess) -> Self:
        """A ridge, a prior or a standardisation from so few samples must not stay."""
        layout = self.has_channels_, self.is_float64_, self.columns_, self.has_sample_noise_
        x, y, weights = process.support, process.targets(), process.solution.weights
        if self.has_sample_noise_ and weights is not None:
            return self.fit(x, y, noise=1 / weights).adopt(self.expansion_, *layout)
        return self.fit(x, y, weights).adopt(self.expansion_, *layout)

    def adopt(
        self,
        expansion: Expansion,
        has_channels: bool = True,
        is_float64: bool = False,
        columns: list[str] | None = None,
        has_sample_noise: bool = False,
    ) -> Self:
        """Become fitted, with a function that `fit`, a comparison or a file has for these options.

        Args:
            expansion: The function.
            has_channels: Whether the targets had an axis of channels.
            is_float64: Whether they need predictions in float64.
            columns: The names of the inputs' columns, if they were a DataFrame.
            has_sample_noise: Whether the samples' weights are the reciprocals of their noises.
        """
        solution, x = expansion.solution, expansion.support
        self.expansion_, self.x_, self.has_sample_noise_ = expansion, x, has_sample_noise
        self.kernel_ = expansion.kernel
        self.prior_ = self.kernel_.prior if isinstance(self.kernel_, RefittedKernel) else None
        self.ridge_, self.penalty_ = solution.ridge, solution.penalty
        self.dual_coef_, self.intercept_ = solution.coefficients, solution.intercept
        self.solver_, self.residual_ = solution.method, solution.residual
        self.approximate_ = self.chosen_solver(solution.method).is_approximate
        self.details_ = solution.details or {}
        self.has_channels_, self.is_float64_, self.columns_ = has_channels, is_float64, columns
        self.n_features_in_ = len(self.dual_coef_) if x is None else batches.values_of(x)[0].numel()
        self._snapshot = Snapshot(self._options)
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
            The mean, shaped as y was, in float64 if the inputs or the targets were. If asked for,
            the standard deviation or the covariance follows it in a tuple.
        """
        self.require_unchanged()
        require_columns(x, self.columns_)
        if return_std and return_cov:
            raise ValueError("Ask for the deviation or for the covariance, but not both")
        with torch.set_grad_enabled(bool(batches.tensors_of(x)) and self._has_graph(x, prior)):
            (mean, std, covariance), shaped = self._posterior(x, return_std, return_cov, prior)
            results = [shaped(rows) for rows in (mean, std) if rows is not None]
            results += [] if covariance is None else [covariance.squeeze(2)]
        moved = [_like(x, result) for result in results]
        return tuple(moved) if return_std or return_cov else moved[0]

    def sample_y(
        self, x: Any, n_samples: int = 1, random_state: Any = 0, *, with_noise: bool = True
    ) -> Any:
        """Draw the targets of new samples jointly, from the mean and the covariance of `predict`.

        Args:
            x: Samples like those of `fit`.
            n_samples: The number of draws.
            random_state: A seed, a NumPy `RandomState`, or None for NumPy's global one.
            with_noise: Otherwise the draws are of the function, as Thompson sampling needs them.

        Returns:
            The mean's shape with a last axis of the draws, as in scikit-learn.
        """
        require_positive(n_samples=n_samples)
        self.require_unchanged()
        require_columns(x, self.columns_)
        with torch.no_grad():
            (mean, _, covariance), shaped = self._posterior(x, False, True, None, torch.float64)
            if not with_noise:
                covariance.diagonal().sub_(self.calibration().noise[: covariance.shape[2], None])
            # A posterior's covariance is singular at equal samples, so Cholesky's would not do.
            values, vectors = torch.linalg.eigh(covariance.movedim(2, 0))
            normals = check_random_state(random_state).standard_normal((*mean.T.shape, n_samples))
            draws = vectors @ (values.clamp(min=0).sqrt()[..., None] * mean.new_tensor(normals))
            draws = torch.stack([shaped(mean + draw.T) for draw in draws.unbind(2)], -1)
        return _like(x, draws)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean over the outputs of R^2, for samples and targets on any device.

        Where the outputs have positions, each counts as a row, unless its target is NaN.
        """
        with torch.no_grad():
            predicted = as_tensor(self.predict(X), "The prediction").cpu()
            if self.x_ is None:
                positions, shaped = (), partial(shaped_targets, x=predicted, positions=())
            else:
                positions = self.kernel_.output_positions(x := self._inputs(X))
                shaped = partial(targets_of, self.kernel_, x)
            truth, predicted = (to_rows(shaped(v)[0]).cpu() for v in (as_tensor(y, "y"), predicted))
        known = ~truth.isnan().any(1)
        if sample_weight is not None:
            weights = as_tensor(sample_weight, "sample_weight").detach().cpu()
            sample_weight = weights.repeat_interleave(math.prod(positions or ()))[known].numpy()
        arrays = truth[known].numpy(), predicted[known].numpy()
        return float(r2_score(*arrays, sample_weight=sample_weight))

    def _posterior(
        self,
        x: Any,
        return_std: bool,
        return_cov: bool,
        prior: Any,
        least: torch.dtype = torch.float32,
    ) -> tuple[Any, Callable[[Tensor], Tensor]]:
        """Return it by rows, with the function that shapes those as y was."""
        device = self.dual_coef_.device
        if self.x_ is None:
            cross, dtype = self._given(x, columns=len(self.dual_coef_))
            x, positions = Given(batches.to_device(cross, device), prior), ()
        else:
            x = batches.to_device(self._inputs(x, self.n_features_in_), device)
            positions, dtype = self.kernel_.output_positions(x), batches.values_of(x).dtype
        dtype = torch.promote_types(dtype, torch.float64 if self.is_float64_ else torch.float32)
        query = Query(
            return_std, return_cov, self._calibrates, self._store, torch.promote_types(dtype, least)
        )
        mean, std, covariance = self.expansion_.predict(x, query)
        if not self._calibrates and self.prior_ and self.prior_.amplitude is not None:
            amplitude = self.calibration().amplitude
            std = std if std is None else std * amplitude.sqrt()
            covariance = covariance if covariance is None else covariance * amplitude.to(covariance)
        is_last = positions and self.kernel_.has_channels_last(x)

        def shaped(rows: Tensor) -> Tensor:
            values = from_rows(rows, positions).to(dtype)
            if not self.has_channels_:
                return values[:, 0]
            return values.movedim(1, -1) if is_last else values

        return (mean, std, covariance), shaped

    def calibration(self) -> Calibration:
        """Return each output's `amplitude` and `noise`, which are fitted when first needed.

        A new target's variance is the amplitude times the variance under the prior, plus the
        noise. Without `calibrate` the noise is 0, and the amplitude a fitted prior's, or 1.
        """
        self.require_unchanged()
        if self._calibrates:
            return self.expansion_.calibration(self._store)
        zeros = torch.zeros_like(self.intercept_)
        amplitude = self.prior_.amplitude if self.prior_ else None
        return Calibration(zeros + 1 if amplitude is None else amplitude.to(zeros), zeros)

    def drop_std(self) -> Self:
        """Forget what only standard deviations need, which is most of a file of features.

        Returns:
            The regressor itself.
        """
        self.require_unchanged()
        solution = self.expansion_.saved(has_std=False)
        self.expansion_ = replace(self.expansion_, solution=solution)
        return self

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns, where `fit` was given a DataFrame."""
        if self.columns_ is None:
            raise AttributeError("feature_names_in_ is only known after a fit on a DataFrame")
        return np.array(self.columns_, dtype=object)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        """Name the method of an approximate fit, which "auto" may have chosen."""
        words = super().__repr__(N_CHAR_MAX)
        if not getattr(self, "approximate_", False):
            return words
        details = "".join(f", {name}={value:.6g}" for name, value in self.details_.items())
        return f"{words}  # approximate: {self.solver_}{details}"

    def chosen_solver(self, method: str | None = None) -> Solver:
        """Return the solver that the options name, or that "auto" took for a solution's method."""
        options = {field.name: getattr(self, field.name) for field in fields(SolverOptions)}
        if self.solver == "auto" and method == "features":
            options["solver"] = method
        return Solver.of(SolverOptions(**options))

    def require_unchanged(self) -> None:
        """Refuse a regressor that is not fitted, or whose kernel or options have changed since."""
        check_is_fitted(self)
        self._snapshot.require_same(self._options)

    @property
    def _options(self) -> dict[str, Any]:
        """Those that the solution depends on."""
        options = self.get_params(deep=False)
        return {name: options[name] for name in options if name not in ("store", "calibrate")}

    @property
    def _calibrates(self) -> bool:
        is_stated = self.noise is not None or self.has_sample_noise_
        return not is_stated if self.calibrate is None else self.calibrate

    @property
    def _store(self) -> GramStore | None:
        return self.store if isinstance(self.store, GramStore | None) else GramStore(self.store)

    @property
    def _chooses_ridge(self) -> bool:
        return self.ridge is None and self.noise is None and not self.has_sample_noise_

    def _inputs(self, x: Any, columns: int | None = None) -> Inputs:
        if self.kernel is not None:
            return as_input(x, "x")
        x = as_input(as_table(x), "x")
        if x.shape[1] != (columns or x.shape[1]):
            raise ValueError(
                f"X has {x.shape[1]} features, but KernelRegressor is expecting {columns} features "
                "as input"
            )
        return x

    def _with_prior(self, problem: Problem, train: Examples) -> tuple[Problem, Problem]:
        """Return the problem with its final kernel, and then with a fitted prior's penalty too."""
        kernel, x, penalty = self.kernel, train.first[0], None
        if kernel is None:
            kernel = default_twin(as_table(x).shape[1], train.outputs)
        if self.fit_prior:
            kernel = require_learnable(kernel, x)
            given = train, problem.weights, self.fit_intercept, float(problem.noise or 0) or None
            prior, penalty = fit_prior(kernel, self.kind, *given)
            kernel = RefittedKernel(kernel, prior)
        elif self.kernel is None:
            x, _, weights = some_rows(train, problem.weights)
            kernel = RefittedKernel(kernel, starting_prior(kernel, x, weights))
        problem = replace(problem, kernel=kernel)
        keeps = (
            problem.noise == 0
            or self.ridge is not None
            or (problem.validation and not problem.noise)
        )
        return problem, problem if penalty is None or keeps else replace(problem, noise=penalty)

    def _workload(self, problem: Problem, train: Examples) -> Workload:
        """Only an exact solver takes weights and gradients, and a store is for its matrices."""
        (x, y), settings = train.first, problem.kernel.settings().values()
        has_gradients = wants_gradient(
            [*batches.tensors_of(x), y, *settings, self.ridge, self.noise]
        )
        workload = problem.workload(batches.take(x, slice(_PROBED)), train.count(), y.shape[1])
        is_special = self.store is not None or problem.weights is not None
        return workload._replace(wants_exact=is_special or has_gradients)

    def _fit_precomputed(
        self, solver: Solver, problem: Problem, x: Any, y: Tensor
    ) -> tuple[Expansion, bool]:
        if not isinstance(solver, ExactSolver):
            raise ValueError(f"solver={solver.name!r} takes no precomputed kernel")
        grams, precision = self._given(x)
        self._require_gradients(solver, [getattr(grams, self.kind)])
        count, copies = len(grams.ntk), 1 + (grams.nngp is not None)
        what = f"Solving a {count:,} by {count:,} precomputed kernel"
        workspace = 4 if self.ridge is None and self.noise is None else 1  # to decompose or factor
        require_memory((copies + workspace) * grams.ntk.nbytes, grams.ntk.device, what)
        grams = Kernels(*(k if k is None else k.clone() for k in grams))
        if not _is_symmetric(gram := getattr(grams, self.kind)):
            raise ValueError("A precomputed kernel of the training samples must be symmetric")
        targets, has_channels = shaped_targets(y, gram, ())
        solution = solver.solve(gram, targets, problem, None)
        require_signal(self.kernel, self.kind, solution.signal, None, targets, precision)
        none: Any = None  # of the support
        found = PrecomputedProcess(self.kernel, self.kind, solution, none, grams, solver=solver)
        return found, has_channels

    def _require_gradients(self, solver: Solver, inputs: list[Tensor]) -> None:
        settings = {} if self.fit_prior else settings_of(self.kernel)
        sources = [*inputs, *settings.values(), self.ridge, self.noise]
        if wants_gradient(sources) and not (solver.has_gradients and self.store is None):
            raise cannot_pass(
                "a Gram store, or a solver that is not direct, except to the targets",
                "Use solver='cholesky' without a store",
            )

    def _has_graph(self, x: Any, prior: Any) -> bool:
        """Tell whether to record a prediction. Priors get all of their gradient or none of it."""
        if self.dual_coef_.requires_grad or not wants_gradient(settings_of(self.kernel_).values()):
            return torch.is_grad_enabled()
        if wants_gradient([*batches.tensors_of(x), prior]):
            raise cannot_pass(
                "a solution that was found without them, to the kernel's priors",
                "Fit again with gradients on, give the priors as numbers",
            )
        return False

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


def _like(x: Any, result: Tensor) -> Any:
    """Return a result on the device of the samples, or as an array if they hold no tensor."""
    given = batches.tensors_of(x)
    return result.to(given[0].device) if given else result.cpu().numpy()


def _is_symmetric(gram: Tensor) -> bool:
    """Compare bands, since `allclose` holds several copies of what it is given."""
    bands = zip(gram.split(256), gram.T.split(256), strict=True)
    return gram.shape[0] == gram.shape[1] and all(torch.allclose(*pair, 1e-4) for pair in bands)
