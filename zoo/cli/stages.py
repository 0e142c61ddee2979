"""`zoo fit`, `zoo validate` and `zoo test`, which LightningCLI parses."""

import argparse
from pathlib import Path

from zoo.cli.words import split, value_of
from zoo.recipes import Recipe, load_recipe, merged, read_settings

_LIGHTNING_FLAGS = ("ckpt_path", "verbose", "weights_only", "optimizer", "lr_scheduler")
_SWITCHES = ("-h", "--help", "--print_config")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    stage = parser.prog.removeprefix("zoo ")
    flags = [word for word in argv if word.partition("=")[0] in _SWITCHES]
    names, options = split([word for word in argv if word not in (*flags, "--wandb")])
    if len(names) > 1 or not (names or options or flags):
        raise ValueError(f"`zoo {stage}` takes one recipe. `zoo list` shows them.")
    out = None
    if stage != "fit" and names and (config := Path(names[0], "config.yaml")).is_file():
        recipe = load_recipe(config).overridden({"trainer": {"devices": 1, "num_nodes": 1}})
        recipe = recipe.overridden({"pretrained": None, "freeze_body": False})  # it needs no source
        flags.append(f"--ckpt_path={config.with_name('final.ckpt')}")
    else:
        recipe = load_recipe(names[0]) if names else Recipe("", {})
    for key, text in options:
        if key == "out":
            out = Path(text)
        elif key in ("config", "c"):
            settings = merged(recipe.config, read_settings(Path(text)))
            recipe = Recipe(recipe.name, settings, folder=recipe.folder or Path(text).parent)
        elif (
            key.partition(".")[0] in _LIGHTNING_FLAGS
            or key.endswith(("+", ".help"))
            or any(flag.startswith(f"--{key.rpartition('.')[0]}+") for flag in flags)
        ):
            flags.append(f"--{key}={text}")
        else:
            recipe = recipe.overridden({key: value_of(text)})

    from zoo.pretrained.tuning import with_source
    from zoo.training.lightning_cli import RecipeCLI

    flags.sort(key=lambda flag: flag in _SWITCHES)
    cli = RecipeCLI(stage, with_source(recipe), flags)
    cli.run(out, [stage, *argv], wandb="--wandb" in argv)
    return 0
