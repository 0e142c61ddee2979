"""`zoo fit`, `zoo validate` and `zoo test`, which LightningCLI parses."""

import argparse
from dataclasses import replace
from pathlib import Path

from zoo.cli.words import split, value_of
from zoo.recipes import Recipe, load_recipe, read_settings, run_folders_of

_LIGHTNING_FLAGS = ("ckpt_path", "verbose", "weights_only", "optimizer", "lr_scheduler")
_SWITCHES = ("-h", "--help", "--print_config")
_OWN_SWITCHES = ("--wandb", "--other_data", "--trust_code")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    stage = parser.prog.removeprefix("zoo ")
    flags = [word for word in argv if word.partition("=")[0] in _SWITCHES]
    names, options = split([word for word in argv if word not in (*flags, *_OWN_SWITCHES)])
    if len(names) > 1 or not (names or options or flags):
        raise ValueError(f"`zoo {stage}` takes one recipe. `zoo list` shows them.")
    out, recipe = None, Recipe("", {})
    if names and (folder := _run_folder(Path(names[0]).expanduser(), stage)):
        recipe = load_recipe(folder / "config.yaml")
        recipe = replace(recipe, run_folders=(*recipe.run_folders, folder.resolve()), is_saved=True)
        if stage == "fit":
            out = folder
        else:
            recipe = recipe.overridden({"trainer": {"devices": 1, "num_nodes": 1}})
            recipe = recipe.overridden(
                {"pretrained": None, "freeze_body": False}
            )  # it needs no source
            if "ckpt_path" not in dict(options):
                options.append(("ckpt_path", _checkpoint_in(folder)))
    elif names:
        recipe = load_recipe(names[0])
    for key, text in options:
        if key == "out":
            out = Path(text)
        elif key in ("config", "c"):
            recipe = recipe.with_settings(read_settings(Path(text))).from_file(Path(text))
        elif (
            key.partition(".")[0] in _LIGHTNING_FLAGS
            or key.endswith(("+", ".help"))
            or any(flag.startswith(f"--{key.rpartition('.')[0]}+") for flag in flags)
        ):
            value_of(key, text)  # which refuses a repeated key
            flags.append(f"--{key}={text}")
            recipe = recipe.reading(Path(text)) if key == "ckpt_path" and text != "null" else recipe
        else:
            recipe = recipe.overridden({key: value_of(key, text)})
    recipe = replace(recipe.reading(out) if out else recipe, trust_code="--trust_code" in argv)

    from zoo.runtime.state import kept_process
    from zoo.serving.tuning import with_source
    from zoo.training.lightning_cli import RecipeCLI

    flags.sort(key=lambda flag: flag in _SWITCHES)
    with kept_process():
        is_scored = stage != "fit" and "ckpt_path" not in dict(options)
        cli = RecipeCLI(stage, with_source(recipe, is_scored), flags)
        cli.run(out, [stage, *argv], "--wandb" in argv, "--other_data" in argv)
    return 0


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
    if not (folder / "final.ckpt").is_file():
        steps = sorted(folder.glob("checkpoints/step-*.ckpt"), key=lambda f: (len(f.name), f.name))
        mend = f" To score it as it is, pass --ckpt_path {steps[-1]}" if steps else ""
        raise ValueError(f"The run in {folder} has no final.ckpt, so it has not finished.{mend}")
    return str(folder / "final.ckpt")
