"""A recipe and its overrides, checked and converted once, for every command."""

import copy
import difflib
import inspect
import json
import pydoc
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, Self

import yaml
from jsonargparse import ArgumentError, Namespace
from pytorch_lightning.cli import LightningArgumentParser
from torch import optim

from zoo.errors import suggest
from zoo.internals.parsers import argument_types
from zoo.recipes import FORMAT, STAGE_KEYS, Recipe, dotted
from zoo.runtime.documents import Document, Keywords
from zoo.training.migration import is_outdated, with_old_defaults
from zoo.training.namespaces import admitted, admitted_flag, converted
from zoo.training.schema import parser_for
from zoo.training.trust import require_harmless

_PARSER_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value type|.*<class '(NoneType|list)'>$"
)


class RunConfig:
    """The values of a recipe, with its overrides and the defaults of the classes that it names.

    Making one imports those classes, as far as `trust` allows, and builds none of them.

    Args:
        recipe: The recipe, with the user's overrides in it.
        stage: "fit", "validate" or "test", which also take the keys of that method of the Trainer,
            an `optimizer` and an `lr_scheduler`. A comparison has none.
        flags: The words of a stage's command line that a recipe cannot hold, such as
            `--trainer.callbacks+=Timer` or `--print_config`.

    Attributes:
        recipe: The same, in today's format. One that a run has saved keeps its time's defaults.
        values: The checked values, in which a class that is an argument is still a name.

    Raises:
        ValueError: A key is unknown, a value has the wrong type, or a class is not to be trusted.
    """

    def __init__(self, recipe: Recipe, stage: str | None = None, flags: Sequence[str] = ()) -> None:
        if is_outdated(recipe.config):
            recipe = with_old_defaults(recipe)
        self.recipe = recipe = recipe.overridden({"version": FORMAT.version})
        self.stage, self.flags = stage, flags
        self._parser = parser = parser_for(recipe, stage, shared=not flags)
        config = recipe.config
        for key in STAGE_KEYS:  # a stage's saved config has them, and is a recipe for any command
            if config.get(key) is None or key in ("verbose", "weights_only"):
                config.pop(key, None)
        if isinstance(names := config.get("predictors"), str):  # as in --predictors ntk,nngp
            config["predictors"] = re.findall(r"[^\s,\[\]]+", names)
        _require_known_keys(parser, [key for key, _ in dotted(config)])
        require_harmless(recipe, parser)
        try:
            self.values = self._parse(admitted(config, recipe, parser))
        except ArgumentError as error:
            raise ValueError(_mistyped_argument(config) or _brief(error)) from None

    def seeded(self, seed: int) -> Self:
        """Return a copy that has this seed, if the recipe asks for a random one."""
        other = copy.copy(self)
        other.values = self.values.clone()
        if self.values.seed_everything is True:
            other.values.seed_everything = seed
        return other

    def instantiated(self) -> Namespace:
        """Return the values, with a new object for each class that is an argument."""
        return converted(self._parser.instantiate(self.values))

    def resolved(self, data_changes: Document | None) -> Document:
        """Return every value, as a recipe that repeats the run.

        An object that was given from Python is saved as its name.

        Args:
            data_changes: Arguments of the data that have changed, such as the twin's caps. With
                None the recipe names no data.
        """
        values = self.values.clone()
        if self.stage is None:
            values.twin.network = self.recipe.twin_changes() or None
        if data_changes is None:
            values.pop("data")
        else:
            values.data.update(Namespace(data_changes))
        with warnings.catch_warnings(action="ignore"):
            # False keeps the nulls. That argument's name differs between the parser's versions.
            return yaml.safe_load(self._parser.dump(values, "yaml", False, skip_validation=True))

    def _parse(self, config: Document) -> Namespace:
        if self.stage is None:
            return self._parser.parse_object(config)  # which takes objects from Python too
        flags = [admitted_flag(flag, self.recipe, self._parser) for flag in self.flags]
        # YAML reads a date, as in a file's name, into an object.
        values = self._parser.parse_args([f"--config={json.dumps(config, default=str)}", *flags])
        values.weights_only = True
        return values


def _require_known_keys(parser: LightningArgumentParser, keys: list[str]) -> None:
    known = argument_types(parser)
    groups = {key.partition(".")[0] for key in known if "." in key}
    leaves = [key for key in known if key not in groups]
    for key in keys:
        path = key.rstrip("+")
        if path not in groups and not any(f"{path}.".startswith(f"{leaf}.") for leaf in leaves):
            near = [leaf for leaf in leaves if leaf.rpartition(".")[2] == path.rpartition(".")[2]]
            section = [leaf for leaf in leaves if leaf.startswith(path.partition(".")[0] + ".")]
            hint = suggest(near[0] if near else path, near or section or leaves)
            raise ValueError(f"There is no key {key!r}. {hint}")


def _brief(error: Exception) -> str:
    """The parser explains why a value fits no member of a union. Only the reasons are kept."""
    lines = (line.strip(" -") for line in str(error).splitlines())
    reasons = dict.fromkeys(line for line in lines if not _PARSER_NOISE.match(line))
    text = re.sub(r"(Given|Got) value: Namespace.*", "", " ".join(reasons))
    return textwrap.shorten(re.sub(r"<class '([\w.]+)'>", r"\1", text), 300)


def _mistyped_argument(config: Keywords) -> str:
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
