"""`zoo fit`, `zoo validate` and `zoo test`: LightningCLI over a recipe."""

import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from zoo.data.preparation import DataSpec
from zoo.recipes import Recipe, dotted
from zoo.runtime import ranks
from zoo.saving import files
from zoo.saving.spec import ModelSpec
from zoo.training.assembly import assemble, build_data, seed
from zoo.training.fingerprint import fingerprint
from zoo.training.fitting import fit
from zoo.training.identity import Command, Request
from zoo.training.launch import launched
from zoo.training.migration import with_old_defaults
from zoo.training.namespaces import admitted, admitted_flag, converted
from zoo.training.provenance import KeepsFingerprint, require_same_data, require_unseen
from zoo.training.run_folder import RunFolder, in_run_folder
from zoo.training.schema import (
    add_recipe_arguments,
    as_plain,
    brief,
    class_of,
    migrated,
    require_known_keys,
)
from zoo.training.tracking.runs import Run, Tracker
from zoo.training.tracking.training import followed
from zoo.training.trainer import build_trainer
from zoo.training.trust import require_harmless

_log = logging.getLogger(__name__)

_STAGE_KEYS = ("weights_only", "verbose")
_EPILOG = (
    "--out DIR names the run's folder. By default it is one under runs/. --wandb logs to wandb. "
    "--other_data takes data that differs from the checkpoint's. --trust_code lets a run folder "
    "run the code that it holds or names."
)


class RecipeCLI(LightningCLI):
    """Parses, and then `run` runs.

    `recipe` already holds the user's settings. `flags` are the ones that are LightningCLI's.
    """

    def __init__(self, stage: str, recipe: Recipe, flags: Sequence[str] = ()) -> None:
        self.stage, self.flags = stage, flags
        self.recipe = recipe = migrated(recipe)
        config = {k: value for k, value in recipe.config.items() if k not in _STAGE_KEYS}
        self.keys = [key for key, _ in dotted(config)]
        self._given = config
        super().__init__(
            args=[stage],
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": "zoo", "exit_on_error": False},
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self.stage: super().subcommands()[self.stage]}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_recipe_arguments(parser, self.recipe)
        parser.epilog = _EPILOG

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        require_known_keys(self._parser(self.stage), self.keys)
        require_harmless(self.recipe, self._parser(self.stage))
        config = admitted(self._given, self.recipe, self._parser(self.stage))
        flags = [admitted_flag(flag, self.recipe, self._parser(self.stage)) for flag in self.flags]
        # YAML reads a date, as in a file's name, into an object.
        args = [*args, f"--config={json.dumps(config, default=str)}", *flags]
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise ValueError(brief(error)) from None

    def _parse_ckpt_path(self) -> None:
        """A checkpoint's hyperparameters must not override the command line's."""

    def _set_seed(self) -> None:
        """A random seed comes from the run's folder."""

    def instantiate_classes(self) -> None:
        """Not before the ranks have started."""

    def _run_subcommand(self, subcommand: str) -> None:
        """Likewise."""

    @staticmethod
    def configure_optimizers(
        lightning_module: Any, optimizer: Any, lr_scheduler: Any = None
    ) -> Any:
        """The task knows when a schedule steps, and which way its score improves."""
        if lr_scheduler is None:
            return optimizer
        return lightning_module.scheduled(optimizer, lr_scheduler)

    def resolved(self) -> dict[str, Any]:
        """Every value, as a recipe that repeats the run."""
        self.config[self.stage].weights_only = True
        return as_plain(self._parser(self.stage), self.config[self.stage])

    def run(
        self, out: Path | None, argv: Sequence[str], wandb: bool = False, other_data: bool = False
    ) -> None:
        """`argv` is the whole command, for further ranks to run."""
        tracker, values = Tracker() if wandb else None, self.config[self.stage]
        if values.get("lr_scheduler") and not values.get("optimizer"):
            raise ValueError("--lr_scheduler needs --optimizer. Or set --task.schedule.")
        has_weights = values.ckpt_path or values.pretrained or "--ckpt_path=null" in self.flags
        if self.stage != "fit" and not has_weights:
            raise ValueError(
                f"`zoo {self.stage}` needs trained weights: name a run's folder, or pass "
                "--ckpt_path FILE. To score the network as it is built, pass --ckpt_path null."
            )
        runs = Path(values.trainer.default_root_dir or "runs")
        with launched([vars(values.trainer)], argv):
            cli = self
            if ranks.from_first(_is_of_format_1, values.ckpt_path):  # so it was split as then
                cli = RecipeCLI(self.stage, with_old_defaults(self.recipe, class_of), self.flags)
            command = Command({"command": self.stage}, {"": cli._request()})

            def work(run: RunFolder) -> None:
                recipe = command.continued("", run.record, run.path)
                own = cli if recipe is None else RecipeCLI(self.stage, recipe)
                own._run_in(run, tracker, other_data)

            in_run_folder(out, command, work, runs)

    def _request(self) -> Request:
        keys = [flag.removeprefix("--").partition("=")[0] for flag in self.flags]
        resolve = partial(_resolved, self.stage)
        return Request(self.recipe, self.resolved(), resolve, flags=keys)

    def _run_in(self, run: RunFolder, tracker: Tracker | None, other_data: bool) -> None:
        settings = self.config[self.stage] = self.config[self.stage].clone()
        asked, settings.weights_only = settings.seed_everything, True
        settings.seed_everything = run.seed if asked is True else asked
        config = self.resolved()
        seed(settings)
        self.config_init = self.parser.instantiate(self.config)
        settings.seed_everything = asked  # for another folder, should this one's data differ
        values = converted(self.config_init[self.stage])
        data = build_data(self.recipe, values)
        if self.stage != "fit":
            data = data.as_trained(ranks.from_first(_trained_on, values.ckpt_path))
        task, data = self.model, self.datamodule = ranks.in_turn(
            lambda: assemble(self.recipe, values, data=data)
        )
        found = ranks.from_first(fingerprint, data, config["data"])
        if values.ckpt_path and Path(values.ckpt_path).is_file():
            file = Path(values.ckpt_path)
            ranks.from_first(
                lambda: require_same_data(
                    file, files.load(file), config, found, self.stage, other_data
                )
            )
        elif self.stage != "fit" and not values.ckpt_path and values.pretrained:
            ranks.from_first(
                lambda: require_unseen(
                    self.recipe, values, config, data, task.trained_on, self.stage, other_data
                )
            )
        ranks.from_first(run.require_data, "", {"network": found})

        _log.info("Run folder: %s", run.path)
        shown = config | {"recipe": self.recipe.name, "predictor": "network"}
        job_type = "network" if self.stage == "fit" else self.stage
        with Run(
            tracker, run.id, f"{self.recipe.name} {run.path.name}", job_type, shown
        ) as tracked:
            if self.stage == "fit":
                self._add_configure_optimizers_method_to_model(self.stage)
                with followed(tracked, data, run.path) as watchers:
                    fit(
                        task,
                        data,
                        values,
                        config,
                        run,
                        watchers=[*watchers, KeepsFingerprint(found)],
                    )
            else:
                run.save_config(config)
                trainer = build_trainer(vars(values.trainer), run.path, log="scores.csv")
                getattr(trainer, self.stage)(**self._prepare_subcommand_kwargs(self.stage))
                tracked.summarise(trainer.callback_metrics)
        run.finish()


def _resolved(stage: str, recipe: Recipe) -> dict[str, Any]:
    return RecipeCLI(stage, recipe).resolved()


def _is_of_format_1(checkpoint: str | None) -> bool:
    return _saved(checkpoint).get("zoo_version") == 1


def _trained_on(checkpoint: str | None) -> DataSpec | None:
    spec = ModelSpec.in_checkpoint(_saved(checkpoint))
    return spec.data if spec else None


def _saved(checkpoint: str | None) -> dict[str, Any]:
    return files.load(Path(checkpoint)) if checkpoint and Path(checkpoint).is_file() else {}
