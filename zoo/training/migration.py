"""Gives a run of format 1 the defaults that it began with.

Format 1 had no keys for what these values choose. A recipe that a person has written is not
migrated, whatever its `version`: it gets today's defaults.
"""

import json
from typing import TypeVar, get_args

from jsonargparse import ArgumentParser

from zoo import tasks
from zoo.data.points.segmentation import SegmentationDataModule
from zoo.metric_specs import OUTLIERS
from zoo.recipes import Recipe, dotted
from zoo.runtime.documents import Document, Settings
from zoo.training.data_sets import is_ours
from zoo.training.schema import PredictorName, Twin, class_of

R = TypeVar("R", bound=Recipe)

_OLD_DEFAULTS: dict[str, dict[str, Document]] = {
    "data": {
        "DataModule": {"split": "random"},
        "Table": {"screen": False},
        "Tensors": {"as_is": True},
        "FunctionPairs": {"reader_version": 1},
        "LabelledScans": {"convert_units": False},
        "CloudFolder": {"convert_units": False, "seed_by_name": True},
        "ModelNet": {"seed_by_name": True},
    },
    "model": {"PCCNSegmentation": {"anchor": "corner", "radial": False}},
    "task": {"Task": {"link": None}, "Segmentation": {"mean_over": "all"}},
    "twin": {
        "Twin": {
            "fit_prior": False,
            "fit_intercept": False,
            "exact": True,
            "class_weights": False,
            "method": "exact",
        }
    },
}
"""By section, and by the name of a class of ours that the section's class is or derives from."""
_SAVED_DEFAULTS: dict[str, tuple] = {"task.schedule_interval": ("epoch",), "model.modes": (8, 12)}
"""What format 1 has saved for keys whose default has become None."""


def was_default(key: str, before: object, now: object) -> bool:
    """Whether a value of format 1 and today's are each the default of their time."""
    if key == "model.class_path":
        return (before, now) == ("PCCNFlow", "PCCNObjectFlow")  # of the recipe kitti/pccn-flow
    if key == "predictors":
        return before == ["network", "ntk", "nngp"] and now == list(get_args(PredictorName))
    return now is None and before in _SAVED_DEFAULTS.get(key, ())


def is_outdated(config: Settings) -> bool:
    """Whether a run of format 1 has saved it. Only a saved config spells out all of the Trainer."""
    trainer = config.get("trainer")
    return config.get("version") == 1 and isinstance(trainer, dict) and "barebones" in trainer


def with_old_defaults(recipe: R) -> R:
    """The recipe with the values of format 1, for the keys that the user has not written."""
    changes: Document = {}
    classes = {name: class_of(recipe, name) for name in ("data", "model", "task")} | {"twin": Twin}
    is_segmentation = issubclass(classes["data"] or object, SegmentationDataModule)
    if is_segmentation and not recipe.config["task"].get("class_path"):
        classes["task"] = tasks.Segmentation  # a task takes its own keys only once it is named
        changes["task.class_path"] = "Segmentation"
    for section, cls in classes.items():
        bases = {base.__name__ for base in (cls or object).__mro__ if is_ours(base)}
        for base, values in _OLD_DEFAULTS[section].items():
            if base in bases:
                taken = ArgumentParser().add_class_arguments(cls, section, fail_untyped=False)
                free = set(taken).difference(recipe.written())
                changes |= {k: v for k, v in dotted({section: values}) if k in free}
    for key, value in dotted({"trainer": recipe.config.get("trainer", {})}):
        if (
            'outliers"' in (text := json.dumps(value, default=str))
            and classes["task"] is tasks.Flow
        ):
            changes[key] = json.loads(text.replace('_outliers"', f'_{OUTLIERS}"'))  # a monitor
    return recipe.overridden(changes)
