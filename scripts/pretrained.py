"""Packs the shipped models, scores them again, and writes their cards into the manual.

    python scripts/pretrained.py pack FOLDER...   from folders of `zoo compare RECIPE`
        --twin KIND                               ship that twin, as RECIPE-KIND, and no network
        --half                                    store the network's matrices as float16
    python scripts/pretrained.py check [NAME...]  each score against its card, from the shipped file
    python scripts/pretrained.py cards            docs/cards.md

The first two read the data, from $ZOO_DATA. `check` fails if a score differs from its card by more
than 0.2%, or if a model's preparation is not its datamodule's. A card's prose is in
zoo/saving/shipped/cards.yaml: after changing it, run `cards`.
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
from zoo.saving import cards, catalog, format
from zoo.saving.values import plain
from zoo.serving.trained import TrainedModel
from zoo.training.assembly import build_data
from zoo.training.config import RunConfig

PAGE = Path(__file__).parents[1] / "docs/cards.md"
ORDER = "network", "ntk", "nngp", "baseline"
INTRODUCTION = """\
# Model cards

<!-- Written by `python scripts/pretrained.py cards`, from the files in zoo/saving/shipped. -->

`zoo list` prints this table, and `zoo list NAME` a card. Each score is from a run of
`zoo compare NAME`, on the test set, and ± is its standard error over the test samples.
A twin is that of the network itself, on the same samples, unless the last column says otherwise.
There `features` is an [approximation](features.md). `--twin.fit_intercept false` repeats a twin
that has no intercept.
[Trained models](predicting.md) tells how to load them."""


def pack(folder: Path, twin: str | None = None, half: bool = False) -> None:
    """Ship each recipe's network, or with `twin` that kernel's predictor, under the run's rows.

    The network and each kernel may come from runs of their own: the card keeps its other rows.
    """
    results = json.loads((folder / "results.json").read_bytes())
    if not (record := json.loads((folder / "run.json").read_bytes()))["finished"]:
        raise SystemExit(f"The comparison in {folder} has not finished")
    recipes = dict.fromkeys(row["recipe"] for row in results["rows"])
    for name, part in zip(recipes, record["settings"]["recipes"], strict=True):
        rows = [row for row in results["rows"] if row["recipe"] == name]
        notes = [note["note"] for note in results["notes"] if note["recipe"] == name]
        settings = {k.removeprefix(f"{part}: twin."): v for k, v in record["settings"].items()}
        changes = {k[8:]: v for k, v in settings.items() if k.startswith("network.")}
        card = {
            "recipe": name,
            "seed": rows[0]["seed"],
            "packages": results["packages"],
            "rows": rows,
            "notes": notes,
            "twin_changes": changes,
            "twin_points": settings["max_points"],
        }
        file, run = catalog.file_of(f"{name}-{twin}" if twin else name), folder / part
        if twin:
            trained = zoo.load(run / f"{twin}{format.SUFFIX}")
            trained.model.regressor.drop_std()
            rows.sort(key=lambda row: row["predictor"] != twin)
        elif rows[0]["predictor"] == "network":
            task, data = zoo.from_recipe(run / "network/config.yaml")
            trained = TrainedModel.of(zoo.load(run / "network", model=task).task, data)
        else:
            require_same_network(name, run / f"{rows[0]['predictor']}{format.SUFFIX}")
            earlier = catalog.described(name)["card"]
            replace_card(file, with_earlier(card | {"packages": earlier["packages"]}, earlier))
            continue
        is_update = not twin and file.exists()
        trained.card = with_earlier(card, catalog.described(name)["card"]) if is_update else card
        trained.save(file)
        if half:
            halve(file)
        print(f"{file.parent.name}/{file.stem}: {file.stat().st_size / 1e6:.2f} MB", flush=True)


def halve(file: Path) -> None:
    """A network loads them as float32 again. `check` shows that it still scores its card."""
    document, weights = format.read(file)
    matrices = {k: w.half() for k, w in weights.items() if k.startswith("model.") and w.ndim == 2}
    format.write(file, document or {}, weights | matrices)


def replace_card(file: Path, card: dict) -> None:
    """Keep the file's format, which tells how its network's data was split."""
    document, weights = format.read(file)
    format.write(file, {**(document or {}), "card": card}, weights)


def require_same_network(name: str, twins_file: Path) -> None:
    shipped = catalog.described(name)["architecture"]
    twins = (format.read_document(twins_file) or {})["architecture"]
    if shipped["name"] != twins["name"] or not is_same(
        shipped["arguments"], {key: twins["arguments"].get(key) for key in shipped["arguments"]}
    ):
        raise SystemExit(f"{twins_file} is not the twin of the shipped {name}")


def with_earlier(card: dict, earlier: dict) -> dict:
    """Add the earlier rows that the run has not replaced, but for those of a stand-in."""
    new, (network, *others) = (
        {row["predictor"] for row in card["rows"]},
        cards.with_baseline_rows(earlier["rows"]),
    )
    is_stand_in = any(row["predictor"] == "network" for row in others)
    twins = [] if is_stand_in else [row for row in others if row["predictor"] not in new]
    rows = [] if "network" in new else [network]
    rows = sorted([*rows, *card["rows"], *twins], key=lambda row: ORDER.index(row["predictor"]))
    if not any(row["label"] == "matched network" for row in rows):
        rows[0]["matched"] = any("solver" in row for row in rows)
    notes = dict.fromkeys([*card["notes"], *(earlier["notes"] if twins else ())])
    return card | {"rows": rows, "notes": list(notes)}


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
    start, trained = time.process_time(), zoo.load(name)
    data = data_of(trained.card["recipe"])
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
    parser.add_argument("--twin", choices=ORDER[1:])
    parser.add_argument("--half", action="store_true")
    options = parser.parse_args()
    if options.command == "check":
        found = [fault for name in options.items or catalog.names() for fault in faults(name)]
        sys.exit("\n".join(found) or 0)
    for folder in options.items:
        pack(Path(folder), options.twin, options.half)
    PAGE.write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
