"""The keys that a recipe takes, as a parser that checks and converts their values."""

import inspect
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any, Literal, get_args

from jsonargparse import ActionConfigFile
from jsonargparse.typing import NonNegativeFloat, PositiveInt
from pytorch_lightning import LightningDataModule, Trainer
from pytorch_lightning.cli import LightningArgumentParser
from torch import nn

from zoo import models, tasks
from zoo.data.namespaces import native_class
from zoo.errors import suggest
from zoo.inference.solvers import SolverOptions
from zoo.recipes import FORMAT, Recipe
from zoo.runtime.documents import Document
from zoo.tasks.task import Task
from zoo.training.data_sets import data_sets
from zoo.training.linking import LINKED, TASK_LINKED
from zoo.training.trust import imported

PredictorName = Literal["network", "ntk", "nngp", "baseline"]

_BASES = {
    "model": (nn.Module, models),
    "data": (LightningDataModule, None),
    "task": (Task, tasks),
}
_FROM_DATA = {"model": LINKED, "task": TASK_LINKED}
_EPILOG = (
    "--out DIR names the run's folder. By default it is one under runs/. --wandb logs to wandb. "
    "--other_data takes data that differs from the checkpoint's. --trust_code lets a run folder "
    "run the code that it holds or names. `zoo fit` with --vary KEY=a,b,c or --seeds N makes a run "
    "for each combination of values, and --jobs N makes N of them at once."
)


@dataclass
class Twin(SolverOptions):
    """How `zoo compare` solves the twin.

    Args:
        method: "exact" rules, the "monte_carlo" mean over random networks, or "auto" for exact
            rules where they apply.
        samples: The most random networks in that mean.
        ridge: Relative to the mean diagonal of the Gram matrix, which an intercept centres first.
            By default it is chosen on validation data.
        fit_intercept: Fit an unpenalised constant. Otherwise it is the papers' plain regression.
        fit_prior: Learn a scale for each column, `w_std` and `b_std` by marginal likelihood.
        exact: Keep the solver "auto" from turning to features, whatever the exact twin costs.
        class_weights: Weigh the classes as the task's loss does. Only features can.
        copies: Also fit so many augmented copies of each training sample. Only features can.
        max_train_samples: Solve the twin on at most this many samples, and train a network on them.
            Each window of a trajectory counts as one.
        train_subset: Give those two so many of these samples, and the same validation set.
        max_test_samples: Test those two on at most this many samples.
        max_points: Give those two at most this many points of each sample.
        rank: Approximate each continuous convolution at this rank. The report states the error.
        assume_wide: Take a narrow hidden layer to widen too, and do not refuse it.
        store: The folder of its Gram matrices, which runs may share. With it "auto" is exact. By
            default a long job keeps its work in its output folder.
        network: Other settings for that network, by dotted key: more epochs, or the nearest
            architecture that has a twin.
    """

    method: Literal["auto", "exact", "monte_carlo"] = "auto"
    samples: int = 32
    ridge: float | None = None
    fit_intercept: bool = True
    fit_prior: bool = False
    exact: bool = False
    class_weights: bool = True
    copies: int = 0
    max_train_samples: int | None = None
    train_subset: int | None = None
    max_test_samples: int | None = None
    max_points: int | None = None
    rank: int | None = None
    assume_wide: bool = False
    store: str | None = None
    network: Document | None = None


@dataclass
class Checkpoints:
    """When training saves, besides on a signal and at its end.

    Args:
        every_seconds: Save once so much time has passed since the last save.
        every_steps: Also save at each multiple of this many optimiser steps.
    """

    every_seconds: NonNegativeFloat = 60.0
    every_steps: PositiveInt | None = None


def class_of(recipe: Recipe, section: str) -> Any:
    """The class that a section names: one of ours, or any by its import path."""
    base, home = _BASES[section]
    name = recipe.config.get(section, {}).get("class_path")
    if name is None:
        return Task if section == "task" else None
    if not isinstance(name, str):
        raise ValueError(
            f"{section} takes a class's name, such as 'my_file.MyClass', not the object itself"
        )
    found = imported(name, recipe) if "." in name else _ours(name, section, home or data_sets())
    if not (isinstance(found, type) and issubclass(native_class(found), base)):
        raise ValueError(f"{section}.class_path must name a subclass of {base.__name__}: {name!r}")
    return found


def _ours(name: str, section: str, home: ModuleType) -> Any:
    ours = {key.lower(): getattr(home, key) for key in home.__all__ if key[0].isupper()}
    if (found := ours.get(name.lower().replace("-", ""))) is None:
        hint = suggest(name, [value.__name__ for value in ours.values()])
        raise ValueError(f"There is no {section} {name!r}. {hint} Name your own as module.Class.")
    return found


def parser_for(recipe: Recipe, stage: str | None, shared: bool = False) -> LightningArgumentParser:
    """Return a parser of the keys that a recipe's classes take, and of those of a stage.

    Args:
        shared: Reuse one, since building it takes longer than parsing. Flags such as
            `--print_config` leave their state in a parser, and need one of their own.
    """
    sections = []
    for section in _BASES:
        linked = frozenset(_FROM_DATA.get(section, ())) - set(recipe.config.get(section, ()))
        skip = linked | {"model"} if section == "task" else linked
        sections.append((section, class_of(recipe, section), skip))
    return (_parser if shared else _parser.__wrapped__)(stage, *sections)


@lru_cache(32)
def _parser(
    stage: str | None, *sections: tuple[str, type | None, frozenset[str]]
) -> LightningArgumentParser:
    parser = LightningArgumentParser(
        prog=f"zoo {stage or 'compare'}", description="", epilog=_EPILOG, exit_on_error=False
    )
    parser.add_argument(
        "--seed_everything", type=int | bool, help="The seed, true for a random one, or false."
    )
    parser.add_argument("--version", type=int, default=FORMAT.version, help="The recipe's format.")
    parser.add_argument("--description", type=str, default="", help="Shown by `zoo list`.")
    parser.add_argument(
        "--predictors",
        type=list[PredictorName],
        default=list(get_args(PredictorName)),
        help="What `zoo compare` runs.",
    )
    parser.add_argument(
        "--pretrained",
        type=str | None,
        default=None,
        help="Fine-tune from this source of zoo.load, whose architecture the network takes.",
    )
    parser.add_argument(
        "--freeze_body",
        type=bool,
        default=False,
        help="With pretrained: train only the head, and a first layer that has changed.",
    )
    for section, cls, skip in sections:
        parser.add_argument(f"--{section}.class_path", type=str | None, help="The class.")
        if cls is not None:
            parser.add_class_arguments(
                cls, section, skip={*skip}, instantiate=False, fail_untyped=False
            )
    parser.add_class_arguments(Twin, "twin", instantiate=False)
    parser.add_class_arguments(Checkpoints, "checkpoints", instantiate=False)
    parser.add_class_arguments(
        Trainer,
        "trainer",
        skip={"precision"},
        instantiate=False,
        fail_untyped=False,
        sub_configs=True,
    )
    parser.add_argument(
        "--trainer.precision",
        type=inspect.signature(Trainer).parameters["precision"].annotation | Literal["auto"],
        help="As Lightning's. auto is bf16-mixed where the device has bfloat16, and else float32.",
    )
    if stage:
        parser.add_argument(
            "--config", action=ActionConfigFile, help="A YAML file of keys, below the typed ones."
        )
        parser.add_optimizer_args()
        parser.add_lr_scheduler_args()
        built = {"model", "datamodule", "dataloaders", "train_dataloaders", "val_dataloaders"}
        given = built.intersection(inspect.signature(getattr(Trainer, stage)).parameters)
        parser.add_method_arguments(Trainer, stage, skip={*given})
    return parser


def forget_parsers() -> None:
    """Share none of the parsers so far, since one of them has been changed."""
    _parser.cache_clear()
