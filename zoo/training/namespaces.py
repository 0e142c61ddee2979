"""Lets a recipe's Trainer take callbacks and loggers of `lightning.pytorch`."""

import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from zoo.data.namespaces import MEND, is_foreign, native, our_name
from zoo.internals.parsers import set_argument_type
from zoo.internals.pytree import tree_leaves, tree_map, tree_map_only
from zoo.recipes import Recipe
from zoo.runtime.documents import Document
from zoo.training.schema import forget_parsers
from zoo.training.trust import imported

_CONVERTED = "callbacks", "logger"


def admitted(config: Document, recipe: Recipe, parser: ArgumentParser) -> Document:
    """The config with our names for Lightning's own classes. The parser is told of a user's.

    It imports the classes that the recipe names, so the recipe must have been found harmless.
    """
    if not isinstance(config.get("trainer"), Mapping):
        return config
    trainer = {key: _renamed(value) for key, value in config["trainer"].items()}
    for key, value in trainer.items():
        for cls in filter(is_foreign, _classes(value, recipe)):
            if key.rstrip("+") not in _CONVERTED:
                raise ValueError(f"trainer.{key} is a {cls.__name__} of lightning.pytorch. {MEND}")
            _take_both(parser)
    return config | {"trainer": trainer}


def admitted_flag(flag: str, recipe: Recipe, parser: ArgumentParser) -> str:
    """Likewise for a flag such as `--trainer.callbacks+=NAME`."""
    name, _, text = flag.partition("=")
    if (key := name.removeprefix("--trainer.")) not in (f"{known}+" for known in _CONVERTED):
        return flag
    value = admitted({"trainer": {key: text}}, recipe, parser)["trainer"][key]
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def converted(values: Namespace) -> Namespace:
    """Instantiated values, whose callbacks and loggers our Trainer takes."""
    for key in _CONVERTED:
        values.trainer[key] = tree_map(native, values.trainer[key])
    return values


def _renamed(value: object) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # from the command line
        with suppress(yaml.YAMLError):
            value = yaml.safe_load(value)
    return tree_map_only(str, our_name, value)


def _classes(value: object, recipe: Recipe) -> Iterable[type]:
    for leaf in value if isinstance(value, list | tuple) else [value]:
        name = leaf.get("class_path") if isinstance(leaf, Mapping) else None
        if name is None and isinstance(leaf, str) and leaf.rpartition(".")[2][:1].isupper():
            name = leaf
        if not isinstance(name, str):
            yield from map(type, tree_leaves(leaf))
        elif "." in name:
            with suppress(ValueError):  # it is mere text, or the parser says what is wrong
                if isinstance(found := imported(name, recipe), type):
                    yield found


def _take_both(parser: ArgumentParser) -> None:
    forget_parsers()  # later recipes do not get this one
    theirs = sys.modules["lightning.pytorch"]
    callback, logger = Callback | theirs.Callback, Logger | theirs.loggers.Logger
    set_argument_type(parser, "trainer.callbacks", list[callback] | callback | None)  # type: ignore[valid-type]
    set_argument_type(parser, "trainer.logger", list[logger] | logger | bool | None)  # type: ignore[valid-type]
