"""Builds a recipe's networks, each with its data."""

import copy
from collections.abc import Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from pytorch_lightning import Callback, Trainer

from zoo.comparison.options import OptionError
from zoo.comparison.variations import SEED, SUBSET, Changes, Subject
from zoo.data.base import DataModule
from zoo.runtime import ranks
from zoo.serving.tuning import with_source
from zoo.tasks.hooks import hooked, unhooked
from zoo.tasks.task import Task
from zoo.training.assembly import assemble, build_data, seed
from zoo.training.config import RunConfig
from zoo.training.trainer import build_trainer

_CAPS = "max_train_samples", "train_subset", "max_test_samples", "max_points"


@dataclass
class Setup:
    """One untrained network in its task, with its data and the values that built both."""

    config: RunConfig
    task: Task
    data: DataModule
    """Its batches have been through any hooks, as in testing."""
    data_changes: dict[str, Any] | None
    """What the twin's caps changed in the recipe's data. None if the data is not the recipe's."""

    @property
    def samples(self) -> tuple[int, int]:
        """The numbers of training samples and of test samples."""
        splits = self.data.splits
        return len(cast(Sized, splits.train)), len(cast(Sized, splits.tests["test"]))

    @property
    def extent(self) -> tuple[int | None, ...]:
        """All that caps may change: `samples`, the validation samples, and a sample's points."""
        val = len(cast(Sized, self.data.splits.val or ()))
        return *self.samples, val, getattr(self.data, "max_points", None)

    def trainer(self, folder: Path, *callbacks: Callback) -> Trainer:
        """Build a Trainer that scores or solves. The recipe's limits would drop samples."""
        recipes = vars(self.config.instantiated().trainer)
        options = {
            name: recipes[name] for name in ("accelerator", "devices", "precision", "logger")
        }
        return build_trainer(options | {"max_epochs": 1}, folder, callbacks, quiet=True)


class Setups:
    """Parses a subject's recipe, and builds its network, its matched one and their variations."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject = replace(subject, recipe=with_source(subject.recipe))
        self.config = RunConfig(subject.recipe)
        has_own = self.config.values.twin.network
        self.twin_config = RunConfig(subject.recipe.for_twin()) if has_own else self.config

    def full(self) -> Setup:
        """Build the recipe's own network, on all of its data."""
        return _built(self.subject, self.config, self.subject.data)

    def matched(self, full: Setup) -> Setup:
        """Build the twin's own network and data, or return `full` if nothing differs."""
        ours, theirs = self.config.values, self.twin_config.values
        caps = {name: ours.twin[name] for name in _CAPS if ours.twin[name] is not None}
        if not caps and ours == theirs:
            return full
        data = unhooked(full.data) if ours.data == theirs.data else self.subject.data
        matched = _built(self.subject, self.twin_config, data, caps)
        windows = len(cast(Sized, matched.task.twin_samples(matched.data.splits)))
        if windows > (cap := caps.get("max_train_samples", windows)):  # a trajectory has several
            caps["max_train_samples"] = max(cap * matched.samples[0] // windows, 1)
            matched = _built(self.subject, self.twin_config, data, caps)
        return full if matched.extent == full.extent and ours == theirs else matched

    def varied(self, base: Setup, changes: Changes) -> Setup:
        """Build a network of another seed, width or training subset, without reading again."""
        subject = replace(self.subject, recipe=base.config.recipe, attributes={})
        size, changes = changes.get(SUBSET), {SEED: base.config.values.seed_everything} | changes
        subject = subject.varied({key: value for key, value in changes.items() if key != SUBSET})
        config, data = RunConfig(subject.recipe), copy.copy(unhooked(base.data))
        if size is None:
            data.load = lambda: base.data.splits  # type: ignore[method-assign]
            other = _built(subject, config, data)
            return replace(other, data=base.data, data_changes=base.data_changes)
        other = _built(subject, config, data, {"train_subset": size})
        if base.data_changes is None or other.data_changes is None:
            return replace(other, data_changes=None)
        return replace(other, data_changes=base.data_changes | other.data_changes)


def _built(
    subject: Subject, config: RunConfig, given: DataModule | None, caps: Changes | None = None
) -> Setup:
    def build() -> Setup:
        seed(config.values)
        values = config.instantiated()
        whole = subject.with_attributes(given or build_data(config.recipe, values))
        data = whole.capped(**caps or {})
        changes = {
            name: value
            for name, value in vars(data).items()
            if name in values.data and value is not getattr(whole, name)
        }
        task, data = assemble(config.recipe, values, subject.new_model(), data)
        if data.train_subset and len(cast(Sized, data.splits.train)) > data.train_subset:
            raise OptionError(f"{type(data).__name__} does not keep within train_subset")
        if not task.model.training:
            task.train()  # as it is fitted, which its finite kernels must follow too
        is_recipes = subject.data is None and not subject.attributes
        return Setup(config, task, hooked(data, task), changes if is_recipes else None)

    return ranks.in_turn(build)
