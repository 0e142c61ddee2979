"""Packs the shipped models, scores them again, and writes their cards into the manual.

    python scripts/pretrained.py pack FOLDER...   from folders of `zoo compare RECIPE`
    python scripts/pretrained.py check [NAME...]  each score against its card, from the shipped file
    python scripts/pretrained.py cards            docs/cards.md

The first two read the data, from $ZOO_DATA.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import torch

import zoo
from datamodules import DataModule
from zoo.recipes import load_recipe
from zoo.saving import cards, catalog
from zoo.saving.values import plain
from zoo.serving.trained import TrainedModel
from zoo.training.assembly import build_data
from zoo.training.config import RunConfig

PAGE = Path(__file__).parents[1] / "docs/cards.md"
INTRODUCTION = """\
# Model cards

<!-- Written by `python scripts/pretrained.py cards`, from the files in zoo/saving/shipped. -->

`zoo list` prints this table, and `zoo list NAME` a card. Each score is from one run of
`zoo compare NAME`, on the test set, and ± is its standard error over the test samples.
Compare a twin with its *matched* network, which has the twin's architecture and samples. The cards'
twins have no intercept: `--twin.fit_intercept false` repeats them.
[Pretrained models](pretrained.md) tells how to load them."""


def pack(folder: Path) -> None:
    results = json.loads((folder / "results.json").read_bytes())
    if not json.loads((folder / "run.json").read_bytes())["finished"]:
        raise SystemExit(f"The comparison in {folder} has not finished")
    for name in dict.fromkeys(row["recipe"] for row in results["rows"]):
        rows = [row for row in results["rows"] if row["recipe"] == name]
        run = folder / name.replace("/", "-") / "network"
        recipe = load_recipe(run / "config.yaml")
        task, data = zoo.from_recipe(run / "config.yaml")
        trained = TrainedModel.of(zoo.load(run, model=task).task, data)
        trained.card = {
            "recipe": name,
            "seed": rows[0]["seed"],
            "packages": results["packages"],
            "rows": rows,
            "notes": [note["note"] for note in results["notes"] if note["recipe"] == name],
            "twin_changes": recipe.twin_changes(),
            "twin_points": recipe.config["twin"]["max_points"],
        }
        trained.save(file := catalog.file_of(name))
        print(f"{name}: {file.stat().st_size / 1e6:.2f} MB", flush=True)


def data_of(name: str) -> DataModule:
    settings = RunConfig(load_recipe(name))
    return build_data(settings.recipe, settings.instantiated())


def rescored(trained: TrainedModel, data: DataModule) -> dict[str, float]:
    """On each test set, by the task's own metric."""
    task, scores = trained.task, {}
    view = trained.model.view
    data.serve(view, trained.model.transform if view == "points" else None)
    for split, samples in data.splits.tests.items():
        metric = task.new_metric()
        for batch in data.loader(samples):
            task.update_metric(metric, trained.outputs(batch).mean, batch)
        scores[split] = float(metric.compute()[task.metric])
    return scores


def agrees(score: float, on_card: float) -> bool:
    """Another processor rounds otherwise, which may turn a few labels, or move an error of 1e-6."""
    return math.isclose(score, on_card, rel_tol=2e-3, abs_tol=2e-7)


def is_same(ours: object, theirs: object) -> bool:
    """For plain values, up to rounding."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    if isinstance(ours, torch.Tensor | float) and type(ours) is type(theirs):
        ours, theirs = (torch.as_tensor(side, dtype=torch.float64) for side in (ours, theirs))
        return ours.shape == theirs.shape and ours.allclose(theirs, 1e-4, 1e-6, equal_nan=True)
    return type(ours) is type(theirs) and ours == theirs


def faults(name: str) -> list[str]:
    """Where the shipped file differs from its card, or from what its datamodule prepares."""
    start, trained, data = time.process_time(), zoo.load(name), data_of(name)
    scores, row, found = rescored(trained, data), trained.card["rows"][0], []
    for split in cards.test_sets(row):
        print(f"{name} {split}: {scores[split]:.8g}, and {row[split]:.8g} on its card")
        if not agrees(scores[split], row[split]):
            found.append(f"{name} scores {scores[split]} on {split}, and not {row[split]}")
    if not is_same(plain(trained.preparation.state()), plain(data.preparation().state())):
        found.append(f"{name} prepares raw input otherwise than its datamodule")
    print(f"{name} took {time.process_time() - start:.1f} s of CPU time", flush=True)
    return found


def page() -> str:
    every = {name: catalog.card(name) for name in catalog.names()}
    texts = [cards.text(name, card, level=2) for name, card in every.items()]
    return "\n\n".join([INTRODUCTION, cards.overview(every), *texts]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["pack", "check", "cards"])
    parser.add_argument("items", nargs="*", metavar="FOLDER|NAME")
    options = parser.parse_args()
    if options.command == "check":
        found = [fault for name in options.items or catalog.names() for fault in faults(name)]
        sys.exit("\n".join(found) or 0)
    for folder in options.items:
        pack(Path(folder))
    PAGE.write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
