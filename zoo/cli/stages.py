"""`zoo fit`, `zoo validate` and `zoo test`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.cli.endings import finish_study
from zoo.cli.overrides import CommandLine, value_of
from zoo.recipes import STAGE_KEYS, Recipe, load_recipe, run_folders_of
from zoo.runtime.starting import starting

_PRINTING = ("-h", "--help", "--print_config")
_SWITCHES = ("--wandb", "--other_data", "--trust_code")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    stage = parser.prog.removeprefix("zoo ")
    printing = [word for word in argv if word.partition("=")[0] in _PRINTING]
    line = CommandLine(argv, (*printing, *_SWITCHES))
    if len(line.names) > 1 or not (line.names or line.options or printing):
        raise ValueError(f"`zoo {stage}` takes one recipe. `zoo list` shows them.")
    is_study = bool(line.vary) or line.seeds != 1
    if (is_study or line.jobs is not None) and not (is_study and stage == "fit"):
        raise ValueError(
            "A study is made by `zoo fit` or `zoo compare`, with --vary KEY=a,b,c or --seeds N"
        )
    typed, flags = _without_flags(line.options)
    out, checkpoint = line.out, dict(line.options).get("ckpt_path")

    if not line.names:
        recipe = Recipe("", {})
    elif folder := _run_folder(Path(line.names[0]).expanduser(), stage):
        recipe = saved_recipe(folder, stage)
        if stage == "fit":
            out = out or folder
        elif checkpoint is None:
            checkpoint = _checkpoint_in(folder)
            flags.append(f"--ckpt_path={checkpoint}")
    else:
        recipe = load_recipe(line.names[0])
    recipe = line.applied(recipe, typed)
    if checkpoint not in (None, "null"):
        recipe = recipe.reading(Path(checkpoint))
    if out:
        recipe = recipe.reading(out)
    if is_study and not printing:
        with starting():
            from zoo.comparison.studies.commands import Trainings
            from zoo.comparison.variations import Subject

        given = line.of_study([stage, *argv]) | {"wandb": "--wandb" in argv, "seeds": line.seeds}
        other_data = "--other_data" in argv
        return finish_study(
            Trainings([Subject(recipe)], flags=flags, other_data=other_data, **given)
        )

    with starting():
        from zoo.runtime.state import kept_process
        from zoo.serving.tuning import with_source
        from zoo.training.config import RunConfig
        from zoo.training.stages import run_stage
        from zoo.training.tracking.runs import Tracker

    with kept_process():
        recipe = with_source(recipe, stage != "fit" and checkpoint is None, checkpoint)
        config = RunConfig(recipe, stage, [*flags, *printing])
        tracker = Tracker() if "--wandb" in argv else None
        run_stage(config, out, [stage, *argv], tracker, "--other_data" in argv, _fit_twin)
    return 0


def _fit_twin(*arguments: Any) -> None:
    """A network's training does not wait for the import of the comparison."""
    from zoo.comparison.twin_fit import fit_twin

    fit_twin(*arguments)


def _without_flags(options: list[tuple[str, str]]) -> tuple[dict[str, str], list[str]]:
    """Part a recipe's keys from the flags that only the parser can read, such as appends."""
    typed, flags = {}, list[str]()
    for key, text in options:
        is_appended = any(flag.startswith(f"--{key.rpartition('.')[0]}+") for flag in flags)
        if key.partition(".")[0] in STAGE_KEYS or key.endswith(("+", ".help")) or is_appended:
            value_of(key, text)  # which refuses a repeated key
            flags.append(f"--{key}={text}")
        else:
            typed[key] = text
    return typed, flags


def saved_recipe(folder: Path, stage: str) -> Recipe:
    """Return the recipe of a network's run folder, as a stage reads it."""
    recipe = load_recipe(folder / "config.yaml")
    recipe = replace(recipe, run_folders=(*recipe.run_folders, folder.resolve()), is_saved=True)
    if stage == "fit":
        return recipe
    # Scoring needs neither the devices of its training, nor the source that it was tuned from.
    changes = {"trainer": {"devices": 1, "num_nodes": 1}, "pretrained": None, "freeze_body": False}
    return recipe.overridden(changes)


def _run_folder(path: Path, stage: str) -> Path | None:
    """The folder of the network that a path names. For scoring, its config.yaml names it too."""
    if stage != "fit" and path.name == "config.yaml" and path.with_name("final.ckpt").is_file():
        return path.parent
    if (path / "config.yaml").is_file():
        return path
    if not (path.is_dir() and run_folders_of(path)):
        return None
    networks = [*path.glob("network/config.yaml"), *path.glob("*/network/config.yaml")]
    if stage == "fit" or not networks:
        raise ValueError(f"{path} holds no config.yaml. The command that began it continues it.")
    if len(networks) > 1:
        raise ValueError(f"{path} holds several networks. Name one, such as {networks[0].parent}")
    return networks[0].parent


def _checkpoint_in(folder: Path) -> str:
    if any(folder.glob("*.safetensors")) and not any(folder.rglob("*.ckpt")):
        raise ValueError(f"{folder} holds a twin. `zoo compare {folder}/config.yaml` tests it.")
    if not (folder / "final.ckpt").is_file():
        steps = sorted(folder.glob("checkpoints/step-*.ckpt"), key=lambda f: (len(f.name), f.name))
        mend = f" To score it as it is, pass --ckpt_path {steps[-1]}" if steps else ""
        raise ValueError(f"The run in {folder} has no final.ckpt, so it has not finished.{mend}")
    return str(folder / "final.ckpt")
