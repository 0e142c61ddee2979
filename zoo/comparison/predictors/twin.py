"""The twin in a comparison: checked before anything trains, and solved after."""

import copy
import math
from collections.abc import Sequence
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import cast

import torch
from jsonargparse import Namespace
from torch import Tensor

from zoo.comparison.predictors.base import Predictor
from zoo.comparison.setups import Setup
from zoo.data.batches import Inputs, LoaderBatch
from zoo.errors import NoTwinError
from zoo.inference.checks import require_signal
from zoo.inference.scale import Scale
from zoo.inference.solvers import SolverOptions
from zoo.kernels import Kernel
from zoo.kernels.gram.store.store import GramStore, require_disk
from zoo.kernels.kernel import Kind
from zoo.report.results import Details
from zoo.runtime import ranks
from zoo.serving.trained import save_twin
from zoo.tasks import KernelBaseline

_ENTRY_BYTES = 8  # at least: both kernels, in float32
_PROBED = 4  # samples


class Twin(Predictor):
    """Kernel regression with the setup's network at infinite width. One pass gives both kernels.

    Making one raises what would otherwise end the run after the networks' training.

    Args:
        options: The recipe's section `twin`.
        kinds: The kernels, of which each is a variant.
        folder: For its model files, and for its Gram matrices unless `options` names a store.
        width: That of `--widths` at which it is solved, unless it is the table's twin.
    """

    kind: Kind

    def __init__(
        self,
        setup: Setup,
        options: Namespace,
        kinds: Sequence[Kind],
        folder: Path,
        width: int | None = None,
    ) -> None:
        super().__init__(setup)
        self.kind, self.folder, self.width, self._rank = kinds[0], folder, width, options.rank
        self.suffix = f", width {width}" if width else ""
        self._notes: list[str] = []
        names = ["ridge", "fit_intercept", "rank", "assume_wide"]
        names += ["store", *(field.name for field in fields(SolverOptions))]
        arguments = {name: options[name] for name in names}
        self._module = KernelBaseline(setup.task, kinds[0], kinds=kinds, **arguments)
        self._module.default_store = folder / "grams"
        self._regression = self._module.predictor
        self.kernel, solver = self._regression.kernel, self._regression.solver
        # The variants share this, since it takes an exact kernel.
        self._kernel_error = cache(partial(_kernel_error, self.kernel, setup))

        x = _first_inputs(setup)
        self.kernel.backend(x)
        self.kinds = self._regression.kinds = _with_signal(self.kernel, kinds, x)
        solver.check(self.kernel, x, setup.samples[0], torch.device("cpu"))
        store = GramStore(options.store or folder / "grams").path
        held = sum(tile.stat().st_size for tile in store.glob("tiles/*/*/*.npz"))
        require_disk(store, _ENTRY_BYTES * solver.entries(*setup.samples) - held)

    def fit(self) -> None:
        self.setup.trainer(self.folder / self.kind).fit(self._module, self.setup.data)

    def predict(self, batch: LoaderBatch) -> Tensor:
        return self.setup.task.predict(batch, partial(self._regression.predict, self.kind))

    def save(self) -> None:
        self._notes = ranks.from_first(save_twin, self._module, self.setup.data, self.folder)

    def variants(self) -> Sequence[Predictor]:
        mark = " (approximate)" if self._is_approximate else ""
        variants = [copy.copy(self) for _ in self.kinds]
        for variant, kind in zip(variants, self.kinds, strict=True):
            variant.kind, variant.label = kind, kind.upper() + mark + self.suffix
        return variants

    def details(self) -> Details:
        regression, solution = self._regression, self._regression.solutions[self.kind]
        details: Details = {"backend": regression.backend, "approximate": self._is_approximate}
        if self._rank:
            details |= {"rank": self._rank, "kernel_error": self._kernel_error()}
        details |= cast(Details, solution.details or {})
        if regression.reused:
            details["reused"] = regression.reused
        details |= {"ridge": solution.ridge, "solver": solution.method}
        if solution.residual is not None:
            details["residual"] = solution.residual
        return details

    def notes(self) -> list[str]:
        """Return what a reader of its rows should know, once it is fitted and saved."""
        regression, notes = self._regression, list(self._notes)
        if self._rank:
            notes.append(
                f"The twin is approximate, at rank {self._rank}. On two training samples its "
                f"kernels are within {self._kernel_error():.1e} of the exact ones, relative to the "
                "largest entry."
            )
        notes += regression.notes()
        if regression.reused:
            notes.append(
                f"The twin's seconds leave out the {regression.reused:.1%} of its entries that "
                "were stored already."
            )
        return notes

    @property
    def _is_approximate(self) -> bool:
        return bool(self._rank) or self._regression.solver.is_approximate


def _with_signal(kernel: Kernel, kinds: Sequence[Kind], x: Inputs) -> Sequence[Kind]:
    """Leave out a second kind that is constant, as the NNGP is after a last layer of zeros.

    Raises:
        NoTwinError: The first is constant but for rounding, as in a very deep network.
    """
    if not isinstance(x, torch.Tensor) or kernel.output_positions(x) != ():
        return kinds  # the rows of a few functions or clouds may cost as much as the solve
    x = x[:: math.ceil(len(x) / _PROBED)]
    grams, unlike = kernel(x, dtype=torch.float64), torch.arange(len(x))[:, None]
    for index, kind in enumerate(kinds):
        gram = getattr(grams, kind)
        signal = Scale(gram.diagonal().mean(), gram.mean(), has_intercept=True).signal
        try:
            require_signal(kernel, kind, signal, x, unlike)
        except ValueError as reason:
            if index == 0:
                raise NoTwinError(str(reason)) from None
            return kinds[:index]
    return kinds


def _kernel_error(kernel: Kernel, setup: Setup) -> float:
    return kernel.approximation_error(_first_inputs(setup))


def _first_inputs(setup: Setup) -> Inputs:
    return setup.task.twin_example(next(iter(setup.data.loader(setup.data.splits.train))))[0]
