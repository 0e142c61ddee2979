"""The twin in a comparison: checked before anything trains, and solved after."""

import copy
import math
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import torch
from jsonargparse import Namespace
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from zoo.comparison.predictors.base import Predictor
from zoo.comparison.predictors.width_bias import WidthBias, width_bias
from zoo.comparison.setups import Setup
from zoo.data import batches
from zoo.data.batches import Inputs, LoaderBatch
from zoo.data.tables.preparation import TablePreparation
from zoo.errors import NoTwinError
from zoo.inference.checks import require_signal
from zoo.inference.memo import Memo
from zoo.inference.scale import Scale
from zoo.inference.solvers import SolverOptions
from zoo.internals.module_state import forward_hooks
from zoo.kernels import Kernel
from zoo.kernels.feature_map import FeatureMap
from zoo.kernels.gram.store.keys import key_of
from zoo.kernels.gram.store.store import GramStore, require_disk
from zoo.kernels.kernel import Kind
from zoo.report.results import HALF_RANK, Details, marked
from zoo.runtime import ranks
from zoo.runtime.memory import in_words
from zoo.runtime.progress import duration
from zoo.serving.storing import save_twin
from zoo.serving.twin import method_name, with_twin
from zoo.tasks import KernelBaseline

_PROBED, _PROBE_WORK = 4, 2e9  # samples, and nanoseconds
_PROBE_RANK = 8
_DIGITS = 12  # the rounding of a variance depends on the width
_RELEVANT, _NAMED = 0.25, 5  # of the largest relevance, and the most columns that a note names
_SCORED_SHARE, _SCORING_SECONDS = 0.05, 10


class Twin(Predictor):
    """Kernel regression with the setup's network at infinite width. One pass gives both kernels.

    Making one raises what would otherwise end the run after the networks' training.

    Args:
        options: The recipe's section `twin`.
        kinds: The kernels, of which each is a variant.
        folder: For its model files, and for its Gram matrices unless `options` names a store.
        uses_features: What the solver "auto" has chosen before. By default it chooses now.
        variant: What sets it apart from the table's twin, such as "width 64".
    """

    kind: Kind

    def __init__(
        self,
        setup: Setup,
        options: Namespace,
        kinds: Sequence[Kind],
        folder: Path,
        uses_features: bool | None = None,
        variant: str = "",
    ) -> None:
        super().__init__(setup)
        self.kind, self._rank = kinds[0], options.rank
        self.variant, self.suffix = variant, variant and f", {variant}"
        self._notes: list[str] = []
        self._is_subset = False
        self._bias = WidthBias({})
        names = [
            "ridge",
            "fit_intercept",
            "fit_prior",
            "rank",
            "assume_wide",
            "exact",
            "class_weights",
            "copies",
        ]
        names += ["method", "samples", "store", *(field.name for field in fields(SolverOptions))]
        arguments = {name: options[name] for name in names}
        self._arguments = arguments
        self._module = KernelBaseline(setup.task, kinds[0], kinds=kinds, **arguments)
        self.move_to(folder)
        self._regression = self._module.predictor
        first = _first_inputs(setup)
        self.kernel = self._regression.kernel = self._regression.kernel.resolved(first)
        # The variants share this, since it takes an exact kernel.
        self._kernel_error = cache(partial(_kernel_error, self.kernel, setup))

        self.kinds = self._regression.kinds = _with_signal(self.kernel, kinds, first)
        self._keep(uses_features)
        self.estimate = self._module.plan(setup.data)
        self._keep(ranks.from_first(lambda: self.uses_features))  # machines may differ
        store = GramStore(options.store or folder / "grams").path
        held = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
        require_disk(store, self.estimate.disk - held)

    def _keep(self, uses_features: bool | None) -> None:
        """Leave the solver "auto" no choice."""
        regression = self._regression
        if regression.options.solver == "auto" and uses_features is not None:
            self._module.exact = not uses_features
            if uses_features:
                regression.options = replace(regression.options, solver="features")

    @property
    def uses_features(self) -> bool:
        return self._regression.solver.name == "features"

    @property
    def fits_prior(self) -> bool:
        """Whether it is the twin of another network than the setup's, once it is fitted."""
        return self._regression.fit_prior

    @property
    def is_plain(self) -> bool:
        """Whether it is fitted without class weights, copies and a prior of its own."""
        is_weighted = self._module.weights is not None and self._regression.takes_weights
        return not (is_weighted or self._module.copies or self.fits_prior)

    @property
    def method(self) -> str:
        return method_name(self.kernel, self._regression.solver)

    @property
    def forecast(self) -> str:
        """Its method and its expected cost, in words."""
        options = self._regression.options
        method = {
            "exact": "exact",
            "features": f"approximate, by features of rank {options.n_components:,}",
            "monte_carlo": f"approximate, by monte_carlo at the rank {options.n_components:,}",
            "low-rank": f"approximate, at the low rank {self._rank}",
        }.get(self.method, f"approximate, by {self.method}")
        seconds, memory = self.estimate.seconds, self.estimate.memory
        length = f"about {duration(seconds)}" if seconds >= 2 else "a second or so"
        return f"{method}, in {length} of one core" + f" and {in_words(memory)}" * (memory > 1e9)

    @property
    def sees_batches(self) -> bool:
        """Whether it depends on the size of the batches, or on their augmentation."""
        return bool(self._module.copies) or self.kernel.method == "monte_carlo"

    def identity(self) -> str:
        """Return a digest of all that it depends on, besides its samples and their scoring.

        A kernel counts by its program, which may be another for a further test set's resolution.
        """
        idle = {"store", "assume_wide", "exact", "solver", "method", "class_weights"}
        idle |= {"n_components", "landmarks"} if self.method == "exact" else set()
        options = {name: value for name, value in self._arguments.items() if name not in idle}
        tests = self.setup.data.splits.tests if self.kernel.method == "exact" else ()
        inputs = [_first_inputs(self.setup), *map(self._first_of, list(tests)[1:])]
        programs = [*map(self.kernel.identity, inputs), list(self.kinds), self._module.weights]
        if self.kernel.method == "monte_carlo":  # it has no program
            programs.append(_attributes(self.setup.task.model))
        return key_of((options, self._regression.solver.name, programs), _DIGITS)

    def move_to(self, folder: Path) -> None:
        """Keep its work and its files in another folder."""
        self.folder, self._module.default_store = folder, folder / "grams"

    def remember(self, folder: Path, earlier: Memo | None = None) -> Memo | None:
        """Share the kernel's work with the twins of smaller subsets, which get the result.

        Args:
            earlier: That of a larger subset. It serves if the kernel and the samples' preparation
                are the same.
        """
        x = self._first_of("test")
        if self.fits_prior or self.kernel.output_positions(x) != ():
            return None
        rank = self._regression.options.n_components
        folder /= f"memo-{key_of((self.kernel.identity(x), x, list(self.kinds), rank), _DIGITS)}"
        self._is_subset = earlier is not None and earlier.folder == folder
        self._regression.memo = earlier if self._is_subset else Memo(folder)
        return self._regression.memo

    def _first_of(self, test: str) -> Inputs:
        task, data = self.setup.task, self.setup.data
        return task.twin_example(data.batch_of(data.splits.tests[test], [0]))[0]

    def fit(self) -> None:
        trainer = self.setup.trainer(self.folder / self.kind)
        trainer.limit_val_batches = 0  # it is scored afterwards
        trainer.fit(self._module, self.setup.data)

    def predict(self, batch: LoaderBatch, at_half_rank: bool = False) -> Tensor:
        model = partial(self._regression.predict, self.kind, at_half_rank=at_half_rank)
        return self.setup.task.predict(batch, model)

    def scored_splits(self) -> dict[str, Dataset]:
        splits, count = super().scored_splits(), self._scored_samples
        if count < (total := self.setup.samples[0]):
            picked = self.setup.data.shuffled(total)[:count].sort().values
            splits["train"] = Subset(splits["train"], picked.tolist())
        return splits

    @property
    def _scored_samples(self) -> int:
        """Of the training split. Scoring all would take the time of their features once more."""
        total, seconds = self.setup.samples[0], self.estimate.seconds
        if self._regression.knows_train or seconds <= _SCORING_SECONDS:
            return total
        return math.ceil(total * max(_SCORED_SHARE, _SCORING_SECONDS / seconds))

    def predictions(self, split: str, batch: LoaderBatch) -> dict[str, Tensor]:
        predictions = super().predictions(split, batch)
        if split == "val" and self._regression.solutions[self.kind].half:
            predictions[HALF_RANK] = self.predict(batch, at_half_rank=True)
        return predictions

    def deviations(self, kind: Kind, taken: Sequence[LoaderBatch]) -> list[Tensor]:
        """Return a fitted kernel's standard deviations for some batches, if its solver has any."""
        task = with_twin(self.setup.task, self._regression.regressor(kind))
        found = []
        for batch in taken:
            with torch.no_grad(), cast(Any, task.model).deviations() as stds:
                task.predict(batch)
            if not stds:
                return []
            found.append(task.deviation(stds, batch))
        return found

    def save(self) -> None:
        self._notes = ranks.from_first(save_twin, self._module, self.setup.data, self.folder)
        if self.method == "monte_carlo" and not self.variant:
            self._bias = ranks.from_first(self._width_bias)

    def _width_bias(self) -> WidthBias:
        device = self.setup.trainer(self.folder).strategy.root_device
        x = batches.to_device(_first_inputs(self.setup), device)
        rank = self._regression.options.n_components
        return width_bias(self.kernel, self.kinds, rank, x, self.estimate.seconds)

    def variants(self) -> Sequence[Predictor]:
        variants = [copy.copy(self) for _ in self.kinds]
        for variant, kind in zip(variants, self.kinds, strict=True):
            variant.kind, variant.label = kind, marked(kind.upper(), self.method) + self.suffix
        return variants

    def details(self) -> Details:
        regression, solution = self._regression, self._regression.solutions[self.kind]
        backend = "features" if self.uses_features else self.kernel.backend(regression.support)
        details: Details = {"method": self.method, "approximate": self.method != "exact"}
        details |= {"backend": backend, "expected_seconds": self.estimate.seconds}
        if self._has_rank:
            details |= {"rank": self._rank, "kernel_error": self._kernel_error()}
        details |= cast(Details, solution.details or {}) | self._bias.details.get(self.kind, {})
        if self._module.copies:
            details["copies"] = self._module.copies
        if self._scored_samples < self.setup.samples[0]:
            details["train_scored"] = self._scored_samples
        if regression.reused:
            details["reused"] = regression.reused
        if prior := regression.prior:
            details |= cast(Details, {"w_std": prior.w_std, "b_std": prior.b_std})
        details |= {"ridge": solution.ridge, "solver": solution.method}
        if solution.residual is not None:
            details["residual"] = solution.residual
        return details

    def relevance(self) -> dict[str, float]:
        """Return each column's relevance under a fitted prior, from the largest down.

        A column of labels has the largest of any of its labels.
        """
        if (prior := self._regression.prior) is None or prior.relevance is None:
            return {}
        known, scales = self.setup.data.preparation(), prior.relevance
        names = [f"column {at + 1}" for at in range(len(scales))]
        if isinstance(known, TablePreparation) and len(known.inputs) == len(names):
            names = [f"{name} is empty" if label == "" else name for name, label in known.inputs]
        by_name = {name: scale for scale, name in sorted(zip(scales.tolist(), names, strict=True))}
        return dict(sorted(by_name.items(), key=lambda item: -item[1]))

    def notes(self) -> list[str]:
        """Return what a reader of its rows should know, once it is fitted and saved."""
        regression, notes = self._regression, list(self._notes)
        if self._has_rank:
            notes.append(
                f"The twin is approximate, at rank {self._rank}. On two training samples its "
                f"kernels are within {self._kernel_error():.1e} of the exact ones, relative to the "
                "largest entry."
            )
        notes += [*regression.notes(), *self._bias.notes]
        if prior := regression.prior:
            note = (
                f"The twin's prior is fitted by marginal likelihood on {prior.samples:,} training "
                "samples, and the network keeps its own."
            )
            relevance = self.relevance()
            least = _RELEVANT * max(relevance.values(), default=0)
            names = [repr(name) for name in relevance if relevance[name] > least][:_NAMED]
            notes.append(f"{note} It relies most on {', '.join(names)}." if names else note)
        if copies := self._module.copies:
            notes.append(f"The twin is fitted on augmented copies too: {copies} of each sample.")
        if self._module.weights is not None and not regression.takes_weights:
            notes.append("The twin has none of the loss's class weights. Only features take them.")
        if self._scored_samples < self.setup.samples[0]:
            notes.append(f"The twin's train score is that of {self._scored_samples:,} samples.")
        if self._is_subset:
            note = "The twin's seconds leave out the kernel's work for a larger subset."
            notes.append(f"{note} It has that one's features." if self.uses_features else note)
        if regression.reused:
            notes.append(
                f"The twin's seconds leave out the {regression.reused:.1%} of its work that "
                "was stored already."
            )
        return notes

    @property
    def _has_rank(self) -> bool:
        """Features have a rank of their own for each continuous convolution."""
        return bool(self._rank) and not self.uses_features


def _attributes(model: nn.Module) -> list[object]:
    """Each module's code, hooks and settings, of which its weights tell nothing: heads, say."""
    usual = vars(nn.Module())
    return [
        (
            type(module),
            forward_hooks(module),
            {k: v for k, v in vars(module).items() if k not in usual},
        )
        for module in model.modules()
    ]


def _with_signal(kernel: Kernel, kinds: Sequence[Kind], x: Inputs) -> Sequence[Kind]:
    """Leave out a second kind that is constant, as the NNGP is after a last layer of zeros.

    Raises:
        NoTwinError: The first is constant but for rounding, as in a very deep network.
    """
    features = _tried_features(kernel, kinds, x) if kernel.method == "monte_carlo" else None
    if not isinstance(x, torch.Tensor) or kernel.output_positions(x) != ():
        return kinds  # the rows of a few functions or clouds may cost as much as the solve
    x = x[:: math.ceil(len(x) / _PROBED)]
    if features is not None:
        grams = features.gram(x)
    elif kernel.cost(x).work > _PROBE_WORK:
        return kinds
    else:
        grams = dict(zip(("nngp", "ntk"), kernel(x, dtype=torch.float64), strict=True))
    unlike = torch.arange(len(x))[:, None]
    for index, kind in enumerate(kinds):
        gram = grams[kind]
        signal = Scale(gram.diagonal().mean(), gram.mean(), has_intercept=True).signal
        try:
            require_signal(kernel, kind, signal, x, unlike)
        except ValueError as reason:
            if index == 0:
                raise NoTwinError(str(reason)) from None
            return kinds[:index]
    return kinds


def _tried_features(kernel: Kernel, kinds: Sequence[Kind], x: Inputs) -> FeatureMap:
    """Fit a few. A network that trains in a way of its own may not run as they need it to."""
    try:
        return kernel.features(kinds, _PROBE_RANK).fit(batches.take(x, slice(_PROBED)))
    except NoTwinError:
        raise
    except (ValueError, RuntimeError, TypeError) as error:
        raise NoTwinError(f"No twin by Monte Carlo: {error}") from error


def _kernel_error(kernel: Kernel, setup: Setup) -> float:
    return kernel.approximation_error(_first_inputs(setup))


def _first_inputs(setup: Setup) -> Inputs:
    return setup.task.twin_example(next(iter(setup.data.loader(setup.data.splits.train))))[0]
