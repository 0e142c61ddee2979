"""`zoo compare`."""

import argparse
import os
import sys
from pathlib import Path

from zoo.cli.words import split, value_of
from zoo.recipes import DEFAULT_RECIPES, load_recipe


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    if {"-h", "--help"}.intersection(argv):
        _describe(parser)
        parser.parse_args(["--help"])
    names, options = split([word for word in argv if word != "--wandb"])
    overrides = {key: value_of(text) for key, text in options}
    out = dict(options).get("out")
    overrides.pop("out", None)
    if key := next((key for key in overrides if key.endswith("+")), None):
        raise ValueError(
            f"`zoo compare` cannot append to a list. Give one value as --{key[:-1]} NAME, "
            "or all as a YAML list."
        )
    recipes = [load_recipe(name).overridden(overrides) for name in names or DEFAULT_RECIPES]

    from zoo.comparison.run import run_comparison

    results = run_comparison(
        recipes, Path(out) if out else None, argv=["compare", *argv], wandb="--wandb" in argv
    )
    for failure in results.failures:
        if os.environ.get("ZOO_DEBUG"):
            raise failure.error
        print(f"zoo: error: {failure.recipe}: {failure.message}", file=sys.stderr)
    return 1 if results.failures else 0


def _describe(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Any key of a recipe can be set, as in --trainer.max_epochs 5. "
        "`zoo fit RECIPE --help` lists them."
    )
    parser.add_argument(
        "recipes",
        nargs="*",
        metavar="RECIPE",
        help=f"a name from `zoo list`, or a YAML file (default: {' '.join(DEFAULT_RECIPES)})",
    )
    parser.add_argument("--out", metavar="DIR", help="default: a folder under runs/")
    parser.add_argument("--wandb", action="store_true", help="log to wandb too")
    parser.add_argument("--data.root", metavar="DIR", help="default: $ZOO_DATA, then your cache")
