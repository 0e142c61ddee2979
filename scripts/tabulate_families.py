"""Write the table of docs/figures-shapes.md from the `results.json` of the nine recipes.

    zoo compare --out nine RECIPE...
    python scripts/tabulate_families.py nine/results.json [MORE.json ...]

A network that none of them has trained is the shipped one, with the score of its card.
"""

import argparse
import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

from zoo.saving import catalog

PAGE = Path(__file__).parents[1] / "docs/figures-shapes.md"
COLUMNS = ("CIFAR-10, accuracy", "ModelNet10, accuracy", "Darcy, relative L2 error")
FAMILIES = {
    "continuous MLP": (
        "cifar10/continuous-mlp",
        "modelnet10/continuous-mlp",
        "darcy/continuous-mlp",
    ),
    "continuous convolution": ("cifar10/pccn", "modelnet10/pccn", "darcy/pccn"),
    "function machine": ("cifar10/functional", "modelnet10/functional", "darcy/operator"),
}
LINES = ("network", "NTK", "NNGP", "their method", "samples")
NOT_RUN = "not run"

Row = dict[str, Any]


def score(row: Row) -> str:
    if row["metric"] == "accuracy":
        return f"{row['test']:.1%} ± {100 * row['test_stderr']:.1f}"
    return f"{row['test']:.3f} ± {row['test_stderr']:.3f}"


def samples(row: Row) -> str:
    return f"{row['train_samples']:,} / {row['test_samples']:,}"


def twin_score(row: Row) -> str:
    error = row.get("centred_error", row.get("kernel_error"))
    return score(row) + ("" if error is None else f" ({error:.0%})")


def method(row: Row) -> str:
    rank = row.get("n_components") or row.get("landmarks") or row.get("rank")
    return f"{row['method']}, rank {rank:,}" if rank else row["method"]


def cell(recipe: str, rows: list[Row]) -> tuple[str, ...]:
    """One entry for each of `LINES`."""
    own = [row for row in rows if row["recipe"] == recipe and row["predictor"] != "baseline"]
    found = {row["predictor"]: row for row in own}
    if len(found) < len(own):
        raise SystemExit(f"{recipe} has a predictor twice among the results")
    if len({(row["model"], samples(row)) for row in own}) > 1:
        raise SystemExit(f"The twins of {recipe} differ from its network in their model or samples")
    network = f"**{score(found['network'])}**" if "network" in found else NOT_RUN
    twins = [found.get(kind) for kind in ("ntk", "nngp")]
    scores = [twin_score(twin) if twin else NOT_RUN for twin in twins]
    methods = "; ".join(dict.fromkeys(map(method, filter(None, twins))))
    return network, *scores, methods, samples(own[0]) if own else ""


def table(rows: list[Row]) -> str:
    lines = [("", *COLUMNS), ("---",) * 4]
    for family, recipes in FAMILIES.items():
        lines.append((f"**{family}**", *(f"`{recipe}`" for recipe in recipes)))
        lines += zip(LINES, *(cell(recipe, rows) for recipe in recipes), strict=True)
    for recipes in zip(*FAMILIES.values(), strict=True):
        networks = [row for row in rows if row["recipe"] in recipes and row["label"] == "network"]
        if len({(row["metric"], row["test_samples"]) for row in networks}) > 1:
            raise SystemExit(f"The networks of {recipes} differ in their metric or test set")
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    rows = [
        row for file in parser.parse_args().results for row in json.loads(file.read_text())["rows"]
    ]
    trained = {row["recipe"] for row in rows if row["predictor"] == "network"}
    shipped = set(catalog.names()).intersection(chain(*FAMILIES.values())) - trained
    rows += [catalog.card(name)["rows"][0] for name in shipped]
    before, after = re.split(
        r"(?<=<!-- table -->\n\n).*(?=\n<!-- end -->)", PAGE.read_text(), flags=re.S
    )
    PAGE.write_text(before + table(rows) + after)


if __name__ == "__main__":
    main()
