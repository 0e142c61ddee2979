"""`zoo compare`."""

import argparse
import difflib
import re

from zoo.cli.endings import finish_study, tell
from zoo.cli.overrides import CommandLine, whole
from zoo.recipes import DEFAULT_RECIPES, load_recipe
from zoo.runtime.documents import Keywords
from zoo.runtime.starting import starting

_SWITCHES = "--wandb", "--explain", "--trust_code"
_COUNTS = "iterations", "splits", "folds", "subsets"
_OPTIONS = *_SWITCHES, *(f"--{name}" for name in _COUNTS), "--widths", "--config", "--out"
_OPTIONS += "--vary", "--jobs", "--seeds"


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    if {"-h", "--help"}.intersection(argv):
        _describe(parser)
        parser.parse_args(["--help"])
    words, widths = _without_widths(argv)
    line = CommandLine(words, _SWITCHES)
    typed = dict(line.options)
    counts: Keywords = {key: whole(typed.pop(key)) for key in _COUNTS if key in typed}
    counts["seeds"] = line.seeds
    if key := next((key for key in typed if key.endswith("+")), None):
        raise ValueError(
            f"`zoo compare` cannot append to a list. Give one value as --{key[:-1]} NAME, "
            "or all as a YAML list."
        )
    recipes = [line.applied(load_recipe(name), typed) for name in line.names or DEFAULT_RECIPES]

    with starting():
        from zoo.comparison.options import Options
        from zoo.comparison.run import run_comparison
        from zoo.comparison.studies.commands import Comparisons
        from zoo.comparison.variations import Subject
        from zoo.training.tracking.runs import Tracker

    subjects, options = list(map(Subject, recipes)), Options("--explain" in argv, widths, **counts)
    command, wandb = ["compare", *argv], "--wandb" in argv
    if line.is_study:
        return finish_study(Comparisons(subjects, options, **line.of_study(command), wandb=wandb))
    tracker = Tracker() if wandb else None
    return tell(run_comparison(subjects, line.out, options, command, tracker).failures)


def _without_widths(argv: list[str]) -> tuple[list[str], list[int | str]]:
    """`--widths` takes all the numbers that follow it, with or without commas and brackets."""
    words, widths, rest = [], list[int | str](), list(argv)
    while rest:
        flag, _, text = (word := rest.pop(0)).partition("=")
        if meant := _meant(flag):
            raise ValueError(f"There is no option {flag}. Did you mean {meant}?")
        if flag != "--widths":
            words.append(word)
            continue
        while rest and re.fullmatch(r"[-\d\s.,\[\]]+", rest[0]):
            text += f" {rest.pop(0)}"
        if not (found := re.findall(r"[^\s,\[\]]+", text)):
            raise ValueError("--widths needs numbers, as in --widths 64 128 256")
        widths += map(whole, found)
    return words, widths


def _meant(flag: str) -> str:
    """For a near miss of this command's own options. A recipe's keys get their own suggestions."""
    if not flag.startswith("--") or "." in flag or flag in _OPTIONS:
        return ""
    others = {"--seed": "--seeds N or --seed_everything", "--width": "--widths or --model.width"}
    return others.get(flag) or "".join(difflib.get_close_matches(flag.lower(), _OPTIONS, 1, 0.8))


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
    parser.add_argument(
        "--explain", action="store_true", help="split the gap to the NTK into measured steps"
    )
    parser.add_argument(
        "--iterations", metavar="N", help="the most for each fit of --explain (default: 1000)"
    )
    parser.add_argument(
        "--vary",
        metavar="KEY=a,b,c",
        action="append",
        help="a study, with a run for each combination of values. --seeds, --widths and --subsets "
        "are then keys too. The tasks of a SLURM array share the runs",
    )
    parser.add_argument("--jobs", metavar="N", help="make N runs of a study at once, one a GPU")
    parser.add_argument("--widths", nargs="+", metavar="W", help="train at these widths too")
    parser.add_argument("--seeds", metavar="N", help="train each network from N seeds")
    parser.add_argument("--splits", metavar="N", help="run everything on N random splits")
    parser.add_argument("--folds", metavar="K", help="K-fold cross-validation; --splits repeats it")
    parser.add_argument("--subsets", metavar="N", help="fit on 1/2, 1/4, ... 1/2^N of the samples")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of keys for every recipe")
    parser.add_argument("--wandb", action="store_true", help="log to wandb too")
    parser.add_argument(
        "--trust_code", action="store_true", help="let a run folder run the code it holds or names"
    )
    parser.add_argument("--data.root", metavar="DIR", help="default: $ZOO_DATA, then your cache")
