"""`zoo fit`, `zoo validate` and `zoo test`: LightningCLI over a recipe."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from zoo.recipes import Recipe, dotted
from zoo.training import files, ranks
from zoo.training.assembly import assemble, seed
from zoo.training.fitting import fit
from zoo.training.identity import binding, identity
from zoo.training.launch import launched
from zoo.training.run_folder import RunFolder, claimed, differences
from zoo.training.schema import add_recipe_arguments, as_plain, brief, require_known_keys
from zoo.training.tracking.runs import Run, Tracker
from zoo.training.tracking.training import followed
from zoo.training.trainer import build_trainer

_log = logging.getLogger(__name__)

_STAGE_KEYS = ("weights_only", "verbose")
_EPILOG = (
    "--out DIR names the run's folder. By default it is one under runs/. --wandb logs to wandb."
)


class RecipeCLI(LightningCLI):
    """Parses, and then `run` runs.

    `recipe` already holds the user's settings. `flags` are the ones that are LightningCLI's.
    """

    def __init__(self, stage: str, recipe: Recipe, flags: Sequence[str]) -> None:
        self.stage, self.recipe = stage, recipe
        config = {k: value for k, value in recipe.config.items() if k not in _STAGE_KEYS}
        self.keys = [key for key, _ in dotted(config)]
        # YAML reads a date, as in a file's name, into an object.
        args = [stage, f"--config={json.dumps(config, default=str)}", *flags]
        super().__init__(
            args=args,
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

    def run(self, out: Path | None, argv: Sequence[str], wandb: bool = False) -> None:
        """`argv` is the whole command, for further ranks to run."""
        tracker = Tracker() if wandb else None
        values, parser = self.config[self.stage], self._parser(self.stage)
        values.weights_only = True
        if values.get("lr_scheduler") and not values.get("optimizer"):
            raise ValueError("--lr_scheduler needs --optimizer. Or set --task.schedule.")
        settings = {"command": self.stage, **identity(self.recipe, as_plain(parser, values))}
        runs = Path(values.trainer.default_root_dir or "runs")
        with launched([vars(values.trainer)], argv), claimed(out, settings, runs) as run:
            _log.info("Run folder: %s", run.path)
            if values.seed_everything is True:
                values.seed_everything = run.seed
            config, name = as_plain(parser, values), self.recipe.name
            shown = config | {"recipe": name, "predictor": "network"}
            job_type = "network" if self.stage == "fit" else self.stage
            with Run(tracker, run.id, f"{name} {run.path.name}", job_type, shown) as tracked:
                self._run_in(run, config, tracked)
            run.finish()

    def _run_in(self, run: RunFolder, config: dict[str, Any], tracked: Run) -> None:
        seed(self.config[self.stage])
        self.config_init = self.parser.instantiate(self.config)
        values = self.config_init[self.stage]
        task, data = self.model, self.datamodule = ranks.in_turn(
            lambda: assemble(self.recipe, values)
        )
        if values.ckpt_path and Path(values.ckpt_path).is_file():
            ranks.from_first(self._warn_of_changes, Path(values.ckpt_path), config)
        if self.stage == "fit":
            self._add_configure_optimizers_method_to_model(self.stage)
            with followed(tracked, data, run.path) as watchers:
                fit(task, data, values, config, run, watchers=watchers)
            return
        if values.ckpt_path is None and not values.pretrained:
            warnings.warn("Without --ckpt_path, the weights are untrained", stacklevel=1)
        run.save_config(config)
        trainer = build_trainer(vars(values.trainer), run.path, log="scores.csv")
        getattr(trainer, self.stage)(**self._prepare_subcommand_kwargs(self.stage))
        tracked.summarise(trainer.callback_metrics)

    def _warn_of_changes(self, checkpoint: Path, config: dict[str, Any]) -> None:
        """Lightning would put its old learning rate back, or score on another split, unsaid."""
        is_fit = self.stage == "fit"
        sections = ("model", "data", "task", "trainer", "optimizer")[: None if is_fit else 2]
        before, now = (
            binding({name: recipe.get(name) for name in sections})
            for recipe in (files.load(checkpoint).get("recipe", config), config)
        )
        if changes := differences(before, now):
            kept = " The optimiser keeps the checkpoint's settings." * is_fit
            warnings.warn(f"Since {checkpoint} was saved: {changes}.{kept}", stacklevel=1)
