"""`zoo list`."""

import argparse

from zoo.recipes import load_recipe, shipped_recipes
from zoo.saving import cards, catalog

_KEY = """\
A twin that is not exact is an approximation, by the method named. Scores on reduced data are not
comparable with papers. `zoo list NAME` shows a model's card, with its data and its terms."""


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this pretrained model's card")
    if (name := parser.parse_args(argv).name) is not None:
        if name not in catalog.names():
            raise ValueError(catalog.unknown(name))
        print(cards.text(name, catalog.card(name)))
        return 0
    names = list(shipped_recipes())
    for name in names:
        print(f"{name:{max(map(len, names))}}  {load_recipe(name).config['description']}")
    print("", cards.overview({n: catalog.card(n) for n in catalog.names()}), "", _KEY, sep="\n")
    return 0
