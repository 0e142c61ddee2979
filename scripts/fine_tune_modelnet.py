"""Fine-tuning on a few shapes of ModelNet10 classes that the network has never seen.

It pretrains a `PCCN` on the other seven classes. Then it trains on a few shapes of each
held-out class: from scratch, from those weights, and from them with a frozen body. Each way gets
the same search of learning rates, on validation shapes from the training split, and is then tested.
"""

import argparse
import dataclasses
import logging
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer

import zoo
from datamodules import ModelNet
from zoo.data.points.shapes import Shapes
from zoo.recipes import load_recipe

RECIPE = "modelnet10/pccn"
MODEL = {"width": 32, "kernel_width": 8, "norm": "batch", "pooling": "max-mean", "dropout": 0.3}
ADAMW = {"class_path": "torch.optim.AdamW", "lr": 0.006, "weight_decay": 0.1, "fused": True}
HELD_OUT = ("desk", "dresser", "night_stand")
PRETRAINING_EPOCHS, STEPS = 20, 80
RATES = (4e-4, 2e-3, 1e-2, 5e-2)
SEARCH_SEEDS, TEST_SEEDS = (100, 101), range(5)
VALIDATION_SHAPES = 50  # of each class; no run trains on them


class Seen(ModelNet):
    """ModelNet10 without the held-out classes."""

    def read(self) -> Shapes:
        shapes = super().read()
        return of_classes(shapes, [name for name in shapes.class_names if name not in HELD_OUT])


class Few(ModelNet):
    """The held-out classes, with `shots` training shapes of each, which the seed draws."""

    held_out: Shapes | None = None

    def __init__(self, shots: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shots = shots

    def read(self) -> Shapes:
        shapes = Few.held_out = Few.held_out or of_classes(super().read(), list(HELD_OUT))
        splits = np.where(shapes.splits == "test", "test", "unused")
        for label in range(len(HELD_OUT)):
            rows = np.flatnonzero((shapes.labels == label) & (shapes.splits == "train"))
            val, pool = np.split(np.random.default_rng(0).permutation(rows), [VALIDATION_SHAPES])
            splits[val], splits[self._rng(label).permutation(pool)[: self.shots]] = "val", "train"
        return dataclasses.replace(shapes, splits=splits)


def of_classes(shapes: Shapes, names: list[str]) -> Shapes:
    old = np.array(shapes.class_names)[shapes.labels]
    rows = np.flatnonzero(np.isin(old, names))
    return dataclasses.replace(
        shapes,
        clouds=[shapes.clouds[row] for row in rows],
        labels=np.array([names.index(name) for name in old[rows]]),
        splits=shapes.splits[rows],
        class_names=tuple(names),
    )


def built(
    cls: type, data: dict[str, Any], rate: float | None = None, **overrides: Any
) -> tuple[Any, Any]:
    """The recipe with BatchNorm, whose statistics a frozen body keeps too, on other shapes."""
    section = load_recipe(RECIPE).config["data"] | data
    section["class_path"] = f"{cls.__module__}.{cls.__name__}"
    task = {"optimizer": ADAMW | ({"lr": rate} if rate else {})}
    return zoo.from_recipe(RECIPE, model=MODEL, data=section, task=task, **overrides)


def fit(task: Any, data: Any, epochs: int) -> None:
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options: dict[str, Any] = dict.fromkeys(quiet, False)
    Trainer(max_epochs=epochs, devices=1, limit_val_batches=0, **options).fit(task, data)


@torch.no_grad()
def accuracy(task: Any, data: Any, samples: Any) -> float:
    hits = [task.eval().predict(batch).argmax(1) == batch.y for batch in data.loader(samples)]
    return 100 * torch.cat(hits).float().mean().item()


def few_shot(start: dict[str, Any], shots: int, rate: float, seed: int, split: str) -> float:
    """Every step sees all the shapes. The seed draws them, and the new weights."""
    few = {"shots": shots, "seed": seed, "val_fraction": 0.1, "batch_size": max(32, 3 * shots)}
    task, data = built(Few, few, rate, seed_everything=seed, **start)
    fit(task, data, STEPS)
    return accuracy(task, data, data.splits.val if split == "val" else data.splits.tests["test"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("seven-classes.safetensors"))
    parser.add_argument("--shots", type=int, nargs="+", default=[2, 10])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if not arguments.source.exists():
        task, data = built(Seen, {})
        fit(task, data, PRETRAINING_EPOCHS)
        zoo.save(task, arguments.source, data)
        print(f"Pretrained: {accuracy(task, data, data.splits.tests['test']):.1f}% on its classes")
    source = {"pretrained": str(arguments.source)}
    starts = {"scratch": {}, "fine-tuned": source, "frozen body": source | {"freeze_body": True}}
    for shots in arguments.shots:
        for name, start in starts.items():
            search = {
                rate: np.mean([few_shot(start, shots, rate, seed, "val") for seed in SEARCH_SEEDS])
                for rate in RATES
            }
            rate = max(RATES, key=search.__getitem__)
            tests = np.array([few_shot(start, shots, rate, seed, "test") for seed in TEST_SEEDS])
            print(
                f"{shots} a class, {name}: {tests.mean():.1f}% ± {tests.std(ddof=1):.1f} at rate "
                f"{rate}. By seed: {tests.round(1)}. Validation by rate: "
                f"{np.round(list(search.values()), 1)}",
                flush=True,
            )
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
