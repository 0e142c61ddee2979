"""`zoo.compare`: the comparison from Python."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from zoo.comparison.run import run_comparison
from zoo.comparison.setups import Model
from zoo.comparison.study import Study
from zoo.recipes import DEFAULT_RECIPES, Recipe, load_recipe
from zoo.tasks.task import Task
from zoo.training.given import as_datamodule

Source = str | os.PathLike


def compare(
    subject: Source | Sequence[Source] | Model = DEFAULT_RECIPES,
    data: Any = None,
    *,
    out: Source | None = None,
    wandb: bool = False,
    explain: bool = False,
    widths: Iterable[int] = (),
    seeds: int = 1,
    iterations: int = Study.iterations,
    **overrides: Any,
) -> pd.DataFrame:
    """Train a network, solve its twin, and give the rows of `results.json`.

    The frame's `attrs` hold that file's `steps`, `drift` and `widths`, where there are any.

    Args:
        subject: A recipe; several; your own untrained module, of which copies are trained; or a
            function that builds one. With `widths`, that function is given a width. A
            LightningModule trains by its own steps, and a task by its own loss and optimiser.
        data: `(x, y)`, a Dataset of such pairs, `(train, test)` of either, or a datamodule.
            It replaces a recipe's own. A dict holds keys of the recipe's data.
        out: A folder for `results.json`, `report.html` and the checkpoints.
        wandb: Log to wandb too, as one group of runs.
        explain: Split the gap between the network and its NTK into five measured steps.
        widths: Also train the twin's network at each of these widths.
        seeds: Train each network from so many seeds, on the same split.
        iterations: The most that each fit of `explain` may take.
        overrides: A recipe's keys, as in `trainer={"max_epochs": 5}`.
    """
    study, model = Study(explain, widths, seeds, iterations), None
    if callable(subject):
        if data is None:
            raise ValueError("A module needs data to be compared on: zoo.compare(model, (x, y))")
        model, named = subject, subject.model if isinstance(subject, Task) else subject
        named = type(named) if isinstance(named, nn.Module) else named
        recipes = [Recipe(getattr(named, "__name__", "model").replace("<lambda>", "model"), {})]
    else:
        sources: Any = [subject] if isinstance(subject, str | os.PathLike) else subject
        recipes = [load_recipe(source) for source in sources]
    if isinstance(data, Mapping):
        overrides, data = {"data": data, **overrides}, None
    recipes = [recipe.overridden(overrides) for recipe in recipes]
    if data is not None:
        if any(key.startswith("data") for key in recipes[0].overrides):
            raise ValueError(
                "Keys of the recipe's data do not apply to your own. "
                "Give them to its datamodule, as in datamodules.Tensors((x, y), batch_size=32)."
            )
        data = as_datamodule(data)

    folder = None if out is None else Path(out)
    results = run_comparison(recipes, folder, study, model, data, wandb=wandb)
    if results.failures and (len(recipes) == 1 or not results.rows):
        raise results.failures[0].error
    for failure in results.failures:
        warnings.warn(f"{failure.recipe} failed: {failure.message}", stacklevel=2)
    table = pd.DataFrame(results.rows)
    table.attrs.update(results.studies)
    return table
