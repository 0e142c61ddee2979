"""The twin's part of a comparison: checked before anything trains, and solved after."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from zoo.comparison.contestants import Setup, scored
from zoo.data import batches
from zoo.errors import NoTwinError
from zoo.inference.checks import require_signal
from zoo.inference.predictor import TwinPredictor
from zoo.inference.regressor import Kind
from zoo.inference.scale import Scale
from zoo.kernels import Kernel
from zoo.kernels.gram.store.store import GramStore, require_disk
from zoo.report.results import Outcome
from zoo.runtime import ranks
from zoo.serving.trained import save_twin
from zoo.tasks import KernelBaseline

_ENTRY_BYTES = 8  # at least: both kernels, in float32
_PROBED = 4  # samples


def prepare_twin(setup: Setup, options: Any, kinds: Sequence[Kind], folder: Path) -> KernelBaseline:
    """Raises now what would otherwise end the run after the networks' training."""
    names = ["ridge", "fit_intercept", "rank", "assume_wide"]
    names += ["store", "solver", "tolerance", "landmarks"]
    twin = KernelBaseline(setup.task, kinds[0], kinds=kinds, **{n: options[n] for n in names})
    twin.default_store = folder / "grams"
    kernel, solver, x = twin.predictor.kernel, twin.predictor.solver, _first_inputs(setup)
    kernel.backend(x)
    solver.support(kernel, x)
    twin.predictor.kinds = _with_signal(kernel, kinds, x)
    solver.require_memory(setup.samples[0], torch.device("cpu"))
    store = GramStore(twin.store or twin.default_store).path
    held = sum(tile.stat().st_size for tile in store.glob("tiles/*/*/*.npz"))
    require_disk(store, _ENTRY_BYTES * solver.entries(*setup.samples) - held)
    return twin


def solve_twin(twin: KernelBaseline, setup: Setup, folder: Path, notes: list[str]) -> list[Outcome]:
    """One pass gives both kernels, so each predictor is charged the time of all of it."""
    start, outcomes, predictor = time.perf_counter(), [], twin.predictor
    kinds = predictor.kinds
    setup.trainer(folder / kinds[0]).fit(twin, setup.data)
    for twin.kind in kinds:
        outcomes.append(scored(twin, setup, twin.kind, folder / twin.kind))
    shared = {"seconds": time.perf_counter() - start, "backend": predictor.backend}
    notes += ranks.from_first(save_twin, twin, setup.data, folder)
    shared |= _approximation(predictor, setup, notes)
    if predictor.reused:
        shared["reused"] = predictor.reused
        notes.append(
            f"The twin's seconds leave out the {predictor.reused:.1%} of its entries that were "
            "stored already."
        )
    for kind, outcome in zip(kinds, outcomes, strict=True):
        solution = predictor.solutions[kind]
        outcome.row |= shared | {"ridge": solution.ridge, "solver": solution.method}
        outcome.row["label"] = kind.upper() + " (approximate)" * outcome.row["approximate"]
        if solution.residual is not None:
            outcome.row["residual"] = solution.residual
        if solution.method == "cg":
            notes.append(
                f"Conjugate gradients solved the {kind.upper()} to a relative residual of "
                f"{solution.residual:.1e}."
            )
    return outcomes


def _with_signal(kernel: Kernel, kinds: Sequence[Kind], x: Any) -> Sequence[Kind]:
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


def _approximation(predictor: TwinPredictor, setup: Setup, notes: list[str]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    if rank := setup.settings.values.twin.rank:
        error = predictor.kernel.approximation_error(_first_inputs(setup))
        columns |= {"rank": rank, "kernel_error": error}
        notes.append(
            f"The twin is approximate, at rank {rank}. On two training samples its "
            f"kernels are within {error:.1e} of the exact ones, relative to the largest entry."
        )
    if predictor.solver.is_approximate:
        columns["landmarks"] = landmarks = batches.count(predictor.support)
        notes.append(
            f"The twin is approximate: Nystrom's method, on {landmarks:,} of the training samples."
        )
    return {"approximate": bool(columns), **columns}


def _first_inputs(setup: Setup) -> Any:
    return setup.task.twin_example(next(iter(setup.data.loader(setup.data.splits.train))))[0]
