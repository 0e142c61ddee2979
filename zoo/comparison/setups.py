"""Builds a recipe's networks, each with its data."""

import copy
import inspect
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from pytorch_lightning import Callback, Trainer
from torch import nn

from zoo.comparison.study import OptionError, Study
from zoo.data.base import DataModule
from zoo.recipes import Recipe
from zoo.runtime import ranks
from zoo.tasks.hooks import hooked, unhooked
from zoo.tasks.task import Task
from zoo.training.assembly import assemble, build_data, seed
from zoo.training.config import RunConfig
from zoo.training.schema import class_of
from zoo.training.trainer import build_trainer

Model = nn.Module | Callable[..., nn.Module]
"""In place of the recipe's: a module, or a function that builds one."""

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

    def trainer(self, folder: Path, *callbacks: Callback) -> Trainer:
        """Build a Trainer that scores or solves. The recipe's limits would drop samples."""
        recipes = vars(self.config.instantiated().trainer)
        options = {
            name: recipes[name] for name in ("accelerator", "devices", "precision", "logger")
        }
        return build_trainer(options | {"max_epochs": 1}, folder, callbacks, quiet=True)


class Setups:
    """Parses a recipe, and builds its network, its matched network and their variations.

    `model` and `data` stand in for the recipe's, and are left unchanged.
    """

    def __init__(
        self, recipe: Recipe, study: Study, model: Model | None, data: DataModule | None
    ) -> None:
        self.config = RunConfig(recipe)
        self.model, self.data, self._study = model, data, study
        has_own = self.config.values.twin.network
        self.twin_config = RunConfig(recipe.for_twin()) if has_own else self.config
        self._widest = max(study.widths, default=None)
        if isinstance(model, nn.Module):
            if study.widths or study.seeds > 1:
                raise OptionError(
                    "A module has one width and one draw of weights. For widths or seeds, give a "
                    "function that builds it: zoo.compare(lambda width: Net(width), ...)."
                )
        elif model is not None:
            try:
                inspect.signature(model).bind(*study.widths[:1])
            except TypeError as error:
                given = "one argument, a width" if study.widths else "no argument, without widths"
                raise OptionError(f"The function is called with {given}: {error}") from None
        elif study.widths and "width" not in self.twin_config.values.model:
            name = getattr(class_of(self.twin_config.recipe, "model"), "__name__", "the model")
            raise OptionError(f"--widths sets model.width, and {name} has no argument `width`")

    def full(self) -> Setup:
        """Build the recipe's own network, on all of its data."""
        return self._setup(self.config, self.data)

    def matched(self, full: Setup) -> Setup:
        """Build the twin's own network and data, or return `full` if nothing differs."""
        ours, theirs = self.config.values, self.twin_config.values
        caps = {name: ours.twin[name] for name in _CAPS if ours.twin[name] is not None}
        if not caps and ours == theirs:
            return full
        data = unhooked(full.data) if ours.data == theirs.data else self.data
        matched = self._setup(self.twin_config, data, caps)
        points = {getattr(setup.data, "max_points", None) for setup in (matched, full)}
        windows = len(cast(Sized, matched.task.twin_samples(matched.data.splits)))
        if windows > (cap := caps.get("max_train_samples", windows)):  # a trajectory has several
            caps["max_train_samples"] = max(cap * matched.samples[0] // windows, 1)
            matched = self._setup(self.twin_config, data, caps)
        is_whole = matched.samples == full.samples and len(points) == 1
        return full if is_whole and ours == theirs else matched

    def with_data(self, full: Setup, changes: dict[str, Any], seed: int | bool) -> "Setups":
        """Return those of the same recipe with other settings of its data, and another seed."""
        recipe, data = self.config.recipe.overridden({"seed_everything": seed}), None
        if self.data is None and all(key in self.config.values.data for key in changes):
            recipe = recipe.overridden({"data": changes})
        else:
            data = unhooked(full.data).capped()
            vars(data).update(changes)
        return Setups(recipe, self._study, self.model, data)

    def subset(self, base: Setup, size: int) -> Setup:
        """Build the same network on so many of its training samples, and with the same others."""
        setup = self._setup(base.config, unhooked(base.data), {"train_subset": size})
        if setup.samples[0] != size:
            raise OptionError(f"{type(setup.data).__name__} does not keep within train_subset")
        if setup.data_changes is not None:
            setup.data_changes |= base.data_changes or {}
        return setup

    def width(self, setup: Setup) -> int | None:
        return setup.config.values.model.get("width") if self.model is None else self._widest

    def varied(self, base: Setup, seed: int, width: int | None = None) -> Setup:
        """Build a network of another seed or width, on the very same samples."""
        changes: dict[str, Any] = {"seed_everything": seed}
        if width and self.model is None:
            changes["model.width"] = width
        config = RunConfig(base.config.recipe.overridden(changes))
        loaded = copy.copy(unhooked(base.data))
        loaded.load = lambda: base.data.splits  # type: ignore[method-assign]  # not read again
        other = self._setup(config, loaded, width=width)
        return replace(other, data=base.data, data_changes=base.data_changes)

    def _setup(
        self,
        config: RunConfig,
        data: DataModule | None,
        caps: dict[str, int] | None = None,
        width: int | None = None,
    ) -> Setup:
        return ranks.in_turn(lambda: self._build(config, data, caps or {}, width or self._widest))

    def _build(
        self, config: RunConfig, data: DataModule | None, caps: dict, width: int | None
    ) -> Setup:
        seed(config.values)
        values = config.instantiated()
        whole = data or build_data(config.recipe, values)
        data = whole.capped(**caps)
        changes = {
            name: value
            for name, value in vars(data).items()
            if name in values.data and value is not getattr(whole, name)
        }
        task, data = assemble(config.recipe, values, self._new_model(width), data)
        if not task.model.training:
            task.train()  # as it is fitted, which its finite kernels must follow too
        return Setup(config, task, hooked(data, task), changes if self.data is None else None)

    def _new_model(self, width: int | None) -> nn.Module | None:
        if (model := self.model) is None:
            return None
        if not isinstance(model, nn.Module):
            model = model(width) if width else model()
        if not isinstance(model, nn.Module):
            raise OptionError(f"The function must give a torch.nn.Module, not {type(model)}")
        # A function may share layers between its calls. The Trainer chooses the device.
        return copy.deepcopy(model).cpu()
