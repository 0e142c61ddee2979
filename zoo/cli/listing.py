"""`zoo list`."""

import argparse

from zoo.recipes import load_recipe, shipped_recipes


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.parse_args(argv)
    names = list(shipped_recipes())
    for name in names:
        print(f"{name:{max(map(len, names))}}  {load_recipe(name).config['description']}")
    return 0
