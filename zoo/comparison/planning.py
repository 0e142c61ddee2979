"""One recipe's predictors and samples, built and checked before anything is trained."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import torch
from torch import nn

from zoo.comparison.explaining.steps import Explainer
from zoo.comparison.options import OptionError, Options
from zoo.comparison.predictors.twin import Twin
from zoo.comparison.probe import Probe
from zoo.comparison.setups import Setup, Setups
from zoo.comparison.variations import (
    ONE_MODULE,
    SEED,
    WIDTH,
    Changes,
    Subject,
    seeds_from,
    splits_of,
)
from zoo.errors import NoTwinError
from zoo.kernels.kernel import Kind
from zoo.layers.mup import ratios_of
from zoo.report.results import Section
from zoo.runtime import ranks
from zoo.training.fingerprint import Fingerprint, fingerprint
from zoo.training.identity import Request
from zoo.training.run_folder import RunFolder
from zoo.training.schema import class_of

_log = logging.getLogger(__name__)
_FOR_ANY_PREDICTOR = "splits", "folds", "subsets"


@dataclass
class Plan:
    """What a recipe's experiment starts from. Nothing in it is trained or solved yet."""

    full: Setup
    matched: Setup
    """The twin's own network: `full` itself, unless something differs."""
    twin: Twin | None
    explainer: Explainer | None = None
    plain_twin: Twin | None = None
    """For the explainer, whose other steps have neither class weights nor copies, if `twin` has."""
    probe: Probe | None = None
    """For the kernels' distance at each width."""

    @property
    def shares_samples(self) -> bool:
        """Whether the twin has the very samples of the recipe's own network."""
        sides = [(one.extent, one.config.values.data) for one in (self.full, self.matched)]
        return sides[0] == sides[1]


class Planner:
    """Checks a recipe's keys when it is made, its data in `read`, and its predictors in `check`.

    Args:
        sizes: The points of the learning curve that it is one of, from the largest down.
    """

    def __init__(self, subject: Subject, options: Options, sizes: Sequence[Changes] = ()) -> None:
        if options.widths and subject.model is not None:  # the table is of the widest
            subject = subject.varied({WIDTH: options.widths[-1]})
        self.setups, self.options, self.sizes = Setups(subject), options, sizes
        self.config, self.twin_config = self.setups.config, self.setups.twin_config
        self.subject, recipe = subject, subject.recipe
        self.splits: list[Changes] = []
        """Under `--splits`, once the data is read."""
        self._plan: Plan | None = None
        self._read: tuple[Setup, Setup] | None = None
        self.fingerprints: dict[str, Fingerprint] = {}
        """Of the network's data and, if that is other, the twin's. Data from Python has none."""
        self.uses_features: bool | None = None
        """The choice of the twin's method, once this run or an earlier start of it has made it."""
        self.kept = ""
        """How the settings that a continued run keeps differ from those of today's recipe."""
        configs = self.config, self.twin_config
        self._randomly_seeded = [one for one in configs if one.values.seed_everything is True]
        values = self.config.values
        self.name, self.description = recipe.name, values.description
        if changes := [f"{k} {v}" for k, v in recipe.overrides.items() if k.startswith("model")]:
            self.description += f" (changed: {', '.join(changes)})"  # it may be untrue by now
        self.predictors = values.predictors
        self.kinds = [kind for kind in get_args(Kind) if kind in self.predictors]
        if not self.predictors:
            raise ValueError("predictors is empty: choose from network, ntk, nngp and baseline")
        if values.twin.ridge is not None and not values.twin.ridge >= 0:
            raise ValueError(f"twin.ridge must not be negative: {values.twin.ridge}")
        if values.trainer.limit_test_batches is not None or values.trainer.overfit_batches:
            raise ValueError("To compare on fewer samples, set data.max_test_samples and its like")
        for option in (name for name in options.chosen() if name not in _FOR_ANY_PREDICTOR):
            for needed in ("network", "ntk") if options.explain else ("network",):
                if needed not in self.predictors:
                    raise OptionError(
                        f"--{option} needs the predictor {needed!r}, which this recipe leaves out. "
                        "Pass --predictors network,ntk,nngp,baseline."
                    )
        if values.seed_everything is False and (
            options.explain or options.widths or options.seeds > 1
        ):
            raise OptionError("--explain, --widths and --seeds need a number for seed_everything")
        if isinstance(subject.model, nn.Module) and (options.widths or options.seeds > 1):
            raise OptionError(ONE_MODULE)
        if options.widths and subject.model is None and WIDTH not in self.twin_config.values:
            name = getattr(class_of(self.twin_config.recipe, "model"), "__name__", "the model")
            raise OptionError(f"--widths sets model.width, and {name} has no argument `width`")

    def request(self, objects: str | None = None) -> Request:
        """Return what identifies the run. `objects` is a digest of those from Python, if known."""
        return Request(self.config, self.subject.has_objects, objects)

    def read(self, run: RunFolder, is_kept: bool) -> set[tuple[int, int]]:
        """Read the data, identify it for a run that is kept, and give its numbers of samples."""
        for config in self._randomly_seeded:
            config.values.seed_everything = run.seed
        self.release()
        self.split()
        full, matched = self._read = self._networks()
        for name, setup in {"network": full, "twin": matched}.items():
            is_new = name == "network" or matched is not full
            if is_kept and is_new and setup.data_changes is not None:
                arguments = vars(setup.config.values.data)
                self.fingerprints[name] = ranks.from_first(fingerprint, setup.data, arguments)
        return {full.samples, matched.samples}

    @property
    def matched(self) -> Setup:
        """The twin's own network and data, once they are read."""
        assert self._read is not None
        return self._read[1]

    def split(self) -> None:
        """List the `splits`. From here on, the setups are those of the first."""
        if self.options.splits > 1 and not self.splits:
            seed = self.config.values.seed_everything
            self.splits = splits_of(self.setups.full().data, self.options, seed)
            self.setups = self.varied(self.splits[0]).setups

    def varied(self, changes: Changes) -> "Planner":
        """Return the planner of another split or size, which has only the table's rows."""
        other, seed = copy.copy(self), self.setups.config.values.seed_everything
        other.setups = Setups(self.setups.subject.varied({SEED: seed} | changes))
        other.options, other.fingerprints = Options(seeds=self.options.seeds), {}
        other.release()
        return other

    def curve(self, folder: Path) -> Iterator[Twin]:
        """Yield the twin at each size of the learning curve, all by the method of the largest."""
        for changes in self.sizes:
            other = self.varied(changes)
            try:
                twin = other._twin(other._networks()[1], folder)
            except (ValueError, MemoryError) as error:
                ranks.require_shared(error)  # the run of that size will tell
            else:
                self.uses_features = twin.uses_features
                yield twin

    def try_out(self, folder: Path) -> Plan:
        """Build the plan without a word, so as to raise what it can."""
        self.split()
        plan = self._prepare(Section(self.name, ""), folder)
        if self.options.seeds > 1:
            self._check_seeds(plan.full)
        return plan

    def release(self) -> None:
        """Let the data go."""
        self._plan, self._read = None, None

    def check(self, section: Section, run: RunFolder, keep: bool, is_told: bool) -> None:
        """Build the plan, which raises what it can. Without `keep` it is let go, until `plan`."""
        plan = self._prepare(section, run.path)
        if self.kinds and plan.twin is None:
            _log.warning("%s has no twin, so only its network runs. %s", self.name, self._refusal)
        for line in self.outlook(plan) if is_told else ():
            _log.info("%s", line)
        if self.options.seeds > 1:
            self._check_seeds(plan.full)
        self._check_widths(plan, run.path)
        self._plan = plan if keep else None

    def outlook(self, plan: Plan) -> list[str]:
        """Return what a user should know of the twin before anything trains."""
        lines = list(plan.twin.kernel.notes if plan.twin else ())
        if plan.twin and "network" in self.predictors:
            lines.append(f"the twin will be {plan.twin.forecast}")
        return [f"{self.name}: {line}" for line in lines]

    def plan(self, section: Section, folder: Path) -> Plan:
        """Hand over the plan that `check` has kept, or else a new one."""
        plan, self._plan = self._plan or self._prepare(section, folder), None
        return plan

    def seeds(self, base: Setup) -> list[int]:
        return seeds_from(base.config.values.seed_everything, self.options.seeds)

    def width(self, setup: Setup) -> int | None:
        return self.subject.arguments.get("width") or setup.config.values.model.get("width")

    def twin_at(self, width: int, setup: Setup, folder: Path) -> Twin:
        options = self.config.values.twin.clone()
        options.assume_wide = True  # the recipe's own width has shown that nothing stays narrow
        options.fit_prior = False  # the networks approach the twin of their own prior
        folder = folder / f"twin-width-{width}"
        return Twin(setup, options, self.kinds, folder, self.uses_features, f"width {width}")

    def _check_seeds(self, base: Setup) -> None:
        try:
            other = self.setups.varied(base, {SEED: self.seeds(base)[-1]})
        except ValueError as error:
            raise OptionError(f"At seed {self.seeds(base)[-1]}: {error}") from error
        if all(map(torch.equal, base.task.model.parameters(), other.task.model.parameters())):
            warnings.warn(
                "Every seed gives the same initial weights, so the spread and the standard errors "
                "leave the initialisation out. Does the code that builds the model set a seed, or "
                "load weights?",
                stacklevel=1,
            )

    def _check_widths(self, plan: Plan, folder: Path) -> None:
        sizes = set()
        for width in self.options.widths:
            try:
                setup = self.setups.varied(plan.matched, {WIDTH: width})
                if plan.twin:
                    self.twin_at(width, setup, folder)
            except (ValueError, RuntimeError, MemoryError) as error:
                raise OptionError(f"At width {width}: {error}") from error
            sizes.add(sum(weight.numel() for weight in setup.task.model.parameters()))
        if len(sizes) == 1 < len(self.options.widths):
            raise OptionError(f"The model has {sizes.pop():,} parameters at each of the widths")

    def _twin(self, setup: Setup, folder: Path) -> Twin:
        return Twin(setup, self.config.values.twin, self.kinds, folder, self.uses_features)

    def _networks(self) -> tuple[Setup, Setup]:
        full = self.setups.full()
        return full, self.setups.matched(full) if self.kinds else full

    def _prepare(self, section: Section, folder: Path) -> Plan:
        (full, matched), self._read = self._read or self._networks(), None
        if not self.kinds:
            return Plan(full, full, None)
        if self.uses_features is None:
            next(self.curve(folder), None)
        try:
            twin = self._twin(matched, folder)
        except NoTwinError as reason:
            if self.options.explain:
                raise OptionError(f"--explain starts from a twin. {reason}") from reason
            if "network" not in self.predictors:
                raise
            self._refusal = str(reason)
            section.notes.append(self._refusal)
            return Plan(full, full, None)
        plan, self.uses_features = Plan(full, matched, twin), twin.uses_features
        section.notes += self._notes(plan)
        if self.options.explain:
            plan.explainer = Explainer(matched, self.options.iterations, folder)
            if not twin.is_plain:
                options = self.config.values.twin.clone()
                options.class_weights, options.copies, options.fit_prior = False, 0, False
                own = folder / "twin-step-1"
                plan.plain_twin = Twin(matched, options, ["ntk"], own, variant="step 1")
                section.notes.append(
                    "Steps 1 to 4 have no class weights, augmented copies or fitted prior, so the "
                    "twin of step 1 is not the table's."
                )
        if self.options.widths and "ntk" in self.kinds:
            try:
                plan.probe = Probe(matched)
                plan.probe.ntk(matched.task.model, 2)
            except (ValueError, RuntimeError) as reason:
                plan.probe = None
                section.notes.append(f"The kernels' distance and drift are left out. {reason}")
        return plan

    def _notes(self, plan: Plan) -> Iterator[str]:
        matched, splits = plan.matched, plan.matched.data.splits
        yield from plan.twin.kernel.notes if plan.twin else ()
        if plan.twin and list(plan.twin.kinds) != self.kinds:
            yield (
                "The NNGP is left out, since it is the same for all samples but for rounding. That "
                "is so after a last layer of zeros, and in a very deep network of small weights."
            )
        if ratios_of(matched.task.model):
            yield (
                "Under muP a network has no kernel limit in training: its kernel keeps moving at "
                "any width. Its twin is the kernel at initialisation, at its own width and with "
                "one rate for all layers, so it is a contrast and no prediction of the network."
            )
        if matched.samples != plan.full.samples:
            yield "The twin is capped at {:,} training and {:,} test samples.".format(
                *matched.samples
            )
        if source := self.config.values.pretrained:
            yield (
                f"The network is fine-tuned from {source}. Its twin knows nothing of that "
                "pretraining, and neither does the matched network: both start from scratch."
            )
        if points := self.config.values.twin.max_points:
            yield f"The twin sees at most {points:,} points of a sample."
        if "network" in self.predictors:
            if matched is not plan.full:
                yield "The matched network is the twin's own, on the same samples."
            is_augmented = splits.augmented and matched.task.twin_samples(splits) is splits.train
            if is_augmented and not self.config.values.twin.copies:
                yield (
                    "The network beside the twin is trained on augmented samples, and the twin is "
                    "not."
                )
