"""What makes two commands the same run."""

import hashlib
import inspect
import json
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from zoo.recipes import CLASS_SECTIONS, Recipe, dotted
from zoo.training.assembly import FineTuning
from zoo.training.schema import class_of

_FREE = re.compile(
    r"(description|checkpoints|data\.(num_workers|download|cache_dir)"
    r"|twin\.(store|solver|tolerance)"
    r"|trainer\.(devices|num_nodes|logger|log_every_n_steps|default_root_dir|profiler"
    r"|enable_progress_bar|enable_model_summary))(\.|$)"
)
"""These may change when a run continues. A network's checkpoint knows its number of devices."""
_HASHED_BYTES = 2**24


def binding(config: Mapping[str, Any]) -> dict[str, Any]:
    """The values that may not change, by dotted key."""
    return {k: v for k, v in dotted(config) if not _FREE.match(k.removeprefix("twin.network."))}


def identity(recipe: Recipe, config: Mapping[str, Any], has_objects: bool = False) -> dict:
    """The resolved config by dotted key, with digests of the user's classes and data files.

    Nothing tells whether two objects from Python are the same, so such a run is like no other.
    """
    settings = binding(config)
    if config.get("twin", {}).get("solver") == "nystrom":  # the others give the same result
        settings["twin.solver"] = "nystrom"
    for key, value in list(settings.items()):
        if key.startswith("data.") and isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113
            settings[f"the content of {value}"] = _digest(Path(value))
    for section in CLASS_SECTIONS:
        cls = class_of(recipe, section)
        if cls and cls.__module__.partition(".")[0] not in ("zoo", "datamodules"):
            source = getattr(inspect.getmodule(cls), "__file__", None)
            settings[f"the code of {cls.__name__}"] = source and _digest(Path(source))
    if isinstance(recipe, FineTuning):
        settings["the pretrained weights"] = recipe.digest
    if has_objects or not _is_plain(recipe.overrides):
        settings["an object from Python"] = uuid.uuid4().hex[:8]
    return json.loads(json.dumps(settings, default=str))


def _is_plain(value: Any) -> bool:
    if isinstance(value, Namespace):  # the parser converts a list's items in place
        value = vars(value)
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, str | int | float | os.PathLike)


def _digest(file: Path) -> str:
    """Of its size and its beginning, since data may be many gigabytes."""
    with file.open("rb") as stream:
        content = stream.read(_HASHED_BYTES) + str(file.stat().st_size).encode()
    return hashlib.sha256(content).hexdigest()[:12]
