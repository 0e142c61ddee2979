"""Whether `modelnet10/pccn` helps to learn new classes from a few shapes.

    python scripts/fine_tune_shapes.py

Its network learns the five surfaces of `GeneratedShapes`, from scratch and from the shipped
weights. Each start takes the best learning rate on two other seeds, and is then tested.
"""

import logging
import warnings
from statistics import mean, stdev

import torch
from pytorch_lightning import Trainer

import zoo
from zoo.recipes import load_recipe

SOURCE, SHOTS, STEPS, RATES = "modelnet10/pccn", (1, 4), 30, (1e-4, 5e-4, 2.5e-3, 1e-2)
SEARCH_SEEDS, TEST_SEEDS = (100, 101), range(5)


def accuracy(source: str | None, shots: int, rate: float, seed: int) -> float:
    """The seed draws the shapes and the new weights. Every step sees all training shapes."""
    shapes = {"train_samples": 5 * shots, "test_samples": 100, "max_points": 1024, "seed": seed}
    task, data = zoo.from_recipe(
        "shapes/pccn",
        model=load_recipe(SOURCE).config["model"],
        data=shapes | {"val_fraction": 0},
        task={"optimizer": {"lr": rate}},
        pretrained=source,
        seed_everything=seed,
    )
    trainer = Trainer(max_steps=STEPS, devices=1, barebones=True, limit_val_batches=0)
    trainer.fit(task, data)
    with torch.no_grad():
        batches = data.loader(data.splits.tests["test"])
        hits = [task.eval().predict(batch).argmax(1) == batch.y for batch in batches]
    return 100 * torch.cat(hits).double().mean().item()


def tested(source: str | None, shots: int) -> str:
    search = {r: mean(accuracy(source, shots, r, seed) for seed in SEARCH_SEEDS) for r in RATES}
    rate = max(RATES, key=search.__getitem__)
    scores = [accuracy(source, shots, rate, seed) for seed in TEST_SEEDS]
    return f"{mean(scores):.1f}% ± {stdev(scores):.1f} ({rate:g})"


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| shapes of each class | from scratch | fine-tuned |")
    for shots in SHOTS:
        print(f"| {shots} | {tested(None, shots)} | {tested(SOURCE, shots)} |", flush=True)


if __name__ == "__main__":
    main()
