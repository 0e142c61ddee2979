"""`zoo fit`, `zoo validate` and `zoo test`: one method of a Trainer, in a run folder."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from jsonargparse import Namespace
from pytorch_lightning.cli import instantiate_class

from zoo.data.preparation import DataSpec
from zoo.runtime import ranks
from zoo.runtime.documents import State
from zoo.saving.checkpoint import load_state
from zoo.saving.spec import ModelSpec
from zoo.tasks.task import Task
from zoo.training.assembly import assemble, build_data, seed
from zoo.training.callbacks import ValidatesLast
from zoo.training.config import RunConfig
from zoo.training.fingerprint import fingerprint
from zoo.training.fitting import fit
from zoo.training.identity import Command, Request
from zoo.training.launch import launched
from zoo.training.migration import with_old_defaults
from zoo.training.provenance import KeepsFingerprint, require_same_data, require_unseen
from zoo.training.run_folder import RunFolder, in_run_folder
from zoo.training.tracking.runs import Run, Tracker, name_of
from zoo.training.tracking.training import followed
from zoo.training.trainer import build_trainer

_log = logging.getLogger(__name__)


def run_stage(
    config: RunConfig,
    out: Path | None,
    argv: Sequence[str] | None,
    tracker: Tracker | None,
    other_data: bool,
    fit_twin: Callable[[RunFolder, RunConfig, Tracker | None], None],
) -> None:
    """Start the ranks, find the run's folder, and run the config's stage in it.

    Args:
        out: The folder. By default it is an unfinished run of this command, or else a new one.
        argv: The whole command line, for further ranks to run.
        tracker: Logs to wandb too.
        other_data: Take data that differs from the checkpoint's.
        fit_twin: Stands in for the training, where the recipe's predictors have no network.
    """
    stage, values = config.stage, config.values
    if values.get("lr_scheduler") and not values.get("optimizer"):
        raise ValueError("--lr_scheduler needs --optimizer. Or set --task.schedule.")
    has_weights = values.ckpt_path or values.pretrained or "--ckpt_path=null" in config.flags
    if stage != "fit" and not has_weights:
        raise ValueError(
            f"`zoo {stage}` needs trained weights: name a run's folder, or pass "
            "--ckpt_path FILE. To score the network as it is built, pass --ckpt_path null."
        )
    with launched([vars(values.trainer)], argv):
        if ranks.from_first(_is_of_format_1, values.ckpt_path):  # so it was split as then
            config = RunConfig(with_old_defaults(config.recipe), stage, config.flags)
        command = Command({"command": stage}, {"": Request(config)})

        def work(run: RunFolder) -> None:
            begun = command.continued("", run.record, run.path)
            own = config if begun is None else RunConfig(begun, stage)
            if stage == "fit" and ranks.from_first(_is_of_a_twin, own, run):
                fit_twin(run, own.seeded(run.seed), tracker)
            else:
                _run_in(run, own.seeded(run.seed), tracker, other_data)

        in_run_folder(out, command, work, Path(values.trainer.default_root_dir or "runs"))


def _is_of_a_twin(config: RunConfig, run: RunFolder) -> bool:
    """A run of format 1 has trained a network whatever its predictors, and goes on with that."""
    has_checkpoint = config.values.ckpt_path or any(run.path.rglob("*.ckpt"))
    return "network" not in config.values.predictors and not has_checkpoint


def _run_in(run: RunFolder, config: RunConfig, tracker: Tracker | None, other_data: bool) -> None:
    stage, recipe, resolved = str(config.stage), config.recipe, config.resolved({})
    seed(config.values)
    values = config.instantiated()
    data = build_data(recipe, values)
    if stage != "fit":
        data = data.as_trained(ranks.from_first(_trained_on, values.ckpt_path))
    task, data = ranks.in_turn(lambda: assemble(recipe, values, data=data))

    found = ranks.from_first(fingerprint, data, resolved["data"])
    if values.ckpt_path and (file := Path(values.ckpt_path)).is_file():
        ranks.from_first(
            lambda: require_same_data(file, load_state(file), resolved, found, stage, other_data)
        )
    elif stage != "fit" and not values.ckpt_path and values.pretrained:
        ranks.from_first(
            require_unseen, recipe, values, resolved, data, task.trained_on, stage, other_data
        )
    ranks.from_first(run.require_data, "", {"network": found})

    _log.info("Run folder: %s", run.path)
    shown = resolved | {"recipe": recipe.name, "predictor": "network"}
    job_type = "network" if stage == "fit" else stage
    name = name_of(tracker, recipe.name, run.path)
    with Run(tracker, run.id, name, job_type, shown) as tracked:
        if stage == "fit":
            _replace_optimizer(task, values)
            with followed(tracked, data, run.path) as watchers:
                watchers = [*watchers, KeepsFingerprint(found), ValidatesLast()]
                fit(task, data, recipe, values, resolved, run, False, watchers)
        else:
            run.save_config(resolved)
            trainer = build_trainer(vars(values.trainer), run.path, log="scores.csv")
            options = {key: values[key] for key in ("ckpt_path", "verbose", "weights_only")}
            getattr(trainer, stage)(task, datamodule=data, **options)
            tracked.summarise(trainer.callback_metrics)
    run.finish()


def _replace_optimizer(task: Task, values: Namespace) -> None:
    """`--optimizer` and `--lr_scheduler` stand in for the task's own, as in LightningCLI."""
    if not values.get("optimizer"):
        return
    optimizer = instantiate_class(task.parameters(), values.optimizer)
    if values.get("lr_scheduler"):
        scheduler = instantiate_class(optimizer, values.lr_scheduler)
        # The task knows when a schedule steps, and which way its score improves.
        vars(task)["configure_optimizers"] = lambda: task.scheduled(optimizer, scheduler)
    else:
        vars(task)["configure_optimizers"] = lambda: optimizer


def _is_of_format_1(checkpoint: str | None) -> bool:
    return _saved(checkpoint).get("zoo_version") == 1


def _trained_on(checkpoint: str | None) -> DataSpec | None:
    spec = ModelSpec.in_checkpoint(_saved(checkpoint))
    return spec.data if spec else None


def _saved(checkpoint: str | None) -> State:
    return load_state(Path(checkpoint)) if checkpoint and Path(checkpoint).is_file() else {}
