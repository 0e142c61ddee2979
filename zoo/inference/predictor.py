"""Both of a twin's predictors, fitted on batches with one pass over the kernel."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.posterior import Expansion, Solution, means_of
from zoo.inference.regressor import KernelRegressor
from zoo.inference.solvers import Example, Problem, Solver, SolverOptions
from zoo.kernels import GramStore
from zoo.kernels.inputs import dtype_of
from zoo.kernels.kernel import Kernel, Kind
from zoo.runtime.hashing import tensor_digest

_LONG_WORK = 6e10  # a minute of one core, or so


class TwinPredictor:
    """The NTK's and the NNGP's regressions of a comparison, which one call of a solver fits.

    It remembers its outputs for each batch, so scoring the second kind costs nothing.

    Args:
        kernel: The twin.
        kinds: The kernels to regress with.
        ridge: As in `KernelRegressor`. By default it is chosen on the validation split.
        options: The solver and its settings.
        fit_intercept: Fit an unpenalised constant.

    Attributes:
        solutions: Those of each kind, once it is fitted.
        support: The training samples that predictions need the kernel to.
        backend: The back end that computed the kernel.
        reused: The share of the entries that a store had already.
    """

    def __init__(
        self,
        kernel: Kernel,
        kinds: Sequence[Kind],
        ridge: float | None,
        options: SolverOptions,
        fit_intercept: bool = True,
    ) -> None:
        self.kernel, self.kinds, self.ridge = kernel, kinds, ridge
        self.solver, self.fit_intercept = Solver.of(options), fit_intercept
        self.solutions: dict[Kind, Solution] = {}
        self._expansions: dict[Kind, Expansion] = {}
        self._outputs: dict[bytes, dict[Kind, Tensor]] = {}

    def wants_store(self, train: Sequence[Example], others: int) -> bool:
        """Tell whether a job that predicts so many `others` is too large or too long to lose."""
        count, x = sum(batches.count(x) for x, _ in train), train[0][0]
        cost = self.kernel.cost(x)
        pair, rows = cost.work / batches.count(x) ** 2, count * cost.rows // batches.count(x)
        fits = self.solver.fits_without_store(rows, train[0][1].device, self.ridge is None)
        return not fits or pair * self.solver.entries(count, others) > _LONG_WORK

    @torch.no_grad()
    def fit(
        self,
        train: Sequence[Example],
        validation: Sequence[Example],
        tests: Sequence[Sequence[Example]] = (),
        store: GramStore | None = None,
    ) -> None:
        """Without a given ridge, it is chosen on `validation`, or without any on `train`.

        The kernel to the `tests` is part of the same job. The first rank solves for all.
        """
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
        )
        self._expansions, means, _ = self.solver.fit(problem)
        self.solutions = {kind: found.solution for kind, found in self._expansions.items()}
        self.support = self._expansions[self.kinds[0]].support
        self.backend = self.kernel.backend(self.support)
        self.reused = 0.0 if store is None else store.reused
        self._outputs.clear()
        for examples, outputs in zip(problem.splits, means, strict=False):
            start = 0
            for x, y in examples:
                part = (slice(start, start := start + len(y)), *map(slice, y.shape[1:]))
                self._outputs[_key(x)] = {kind: mean[part] for kind, mean in outputs.items()}

    @torch.no_grad()
    def predict(self, kind: Kind, x: Inputs) -> Tensor:
        """Return the mean for a batch, shaped as the model's output."""
        if (key := _key(x)) not in self._outputs:
            design = self._expansions[kind].design(x)
            self._outputs[key] = means_of(self.solutions, design, self.kernel.output_positions(x))
        return self._outputs[key][kind].to(batches.values_of(x).device, dtype_of(x))

    def notes(self) -> list[str]:
        """Return what the solver has to tell a reader of the results."""
        found = self.solutions.items()
        notes = (s.note.format(kind=kind.upper(), residual=s.residual) for kind, s in found)
        return list(dict.fromkeys(filter(None, notes)))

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


def _key(x: Inputs) -> bytes:
    return tensor_digest(batches.tensors_of(x))
