"""What makes two commands the same run.

A run keeps the settings that it began with. A later command continues it if the user asks for the
same, whatever a shipped recipe, a shipped model or a default has become since. `fingerprint` tells
the same of data.
"""

import copy
import inspect
import json
import os
import re
import uuid
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from jsonargparse import Namespace

from zoo.recipes import (
    CLASS_SECTIONS,
    Recipe,
    dotted,
    load_recipe,
    merged,
    plain_key,
    shipped_recipes,
)
from zoo.runtime.documents import Document, Keywords, Settings
from zoo.saving import catalog
from zoo.training.assembly import FineTuning
from zoo.training.config import RunConfig
from zoo.training.data_sets import is_ours
from zoo.training.fingerprint import start_digest
from zoo.training.migration import was_default
from zoo.training.schema import class_of

SOLVER_KEYS = ("solver", "tolerance", "landmarks", "n_components")
"""Of the section `twin`. When one changes, the twin is solved again."""
_FREE = re.compile(
    r"(description|checkpoints|data\.(num_workers|download|cache_dir)"
    rf"|twin\.(store|{'|'.join(SOLVER_KEYS)})"
    r"|trainer\.(devices|num_nodes|logger|log_every_n_steps|default_root_dir|profiler"
    r"|enable_progress_bar|enable_model_summary))(\.|$)"
)
"""These may change when a run continues. A network's checkpoint knows its number of devices."""
CONTENT = "the content of "
"""How the settings of format 1 name the digest of a data file's start."""
_WEIGHTS = "the pretrained weights"
_FROM_SOURCE = ("model.", "task.target_mean")
"""The keys that a `pretrained` source fills in."""


class OtherRunError(FileExistsError):
    """A folder's run is not the one that the command asks for. The message says what differs."""


class Request:
    """One recipe as a command asks for it.

    Args:
        has_objects: Whether a model or data comes from Python. Nothing tells whether two such
            objects are the same, so that run is like no other.
        objects: A digest of their content, which does tell.
    """

    def __init__(
        self, config: RunConfig, has_objects: bool = False, objects: str | None = None
    ) -> None:
        self.recipe = recipe = config.recipe
        self._stage, self._config = config.stage, config.resolved({})
        self.values, self.digests = binding(self._config), _digests(recipe, has_objects, objects)
        flags = (flag.removeprefix("--").partition("=")[0].rstrip("+") for flag in config.flags)
        written = {*recipe.written(), *map(plain_key, flags)}
        shipped = recipe.name if recipe.name in shipped_recipes() else None
        self.origin: Document = {"recipe": shipped, "written": sorted(written - {"version"})}

    def adopt(self, saved: dict, origin: Document, folder: Path, is_named: bool) -> dict:
        """The settings with which a saved run goes on, in today's format.

        Format 1 has not recorded what the user wrote. If `--out` names such a run, each key that
        the user does not write now is taken for one that the shipped recipe has changed.

        Raises:
            OtherRunError: The user asks for something else.
        """
        before, digests = _values(saved), {k: v for k, v in saved.items() if _is_digest(k)}
        now, now_digests = dict(self.values), dict(self.digests)
        is_recorded = "written" in origin
        for key, value in now.items():
            if key.startswith("data.") and (start := f"{CONTENT}{before.get(key)}") in digests:
                if isinstance(value, str) and Path(value).is_file():
                    now_digests[start], before[key] = start_digest(Path(value)), value
            elif is_recorded and key in before and is_location(key, value, now.get("data.root")):
                before[key] = value  # the data's fingerprint decides
        kept = dict(self.digests)
        if is_replaced := self._is_source_replaced(saved) and any(folder.rglob("*.ckpt")):
            kept[_WEIGHTS] = now_digests[_WEIGHTS] = digests[_WEIGHTS]
        _require_same(digests, now_digests, [*digests, *now_digests])
        if before == now:
            return now | kept

        written = {*self.origin["written"], *origin.get("written", ())}
        is_strict = not self._is_same_recipe(origin) or not (is_recorded or is_named)
        asked = [key for key in before if key != "version" and (is_strict or _is_in(key, written))]
        if not is_recorded:
            asked += [key for key in ("model.class_path", "data.class_path") if key in before]
            defaults = {key for key in asked if was_default(key, before[key], now.get(key))}
            asked = [key for key in asked if key not in defaults or _is_in(key, written)]
        if self._stage and ("network" in now["predictors"] or not is_recorded):  # it has no twin
            asked = [key for key in asked if not key.startswith("twin.")]
        if is_replaced:
            asked = [k for k in asked if not k.startswith(_FROM_SOURCE) or _is_in(k, written)]
        # This spares most parsing. A migration may yet fill a null, or a class within a list.
        plain = [key for key in asked if key in now and not isinstance(before[key], list | None)]
        _require_same(before, now, plain)
        old = binding(RunConfig(self._recipe_of(before, folder), self._stage).resolved({}))
        added = [key for key in now if key not in before and _is_in(key, written)]
        _require_same(old, now, [*(k for k in asked if before[k] != now.get(k)), *added])
        if changes := differences(old, now):
            warnings.warn(
                f"The run in {folder} keeps the settings that it began with. For today's, choose "
                f"another --out: {changes}.",
                stacklevel=1,
            )
        return old | kept

    def continued(self, settings: Settings, folder: Path) -> Recipe | None:
        """The recipe of the settings that `adopt` gave, unless it is the one that was asked for."""
        values = _values(settings)
        recipe = None if values == self.values else self._recipe_of(values, folder)
        if isinstance(begun := recipe or self.recipe, FineTuning) and (
            self._is_source_replaced(settings)
        ):
            return replace(begun, start=None)
        return recipe

    def _is_source_replaced(self, saved: Settings) -> bool:
        """Whether the run began with other weights than are now shipped under the same name."""
        name = self.values.get("pretrained")
        is_shipped = name == saved.get("pretrained") and name in catalog.names()
        return is_shipped and saved.get(_WEIGHTS) not in (None, self.digests.get(_WEIGHTS))

    def _recipe_of(self, values: Settings, folder: Path) -> Recipe:
        free = {key: value for key, value in dotted(self._config) if _is_free(key)}
        if values.get("twin.exact", True) and "twin.solver" not in self.origin["written"]:
            free.pop("twin.solver", None)  # it began exact, whatever today's recipe names
        settings = merged(copy.deepcopy({**values, **free}))  # the parser changes lists in place
        recipe = replace(self.recipe, settings=settings, overrides={}, own_keys=tuple(values))
        return replace(recipe.reading(folder), is_saved=True)

    def _is_same_recipe(self, origin: Settings) -> bool:
        name = self.origin["recipe"]
        if "written" in origin or name is None:
            return origin.get("recipe", "") == name
        others = (load_recipe(other).config for other in shipped_recipes() if other != name)
        return all(config["description"] != origin.get("description") for config in others)


@dataclass
class Command:
    """A command's own options, and its recipes by the name of their subfolder, or "" for none."""

    options: Keywords
    requests: dict[str, Request]

    def record(self) -> Document:
        """What `run.json` keeps of a new run."""
        settings = dict(self.options)
        for name, request in self.requests.items():
            settings |= _prefixed(name, request.values | request.digests)
        return {"settings": settings, "origins": {k: r.origin for k, r in self.requests.items()}}

    def adopt(self, record: Settings, folder: Path, is_named: bool) -> Document:
        """The same for a run that this command continues. See `Request.adopt`."""
        saved, origins = record["settings"], dict(record["origins"])
        options = (
            "command",
            "recipes",
            "explain",
            "widths",
            "seeds",
            "iterations",
            "splits",
            "folds",
            "subsets",
        )
        _require_same(saved, self.options, options)
        settings = dict(self.options)
        for name, request in self.requests.items():
            own, origin = _own(saved, name), origins.get(name, {})
            if own.get("seed_everything") is True and request.values["seed_everything"] == seed_of(
                record["id"]
            ):  # as its config.yaml has it
                own["seed_everything"] = request.values["seed_everything"]
            try:
                adopted = request.adopt(own, origin, folder, is_named)
            except OtherRunError as error:
                raise OtherRunError(f"{name}: {error}" if name else error) from None
            adopted["seed_everything"] = _own(saved, name).get("seed_everything")
            settings |= _prefixed(name, adopted)
            if "written" not in origin:
                origins[name] = request.origin
        return {"settings": settings, "origins": origins}

    def continued(self, name: str, record: Settings, folder: Path) -> Recipe | None:
        return self.requests[name].continued(_own(record["settings"], name), folder)


def seed_of(run_id: str) -> int:
    """For a recipe that asks for a random one."""
    return int(run_id[:7], 16)


def binding(config: Settings) -> Document:
    """The values that may not change, by dotted key, as JSON gives them back."""
    values = {key: value for key, value in dotted(config) if not _is_free(key)}
    return json.loads(json.dumps(values, default=str))


def differences(before: Settings, now: Settings) -> str:
    """Empty if there are none."""
    changed = [key for key in {**before, **now} if _text(before, key) != _text(now, key)]
    named = [f"{key} was {_text(before, key)} and is {_text(now, key)}" for key in changed[:5]]
    return "; ".join(named) + (f"; and {len(changed) - 5} more" if changed[5:] else "")


def is_location(key: str, value: object, root: str | None) -> bool:
    """Whether a setting says where the data lies."""
    if not key.startswith("data.") or key == "data.root":
        return key == "data.root"
    if isinstance(value, list):
        return bool(value) and all(is_location(key, item, root) for item in value)
    places = (Path(folder, str(value)).expanduser() for folder in ("", root or ""))
    return isinstance(value, str) and bool(value) and any(map(os.path.exists, places))


def _require_same(before: Mapping, now: Mapping, keys: Iterable[str]) -> None:
    keys = list(keys)
    if changes := differences(*({key: side.get(key) for key in keys} for side in (before, now))):
        raise OtherRunError(changes)


def _text(settings: Settings, key: str) -> str:
    return json.dumps(settings.get(key), sort_keys=True, ensure_ascii=False)


def _is_free(key: str) -> bool:
    return bool(_FREE.match(key.removeprefix("twin.network.")))


def _is_digest(key: str) -> bool:
    return key.startswith(("the ", "an "))


def _is_in(key: str, written: set[str]) -> bool:
    """Whether the user has set a resolved key: itself, an item of it, or its section by a file."""
    plain, section = plain_key(key), key.partition(".")[0]
    has_items = not key.endswith("class_path") and any(w.startswith(f"{plain}.") for w in written)
    return plain in written or has_items or (section in written and section not in CLASS_SECTIONS)


def _values(settings: Settings) -> Document:
    return {k: v for k, v in settings.items() if not (_is_digest(k) or _is_free(k))}


def _prefixed(name: str, settings: Settings) -> Document:
    return {f"{name}: {key}" if name else key: value for key, value in settings.items()}


def _own(settings: Settings, name: str) -> Document:
    prefix = f"{name}: " if name else ""
    own = {k.removeprefix(prefix): value for k, value in settings.items() if k.startswith(prefix)}
    return {key: value for key, value in own.items() if key != "command"}


def _digests(recipe: Recipe, has_objects: bool, objects: str | None) -> Document:
    """Of what a config only names: the user's classes, and pretrained weights."""
    digests = {}
    for section in CLASS_SECTIONS:
        cls = class_of(recipe, section)
        if cls and not is_ours(cls):
            source = getattr(inspect.getmodule(cls), "__file__", None)
            digests[f"the code of {cls.__name__}"] = source and start_digest(Path(source))
    if isinstance(recipe, FineTuning):
        digests[_WEIGHTS] = recipe.digest
    if has_objects or not _is_plain(recipe.overrides):
        digests["an object from Python"] = (objects or uuid.uuid4().hex)[:8]
    return digests


def _is_plain(value: object) -> bool:
    if isinstance(value, Namespace):  # the parser converts a list's items in place
        value = vars(value)
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, str | int | float | os.PathLike | date)
