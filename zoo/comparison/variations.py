"""A variation is a recipe with some keys changed. `--vary` and each of its cases list those."""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from torch import nn

from zoo.comparison.options import MOST_SEEDS, OptionError, Options
from zoo.data.base import DataModule
from zoo.recipes import Recipe
from zoo.runtime.documents import Keywords
from zoo.training.schema import class_of

Model = nn.Module | Callable[..., nn.Module]
"""In place of the recipe's: a module, or a function that builds one."""
Changes = Keywords
"""Values by dotted key."""

SEED, WIDTH, SUBSET = "seed_everything", "model.width", "data.train_subset"
_OF_ANY_DATA = "seed", "test_folds", "test_fold", "train_subset", "max_train_samples"
"""A class of the user's may lack these, but the datamodule that serves its samples has them."""
_FEWEST_SAMPLES = 4


@dataclass(frozen=True)
class Subject:
    """What is compared: a recipe, and any model or data from Python that stands in for its own."""

    recipe: Recipe
    model: Model | None = None
    data: DataModule | None = None
    arguments: Keywords = field(default_factory=dict)
    """For the function that builds the model."""
    attributes: Keywords = field(default_factory=dict)
    """Of the datamodule, where the recipe has no keys for them."""

    @property
    def has_objects(self) -> bool:
        return self.model is not None or self.data is not None

    def varied(self, changes: Changes) -> Self:
        """Return it with other values. The model and the data that it was given stay unchanged."""
        changes = copy.deepcopy(changes)  # the parser changes lists in place

        def taken(section: str, names: Sequence[str] | None = None) -> Keywords:
            own = {k.partition(".")[2]: k for k in changes if k.partition(".")[0] == section}
            return {n: changes.pop(key) for n, key in own.items() if names is None or n in names}

        arguments = {} if self.model is None else taken("model")
        attributes = {} if self.data is None else taken("data")
        if not all(self._takes(name) for name in _OF_ANY_DATA if f"data.{name}" in changes):
            attributes = taken("data", _OF_ANY_DATA)
        return replace(
            self,
            recipe=self.recipe.overridden(changes),
            arguments=self.arguments | arguments,
            attributes=self.attributes | attributes,
        )

    def new_model(self) -> nn.Module | None:
        """Return a model to train, unless it is the recipe's to build."""
        if (model := self.model) is None:
            return None
        if not isinstance(model, nn.Module):
            model = self._called(model)
        elif self.arguments:
            raise OptionError(ONE_MODULE)
        if not isinstance(model, nn.Module):
            raise OptionError(f"The function must give a torch.nn.Module, not {type(model)}")
        # A function may share layers between its calls. The Trainer chooses the device.
        return copy.deepcopy(model).cpu()

    def with_attributes(self, data: DataModule) -> DataModule:
        if unknown := [name for name in self.attributes if name not in vars(data)]:
            raise OptionError(f"{type(data).__name__} has no setting {unknown[0]!r} to vary")
        if self.attributes:
            vars(data := data.capped()).update(self.attributes)
        return data

    def _called(self, function: Callable[..., nn.Module]) -> nn.Module:
        named, signature = dict(self.arguments), inspect.signature(function)
        is_unnamed = "width" in named and "width" not in signature.parameters
        first = [named.pop("width")] if is_unnamed else []
        try:
            signature.bind(*first, **named)
        except TypeError as error:
            given = " and ".join(self.arguments) or "no argument, without widths"
            raise OptionError(f"The function is called with {given}: {error}") from None
        return function(*first, **named)

    def _takes(self, name: str) -> bool:
        """Whether the class of the recipe's data has this argument of `DataModule`."""
        if (cls := class_of(self.recipe, "data")) is None:
            return True  # it may be among the changes
        known = inspect.signature(cls).parameters
        passes_on = any(one.kind is one.VAR_KEYWORD for one in known.values())
        return name in known or (passes_on and issubclass(cls, DataModule))


ONE_MODULE = (
    "A module has one width and one draw of weights. To vary the model or its seed, give a "
    "function that builds it: zoo.compare(lambda width: Net(width), ...)."
)


def grid(values: Mapping[str, Sequence[object]]) -> list[Changes]:
    """Return each combination of the keys' values. The last key changes fastest."""
    return [dict(zip(values, one, strict=True)) for one in itertools.product(*values.values())]


def seeds_from(first: int, count: int) -> list[int]:
    return [first, *range(first + 1, first + count)]


def subsets_of(total: int, shares: Sequence[int]) -> list[int]:
    """Return the number of samples in one part of so many, for each share that has a few."""
    return [total // share for share in shares if total // share >= _FEWEST_SAMPLES]


def splits_of(data: DataModule, options: Options, seed: int | bool) -> list[Changes]:
    """Return each split's `data.seed`, fold and seed. Without folds, the first changes nothing.

    Raises:
        OptionError: The data has no such splits.
    """
    folds, origin = options.folds or data.test_folds, data.test_origin
    if origin == "fixed":
        raise OptionError(
            "--splits and --folds draw test sets, and this data has one of its own. Give all "
            "the samples as one set, or pass --seeds N for the noise of training."
        )
    if origin == "generated" and folds:
        raise OptionError("Generated data has no folds. --splits N draws it anew N times.")
    if origin == "latest" and options.splits > (folds := folds or options.splits):
        raise OptionError("Folds in time order cannot be repeated. Leave --splits out.")
    values = {"data.seed": seeds_from(data.seed, -(-options.splits // (folds or 1)))}
    if folds:
        values |= {"data.test_folds": [folds], "data.test_fold": list(range(folds))}
    # Each has seeds of its own, so that the splits' spread covers the noise of training. They do
    # not depend on `--seeds`, since a study gives each seed a run.
    return [
        changes | {SEED: seed if seed is False else seed + index * MOST_SEEDS}
        for index, changes in enumerate(grid(values)[: options.splits])
    ]
