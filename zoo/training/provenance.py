"""What a checkpoint was trained on, held against the data that a command gives it."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning import Callback, LightningModule, Trainer

from zoo.data.base import DataModule
from zoo.data.preparation import DataSpec
from zoo.recipes import Recipe, load_recipe, run_folders_of
from zoo.runtime.documents import Settings, State
from zoo.saving.checkpoint import load_state
from zoo.saving.spec import ModelSpec
from zoo.training.assembly import FineTuning, build_data
from zoo.training.config import RunConfig
from zoo.training.fingerprint import (
    Fingerprint,
    changes,
    fingerprint,
    has_same_samples,
    scores_training_rows,
    start_digest,
)
from zoo.training.identity import binding, differences, is_location
from zoo.training.run_folder import read_record
from zoo.training.schema import class_of

_KEY = "data_fingerprint"
_SPLIT_KEYS = {
    *("data.seed", "data.split", "data.test_fraction", "data.reader_version"),
    *("data.target", "data.header", "data.drop_incomplete"),
}
"""Those that decide which samples of the same files are tested."""
_DRAWING_KEYS = "data.seed", "data.test_fraction", "data.val_fraction"
_VALIDATION_KEYS = {"data.val_fraction", "data.val_sequences"}


class KeepsFingerprint(Callback):
    """Puts the data's fingerprint into every checkpoint."""

    def __init__(self, fingerprint: Fingerprint | None) -> None:
        self.fingerprint = fingerprint

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: State
    ) -> None:
        checkpoint[_KEY] = self.fingerprint


def require_same_data(
    file: Path,
    checkpoint: Mapping[str, Any],
    config: Settings,
    now: Fingerprint,
    stage: str,
    is_meant: bool,
) -> None:
    """Refuse data that has changed unasked, or is split anew: its training samples would be scored.

    Other changes are the user's choice, and get a warning. `is_meant` makes that of them all.
    """
    is_fit = stage == "fit"
    sections = ("model", "data", "task", "trainer", "optimizer")[: None if is_fit else 2]
    old, new = (
        binding({name: recipe.get(name) for name in sections})
        for recipe in (checkpoint.get("recipe") or config, config)
    )
    # A key that only one side has is an argument of another class or release.
    changed = {key for key in old if key in new and old[key] != new[key]}
    split_keys = changed & (_SPLIT_KEYS | (set() if stage == "test" else _VALIDATION_KEYS))
    data_keys = {key for key in changed if key.startswith("data.")} - {"data.batch_size"}
    is_named = "data.class_path" in changed or any(
        is_location(key, new[key], new.get("data.root")) for key in changed
    )
    if before := checkpoint.get(_KEY):
        scored = [n for n in now["splits"] if is_fit or (n == "val") == (stage == "validate")]
        found = changes(before, now, [name for name in scored if name != "train"])
        is_same_source = before["files"] == now["files"]
        if is_same_source and data_keys <= {"data.max_test_samples"}:
            is_same_source = not changes(before, now, ["train"])  # its files may be unknown
    else:
        found = _changed_start(file, old, new)
        is_same_source = not (found or is_named)

    fault = ""
    if before and before["classes"] != now["classes"]:
        fault = "it has other classes"
    elif is_same_source and split_keys and not now["is_generated"] and (found or not before):
        fault = _described(split_keys, old, new)
    elif before and scores_training_rows(before, now, "test" if stage == "test" else "val"):
        fault = "it holds rows of that table, and is split in another way"
    elif not is_named and not (is_same_source and data_keys):
        fault = found
    if fault and not is_meant:
        raise ValueError(
            f"The data is not what {file} was trained with: {fault}. Its training samples may now "
            "be scored. Undo that, or pass --other_data if you mean it."
        )
    is_prepared = (spec := ModelSpec.in_checkpoint(checkpoint)) and spec.data.preparation_state
    if before and not (is_fit or is_meant or is_prepared or has_same_samples(before, now, "train")):
        raise ValueError(
            f"This data has other training samples than {file}, which does not tell how its own "
            "were prepared. Any statistics would be this data's, and so not the model's. "
            "If it takes none from its training samples, pass --other_data."
        )
    said = "; ".join(
        filter(None, [_described(changed, old, new), found and f"the data differs: {found}"])
    )
    if said:
        kept = " The optimiser keeps the checkpoint's settings." if is_fit else ""
        warnings.warn(f"Since {file} was saved: {said}.{kept}", stacklevel=1)


def require_unseen(
    recipe: Recipe,
    values: Namespace,
    config: Settings,
    data: DataModule,
    trained_on: DataSpec | None,
    stage: str,
    is_meant: bool,
) -> None:
    """Do the same for a `pretrained` source that is scored without training.

    A model file has no fingerprint. It is taken to have been split as by the recipe on its card, or
    else by this recipe without the command's keys.
    """
    if not isinstance(recipe, FineTuning):
        return
    if recipe.checkpoint and "recipe" in (saved := load_state(recipe.checkpoint)):
        now = fingerprint(data.as_trained(trained_on), config["data"])
        require_same_data(recipe.checkpoint, saved, config, now, stage, is_meant)
        return
    kept = {key: value for key, value in recipe.overrides.items() if key not in _DRAWING_KEYS}
    own = load_recipe(recipe.trained_by) if recipe.trained_by else replace(recipe, overrides=kept)
    if is_meant or class_of(own, "data") is not class_of(recipe, "data"):
        return
    old, new = RunConfig(own).values, values.clone()
    if not (keys := [key for key in _DRAWING_KEYS if old.get(key) != values.get(key)]):
        return
    for key in keys:
        new[key] = old[key]
    (unchanged := build_data(recipe, new)).serve(data.view, data.model_transform)
    before, now = (fingerprint(d.as_trained(trained_on), config["data"]) for d in (unchanged, data))
    scored = [name for name in now["splits"] if name != "train"]
    scored = [name for name in scored if (name == "val") == (stage == "validate")]
    if not now["is_generated"] and changes(before, now, scored):
        raise ValueError(
            f"{' and '.join(keys)} would score other samples than the recipe holds out, and "
            f"{values.pretrained} may have been trained on them. Undo that, or pass --other_data "
            "if it was not."
        )


def _described(keys: set[str], old: Settings, new: Settings) -> str:
    return differences(*({key: side[key] for key in sorted(keys)} for side in (old, new)))


def _changed_start(file: Path, old: Settings, new: Settings) -> str:
    """A checkpoint of format 1 has no fingerprint, but its run knows how each named file began."""
    for folder in run_folders_of(file):
        record = read_record(folder) if (folder / "run.json").is_file() else {}
        for key, path in old.items():
            known, given = record.get("file_starts", {}).get(str(path)), Path(str(new.get(key)))
            if known and given.is_file() and start_digest(given) != known:
                return "its files have another content"
    return ""
