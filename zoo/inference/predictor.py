"""Both of a twin's predictors, fitted on batches with one pass over the kernel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.data import batches
from zoo.inference.checks import require_signal
from zoo.inference.regressor import KernelRegressor, Kind, fitted_attributes
from zoo.inference.ridge import Solution, solve
from zoo.inference.rows import from_rows, to_rows
from zoo.inference.solver import Solver
from zoo.kernels import GramStore, Kernel, Kernels
from zoo.kernels.inputs import dtype_of
from zoo.runtime.hashing import tensor_digest
from zoo.runtime.ranks import Ranks

Example = tuple[Any, Tensor]
"""A batch of inputs, and its targets shaped as the model's output."""

_LONG_WORK = 6e10  # a minute of one core, or so
_SAVED_ROWS = 2048  # a matrix of 34 MB


class TwinPredictor:
    """It remembers its outputs for each batch, so scoring the second kind costs nothing."""

    def __init__(
        self,
        kernel: Kernel,
        kinds: Sequence[Kind],
        ridge: float | None,
        solver: Solver,
        fit_intercept: bool = True,
    ) -> None:
        self.kernel, self.kinds, self.ridge, self.solver = kernel, kinds, ridge, solver
        self.fit_intercept = fit_intercept
        self.solutions: dict[str, Solution] = {}
        self._outputs: dict[bytes, dict[str, Tensor]] = {}

    def wants_store(self, train: Sequence[Example], others: int) -> bool:
        """Whether the job is too large for memory, or too long to lose. `others` are predicted."""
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
        splits = [examples for examples in (train, validation, *tests) if examples]
        inputs, targets = zip(*map(_joined, splits), strict=True)
        x, y = inputs[0], to_rows(targets[0])
        ranks = Ranks(store is not None and store.distributed)
        self.support, self.backend = self.solver.support(self.kernel, x), self.kernel.backend(x)
        leave_one_out = self.ridge is None and not validation
        pairs = [(other, self.support) for other in inputs[1:]]
        grams = self.solver.matrices(self.kernel, x, self.support, pairs, store, leave_one_out)
        self._has_target = ~y.isnan().any(1).cpu()
        is_saved = not self.solver.is_approximate and len(y) <= _SAVED_ROWS
        self._grams = grams[0] if is_saved else None
        self.reused = 0.0 if store is None else store.reused

        def solved() -> tuple[dict[str, Solution], list[dict[str, Tensor]]]:
            solutions: dict[str, Solution] = {}
            for kind in self.kinds:
                own, *crosses = (getattr(both, kind) for both in grams)
                held_out = (crosses[0], to_rows(targets[1])) if validation else None
                found = solve(own, y, self.ridge, self.solver, held_out, None, self.fit_intercept)
                require_signal(self.kernel, kind, found.signal, x, y)
                solutions[kind] = found._replace(
                    coefficients=found.coefficients.cpu(),
                    intercept=found.intercept.cpu(),
                    factored=None,
                )
                del found  # its factor, before the next is made
            shapes = (target.shape[2:] for target in targets)
            return solutions, list(map(partial(_means, solutions), grams, shapes))

        self.solutions, means = ranks.first(solved)
        self._outputs.clear()
        for examples, mean in zip(splits, means, strict=True):
            self._remember(examples, mean)

    @torch.no_grad()
    def predict(self, kind: Kind, x: Any) -> Tensor:
        if (key := _fingerprint(x)) not in self._outputs:
            crosses = self.kernel(x, self.support, dtype=torch.float64)
            self._outputs[key] = _means(self.solutions, crosses, self.kernel.output_positions(x))
        return self._outputs[key][kind].to(batches.values_of(x).device, dtype_of(x))

    def regressor(self, kind: Kind) -> KernelRegressor:
        """One of the two, on the CPU, as if it had been fitted by itself."""
        if not self.solutions:
            raise RuntimeError("The twin is not solved yet: call Trainer.fit first")
        regressor = KernelRegressor(
            self.kernel,
            kind,
            self.ridge,
            fit_intercept=self.fit_intercept,
            solver=self.solver.method,
            tolerance=self.solver.tolerance,
            landmarks=self.solver.landmarks,
        )
        support = batches.map_tensors(Tensor.cpu, self.support)
        return regressor._adopt(
            **fitted_attributes(self.solutions[kind], support, self._has_target, has_channels=True),
            grams_=costly_grams(self.kernel, self.support, self._grams),
        )

    def _remember(self, examples: Sequence[Example], means: dict[str, Tensor]) -> None:
        start = 0
        for x, y in examples:
            part = (slice(start, start := start + len(y)), *map(slice, y.shape[1:]))
            self._outputs[_fingerprint(x)] = {kind: mean[part] for kind, mean in means.items()}


def costly_grams(kernel: Kernel, x: Any, grams: Kernels | None) -> Kernels | None:
    """Dense and on the CPU, if they are small and computing them again takes some seconds."""
    if grams is None or grams.ntk.shape[0] > _SAVED_ROWS:
        return None
    cost = kernel.cost(x)
    if cost.is_modal or cost.work < _LONG_WORK / 10:
        return None
    return Kernels(*((k if isinstance(k, Tensor) else k.dense()).detach().cpu() for k in grams))


def _means(
    solutions: dict[str, Solution], crosses: Kernels, positions: tuple[int, ...] | None
) -> dict[str, Tensor]:
    """On the CPU, since ranks exchange them."""
    means = {}
    for kind, solution in solutions.items():
        cross = getattr(crosses, kind)
        rows = (cross @ solution.coefficients.to(cross.device)).cpu() + solution.intercept
        means[kind] = from_rows(rows, positions)
    return means


def _joined(examples: Sequence[Example]) -> Example:
    inputs, targets = zip(*examples, strict=True)
    return batches.join(inputs), batches.join_padded(targets, math.nan).double()


def _fingerprint(x: Any) -> bytes:
    return tensor_digest(batches.tensors_of(x))
