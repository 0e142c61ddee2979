"""Both of a twin's predictors, fitted on batches with one pass over the kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.errors import NoTwinError
from zoo.inference.memo import Memo
from zoo.inference.posterior import Expansion, Solution, from_rows, means_of
from zoo.inference.prior.search import UNCONVERGED, fit_prior, require_learnable
from zoo.inference.regressor import KernelRegressor
from zoo.inference.solvers import Estimate, Example, Problem, Solver, SolverOptions, Workload
from zoo.inference.solvers.gram import GramSolver
from zoo.kernels import GramStore
from zoo.kernels.fitted_prior import FittedPrior
from zoo.kernels.inputs import dtype_of
from zoo.kernels.kernel import Kernel, Kernels, Kind
from zoo.kernels.refitted import RefittedKernel
from zoo.runtime.hashing import tensor_digest
from zoo.runtime.ranks import Ranks

_LONG_SECONDS = 60
_Outputs = dict[tuple[Kind, bool], Tensor]
"""By the kind, and by whether they are those of half the rank."""


class TwinPredictor:
    """The NTK's and the NNGP's regressions of a comparison, which one call of a solver fits.

    It remembers the outputs that the fit gave, and all those of the last batch that it predicted.
    So scoring the second kind on a batch costs nothing.

    Args:
        kernel: The twin.
        kinds: The kernels to regress with.
        ridge: As in `KernelRegressor`. By default it is chosen on the validation split.
        options: The solver and its settings.
        fit_intercept: Fit an unpenalised constant.
        fit_prior: Fit one prior for all kinds, by the NNGP's marginal likelihood. A twin whose
            prior cannot be fitted keeps its own, and a note says why.

    Attributes:
        solver: The one that `options` name, or once there is a plan, the one that it chose.
        memo: Set it to share the kernel's work with the fits on subsets of the samples.
        prior: The fitted prior, if there is one. `kernel` then has it.
        solutions: Those of each kind, once it is fitted.
        support: The training samples that predictions need the kernel to.
        reused: The share of the entries that a store had already.
        knows_train: Whether the fit gave the outputs for the training samples.
    """

    def __init__(
        self,
        kernel: Kernel,
        kinds: Sequence[Kind],
        ridge: float | None,
        options: SolverOptions,
        fit_intercept: bool = True,
        fit_prior: bool = False,
    ) -> None:
        self.fit_prior, self._unfitted = fit_prior, ""
        self.prior: FittedPrior | None = None
        self.memo: Memo | None = None
        self.kernel, self.kinds, self.ridge, self.options = kernel, kinds, ridge, options
        self.solver, self.fit_intercept = Solver.of(options), fit_intercept
        self.solutions: dict[Kind, Solution] = {}
        self._expansions: dict[Kind, Expansion] = {}
        self._known: dict[bytes, _Outputs] = {}
        self._last: dict[bytes, _Outputs] = {}

    def plan(self, workload: Workload) -> Estimate:
        """Choose the solver, refuse what would fail, and return what the work is expected to take.

        Class weights are left out where the solver takes none, or the kernel has no features.
        """
        self.solver = Solver.of(self.options).resolved(workload)
        workload = workload._replace(is_weighted=workload.is_weighted and self.takes_weights)
        try:
            self.solver.require(workload)
        except NoTwinError:
            if not workload.is_weighted:
                raise
            return self.plan(workload._replace(is_weighted=False))
        return self.solver.estimate(workload)

    @property
    def takes_weights(self) -> bool:
        return not isinstance(self.solver, GramSolver)

    def wants_store(self, workload: Workload) -> bool:
        """Tell whether the work is too long to lose, or too large for memory."""
        solver, x = self.solver, workload.x
        if solver.estimate(workload).seconds > _LONG_SECONDS:
            return True
        if not isinstance(solver, GramSolver):
            return False
        rows = workload.samples * self.kernel.cost(x).rows // batches.count(x)
        return not solver.fits_without_store(rows, workload.device, self.ridge is None)

    @torch.no_grad()
    def fit(
        self,
        train: Sequence[Example],
        validation: Sequence[Example],
        tests: Sequence[Sequence[Example]] = (),
        store: GramStore | None = None,
        class_weights: Tensor | None = None,
        copies: Sequence[Sequence[Example]] = (),
        rollout_error: Callable[[Callable[[Inputs], Tensor]], float] | None = None,
    ) -> None:
        """Without a given ridge, it is chosen on `validation`, or without any on `train`.

        A Gram matrix to the `tests` is part of the same job. All ranks get the same solutions.
        `rollout_error` is that of `Problem`, for a function that stands in for the model.
        """
        if self.fit_prior:
            self._fit_prior(train, Ranks(store is not None and store.distributed))
        problem = Problem(
            self.kernel,
            self.kinds,
            train,
            self.ridge,
            fit_intercept=self.fit_intercept,
            store=store,
            validation=validation,
            tests=tests,
            is_shared=True,
            class_weights=class_weights if self.takes_weights else None,
            copies=copies,
            memo=self.memo,
            rollout_error=rollout_error and (lambda found: rollout_error(partial(_mean, found))),
        )
        fit = self.solver.fit(problem)
        self._expansions = fit.expansions
        self.solutions = {kind: found.solution for kind, found in self._expansions.items()}
        self.support = self._expansions[self.kinds[0]].support
        self.reused = 0.0 if store is None else store.reused
        self.knows_train = bool(fit.means and fit.means[0])
        self._known, self._last = {}, {}
        for split, means in zip(problem.splits, fit.means, strict=False):
            if means:
                self._remember(split, _both(means, fit.half_means if split is validation else {}))

    def _fit_prior(self, train: Sequence[Example], ranks: Ranks) -> None:
        try:
            base = require_learnable(self.kernel, train[0][0])
        except NoTwinError as reason:
            self._unfitted = f"The twin keeps the network's prior: {reason}"
            return
        kind: Kind = "nngp" if "nngp" in self.kinds else "ntk"
        self.prior = ranks.first(partial(fit_prior, base, kind, train, None, self.fit_intercept))[0]
        self.kernel = RefittedKernel(base, self.prior)

    def _remember(self, split: Iterable[Example], outputs: _Outputs) -> None:
        start = 0
        for x, y in split:
            part = (slice(start, start := start + len(y)), *map(slice, y.shape[1:]))
            own = {name: values[part] for name, values in outputs.items()}
            self._known.setdefault(_key(x), {}).update(own)

    @torch.no_grad()
    def predict(self, kind: Kind, x: Inputs, at_half_rank: bool = False) -> Tensor:
        """Return the mean for a batch, shaped as the model's output.

        Args:
            at_half_rank: Use the solution on half of the features, which not every solver has.
        """
        key, name = _key(x), (kind, at_half_rank)
        if name not in (outputs := self._last.get(key) or self._known.get(key, {})):
            self._last = {key: (outputs := self._outputs(x))}
        return outputs[name].to(batches.values_of(x).device, dtype_of(x))

    def _outputs(self, x: Inputs) -> _Outputs:
        expansion, positions = self._expansions[self.kinds[0]], self.kernel.output_positions(x)
        halves = {kind: found.half for kind, found in self.solutions.items() if found.half}

        def outputs(design: Kernels) -> _Outputs:
            return _both(*(means_of(each, design, positions) for each in (self.solutions, halves)))

        parts = list(map(outputs, expansion.designs(x, None)))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def notes(self) -> list[str]:
        """Return what the solver has to tell a reader of the results."""
        found = self.solutions.items()
        notes = (s.note.format(kind=kind.upper(), residual=s.residual) for kind, s in found)
        doubt = UNCONVERGED if self.prior and not self.prior.converged else ""
        return list(dict.fromkeys(filter(None, [*notes, self._unfitted, doubt])))

    def regressor(self, kind: Kind) -> KernelRegressor:
        """Return one of the two, on the CPU, as if it had been fitted by itself."""
        if not self.solutions:
            raise RuntimeError("The twin is not solved yet: call Trainer.fit first")
        options = asdict(self.solver.options)
        support = batches.map_tensors(Tensor.cpu, self.support)
        grams = self._expansions[kind].costly_grams()
        expansion = self.solver.expansion(self.kernel, kind, self.solutions[kind], support, grams)
        regressor = KernelRegressor(self.kernel, kind, self.ridge, **options)
        return regressor.set_params(fit_intercept=self.fit_intercept).adopt(expansion)


def _mean(expansion: Expansion, x: Inputs) -> Tensor:
    rows = torch.cat([expansion.mean(x, design) for design in expansion.designs(x, None)])
    return from_rows(rows, expansion.kernel.output_positions(x)).to(dtype_of(x))


def _both(whole: dict[Kind, Tensor], half: dict[Kind, Tensor] | None) -> _Outputs:
    ranks = {False: whole, True: half or {}}
    return {(kind, is_half): mean for is_half in ranks for kind, mean in ranks[is_half].items()}


def _key(x: Inputs) -> bytes:
    return tensor_digest(batches.tensors_of(x))
