"""`zoo.compare`: the comparison from Python."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from zoo.comparison.options import Options
from zoo.comparison.run import run_comparison
from zoo.comparison.studies.commands import Comparisons
from zoo.comparison.variations import Model, Subject
from zoo.recipes import DEFAULT_RECIPES, Recipe, dotted, load_recipe
from zoo.report.results import Failure
from zoo.tasks.task import Task
from zoo.training.given import as_datamodule
from zoo.training.slurm import place_in_array
from zoo.training.tracking.runs import Tracker

Source = str | os.PathLike


def compare(
    subject: Source | Sequence[Source] | Model = DEFAULT_RECIPES,
    data: object = None,
    *,
    out: Source | None = None,
    wandb: bool = False,
    explain: bool = False,
    widths: Iterable[int] = (),
    seeds: int = 1,
    iterations: int = Options.iterations,
    splits: int = 1,
    folds: int | None = None,
    subsets: int = 0,
    vary: Mapping[str, Iterable[object]] | None = None,
    jobs: int = 1,
    **overrides: Any,
) -> pd.DataFrame:
    """Train a network, solve its infinite-width twin on the same data, and score both.

    Your random generators, environment and `sys.path` are left as they were. A single run that was
    given a module, data or another object cannot be continued, since nothing tells that they are
    the same. Copies of a module are trained, each with its own copy of any callback's state.

    A LightningModule trains by its own steps, optimisers and hooks, unless `task={...}` gives a
    loss, an optimiser or a schedule in their place. Its `forward` must give logits, or targets in
    the data's own units, which the task scores: `test_step` is not run. One output that is trained
    as the logit or the probability of labels 0 and 1 is scored by accuracy.

    The twin and the scores need fixed samples. So a Dataset, or each loader of a datamodule that is
    not ours, is read once into memory, while training draws any augmentation anew in each epoch.
    Hooks on batches run for every predictor; for the twin and the scores they run on the CPU, as
    in testing. No file holds a hook, so such a saved model takes batches, and no raw input.

    Args:
        subject: What to compare. It is a recipe's name or file, or a list of them; your own
            untrained module, of which copies are trained; or a function that builds one. With
            `widths`, that function is given a width. A LightningModule trains by its own steps,
            and a task by its own loss and optimiser.
        data: Data that replaces a recipe's own: `(x, y)` with a sample in each row, a Dataset of
            such pairs, `(train, test)` of either, or a datamodule. A dict instead holds keys of
            the recipe's data.
        out: A folder for `results.json`, `report.html` and the checkpoints. By default nothing
            is kept.
        wandb: Log to wandb too, as one group of runs.
        explain: Split the gap between the network and its NTK into measured steps.
        widths: Also train the twin's network at each of these widths.
        seeds: Train each network from this many seeds, on the same split.
        iterations: The most iterations that each fit of `explain` may take.
        splits: Run all predictors on this many random splits, and give the means.
        folds: Make the splits the folds of a cross-validation. More `splits` repeat it.
        subsets: Also fit on so many nested subsets of the training samples, each half of the next.
        vary: Make a study, with a run for each combination of these keys' values, as in
            `{"model.width": [64, 256], "task.optimizer.lr": [1e-3, 1e-2]}`. `seeds`, `widths` and
            `subsets` are then further keys. A function that builds the model gets each `model.`
            key as an argument, and your own data takes each `data.` key as an attribute. With
            `out`, finished runs are skipped.
        jobs: Make so many of a study's runs at once, each on a GPU of its own. Start the script
            with `torchrun --standalone --nproc-per-node N` for that, and give `out`.
        overrides: Any keys of a recipe, as in `trainer={"max_epochs": 5}`.

    Returns:
        The rows of `results.json`, one for each predictor: the network, the matched network if
        the twin's samples or architecture differ, the NTK, the NNGP and each baseline. The
        frame's `attrs` hold that file's other tables, such as `differences` and `steps`. A study
        gives what `zoo.results` gives for its folder.

    Raises:
        ValueError: A key, an option or the data does not suit a recipe. Where only some of
            several recipes fail while they run, each gives a warning instead. So does a baseline,
            and a run of a study.

    Example:
        ```python
        x = torch.randn(200, 5)
        model = nn.Sequential(nn.Linear(5, 256), nn.ReLU(), nn.Linear(256, 1))
        table = zoo.compare(model, (x, x[:, 0].sin()), trainer={"max_epochs": 5})
        print(table[["label", "test", "test_stderr"]])
        ```
    """
    options = Options(explain, widths, seeds, iterations, splits, folds, subsets)
    model = subject if callable(subject) else None
    if model is not None and data is None:
        raise ValueError("A module needs data to be compared on: zoo.compare(model, (x, y))")
    recipes = _recipes_of(subject)
    if isinstance(data, Mapping):
        overrides, data = {"data": data, **overrides}, None
    recipes = [recipe.overridden(overrides) for recipe in recipes]
    if data is not None and any(key.startswith("data") for key in recipes[0].overrides):
        raise ValueError(
            "Keys of the recipe's data do not apply to your own. "
            "Give them to its datamodule, as in datamodules.Tensors((x, y), batch_size=32)."
        )
    datamodule = None if data is None else as_datamodule(data)

    folder = None if out is None else Path(out)
    subjects = [Subject(recipe, model, datamodule) for recipe in recipes]
    if vary is not None or jobs != 1:
        return _study(subjects, options, vary or {}, folder, jobs, wandb)
    results = run_comparison(subjects, folder, options, tracker=Tracker() if wandb else None)
    ended = [failure for failure in results.failures if not (failure.label and results.rows)]
    if ended and (len(recipes) == 1 or not results.rows):
        raise ended[0].error
    _warn_of(results.failures)
    table = pd.DataFrame(results.rows)
    table.attrs.update(results.studies)
    return table


def _study(
    subjects: list[Subject],
    options: Options,
    vary: Mapping[str, Iterable[object]],
    out: Path | None,
    jobs: int,
    wandb: bool,
) -> pd.DataFrame:
    if not isinstance(vary, Mapping):
        raise ValueError(f"vary takes values by key, as in {{'model.width': [64, 128]}}: {vary!r}")
    if out is None and (jobs != 1 or "LOCAL_RANK" in os.environ or place_in_array()[1] > 1):
        raise ValueError("Several processes need a folder in which to share a study: give out=")
    with ExitStack() as stack:
        out = out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        study = Comparisons(subjects, options, list(dotted(vary)), out=out, jobs=jobs, wandb=wandb)
        report = study.run()
    assert report is not None
    if study.failures and not report.rows:
        raise study.failures[0].error
    _warn_of(study.failures)
    return report.frame()


def _warn_of(failures: list[Failure]) -> None:
    for failure in failures:
        warnings.warn(f"{failure.subject} failed: {failure.message}", stacklevel=3)


def _recipes_of(subject: Source | Sequence[Source] | Model) -> list[Recipe]:
    """Load the recipes. A module or a function has an empty one, under its own name."""
    if isinstance(subject, str | os.PathLike):
        return [load_recipe(subject)]
    if not (isinstance(subject, nn.Module) or callable(subject)):
        return [load_recipe(source) for source in subject]
    network = subject.model if isinstance(subject, Task) else subject
    named = type(network) if isinstance(network, nn.Module) else network
    return [Recipe(getattr(named, "__name__", "model").replace("<lambda>", "model"), {})]
