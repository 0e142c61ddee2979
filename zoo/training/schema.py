"""The keys that a recipe takes, as a parser that checks and converts their values."""

import difflib
import inspect
import pydoc
import re
import textwrap
import warnings
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import yaml
from jsonargparse import ArgumentError, Namespace
from jsonargparse.typing import NonNegativeFloat, PositiveInt
from pytorch_lightning import LightningDataModule, Trainer
from pytorch_lightning.cli import LightningArgumentParser
from torch import nn, optim

from zoo import models, tasks
from zoo.data.namespaces import native_class
from zoo.errors import suggest
from zoo.recipes import VERSION, Recipe, dotted
from zoo.tasks.task import Task
from zoo.training.data_sets import data_sets
from zoo.training.linking import LINKED, TASK_LINKED
from zoo.training.migration import is_outdated, with_old_defaults
from zoo.training.namespaces import admitted, converted
from zoo.training.trust import imported, require_harmless
from zoo.training.twin_options import Twin

Predictor = Literal["network", "ntk", "nngp"]

_BASES = {
    "model": (nn.Module, models),
    "data": (LightningDataModule, None),
    "task": (Task, tasks),
}
_FROM_DATA = {"model": LINKED, "task": TASK_LINKED}
_PARSER_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value type|.*<class '(NoneType|list)'>$"
)


@dataclass
class Checkpoints:
    """When training saves, besides on a signal and at its end.

    Args:
        every_seconds: Save once so much time has passed since the last save.
        every_steps: Also save at each multiple of this many optimiser steps.
    """

    every_seconds: NonNegativeFloat = 60.0
    every_steps: PositiveInt | None = None


def class_of(recipe: Recipe, section: str) -> Any:
    """The class that a section names: one of ours, or any by its import path."""
    base, home = _BASES[section]
    name = recipe.config.get(section, {}).get("class_path")
    if name is None:
        return Task if section == "task" else None
    if not isinstance(name, str):
        raise ValueError(
            f"{section} takes a class's name, such as 'my_file.MyClass', not the object itself"
        )
    found = imported(name, recipe) if "." in name else _ours(name, section, home or data_sets())
    if not (isinstance(found, type) and issubclass(native_class(found), base)):
        raise ValueError(f"{section}.class_path must name a subclass of {base.__name__}: {name!r}")
    return found


def _ours(name: str, section: str, home: ModuleType) -> Any:
    ours = {key.lower(): getattr(home, key) for key in home.__all__ if key[0].isupper()}
    if (found := ours.get(name.lower().replace("-", ""))) is None:
        hint = suggest(name, [value.__name__ for value in ours.values()])
        raise ValueError(f"There is no {section} {name!r}. {hint} Name your own as module.Class.")
    return found


def migrated(recipe: Recipe) -> Recipe:
    """The recipe in today's format. One that a run has saved keeps the defaults of its time."""
    if is_outdated(recipe.config):
        recipe = with_old_defaults(recipe, class_of)
    return recipe.overridden({"version": VERSION})


def add_recipe_arguments(parser: LightningArgumentParser, recipe: Recipe) -> None:
    parser.add_argument("--version", type=int, default=VERSION, help="The recipe's format.")
    parser.add_argument("--description", type=str, default="", help="Shown by `zoo list`.")
    parser.add_argument(
        "--predictors",
        type=list[Predictor],
        default=["network", "ntk", "nngp"],
        help="What `zoo compare` runs.",
    )
    parser.add_argument(
        "--pretrained",
        type=str | None,
        default=None,
        help="Fine-tune from this source of zoo.load, whose architecture the network takes.",
    )
    parser.add_argument(
        "--freeze_body",
        type=bool,
        default=False,
        help="With pretrained: train only the head, and a first layer that has changed.",
    )
    for section in _BASES:
        parser.add_argument(f"--{section}.class_path", type=str | None, help="The class.")
        if (cls := class_of(recipe, section)) is not None:
            linked = set(_FROM_DATA.get(section, ())) - set(recipe.config[section])
            skip = linked | {"model"} if section == "task" else linked
            parser.add_class_arguments(
                cls, section, skip=skip, instantiate=False, fail_untyped=False
            )
    parser.add_class_arguments(Twin, "twin", instantiate=False)
    parser.add_class_arguments(Checkpoints, "checkpoints", instantiate=False)
    parser.add_lightning_class_args(Trainer, "trainer")


def require_known_keys(parser: LightningArgumentParser, keys: list[str]) -> None:
    known = [action.dest for action in parser._actions if action.option_strings]
    groups = {key.partition(".")[0] for key in known if "." in key}
    leaves = [key for key in known if key not in groups]
    for key in keys:
        path = key.rstrip("+")
        if path not in groups and not any(f"{path}.".startswith(f"{leaf}.") for leaf in leaves):
            near = [leaf for leaf in leaves if leaf.rpartition(".")[2] == path.rpartition(".")[2]]
            section = [leaf for leaf in leaves if leaf.startswith(path.partition(".")[0] + ".")]
            hint = suggest(near[0] if near else path, near or section or leaves)
            raise ValueError(f"There is no key {key!r}. {hint}")


class Settings:
    """A recipe whose keys and values have been checked."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe = migrated(recipe)
        config = recipe.config
        self.parser = LightningArgumentParser(exit_on_error=False)
        self.parser.add_argument("--seed_everything", type=int | bool)
        add_recipe_arguments(self.parser, recipe)
        for key in ("ckpt_path", "weights_only", "optimizer", "lr_scheduler", "verbose"):
            if config.get(key) is None or key in (
                "verbose",
                "weights_only",
            ):  # `zoo fit` saves them
                config.pop(key, None)
        require_known_keys(self.parser, [key for key, _ in dotted(config)])
        require_harmless(recipe, self.parser)
        try:
            self.values = self.parser.parse_object(admitted(config, recipe, self.parser))
        except ArgumentError as error:
            raise ValueError(_mistyped_argument(config) or brief(error)) from None

    def instantiated(self) -> Namespace:
        """The values, with a new object for each class that is an argument."""
        return converted(self.parser.instantiate(self.values))

    def resolved(self, data_changes: dict[str, Any] | None) -> dict[str, Any]:
        """Every value, as a recipe that repeats the run, with changes to the data such as caps.

        With None it names no data. An object that was given from Python is saved as its name.
        """
        values = self.values.clone()
        values.twin.network = self.recipe.twin_changes() or None
        if data_changes is None:
            values.pop("data")
        else:
            values.data.update(Namespace(data_changes))
        return as_plain(self.parser, values)


def as_plain(parser: LightningArgumentParser, values: Namespace) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        # False keeps the nulls. That argument's name differs between the parser's versions.
        return yaml.safe_load(parser.dump(values, "yaml", False, skip_validation=True))


def brief(error: Exception) -> str:
    """The parser explains why a value fits no member of a union. Only the reasons are kept."""
    lines = (line.strip(" -") for line in str(error).splitlines())
    reasons = dict.fromkeys(line for line in lines if not _PARSER_NOISE.match(line))
    text = re.sub(r"(Given|Got) value: Namespace.*", "", " ".join(reasons))
    return textwrap.shorten(re.sub(r"<class '([\w.]+)'>", r"\1", text), 300)


def _mistyped_argument(config: dict[str, Any]) -> str:
    """Of a class within a section, such as the optimiser, whose keys the parser does not list."""
    settings = dict(dotted(config))
    for key in settings:
        owner, _, name = key.rpartition(".init_args.")
        path = str(settings.get(f"{owner}.class_path"))
        cls: Any = pydoc.locate(path) if "." in path else getattr(optim, path, None)
        arguments = inspect.signature(cls).parameters if isinstance(cls, type) else {}
        if name not in arguments and difflib.get_close_matches(name, arguments):
            hint = suggest(f"{owner}.{name}", [f"{owner}.{known}" for known in arguments])
            return f"{cls.__name__} has no argument {name!r}. {hint}"
    return ""
