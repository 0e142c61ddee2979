"""Cards as Markdown, laid out so that a terminal shows it as it is. Nothing here imports torch."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.metric_specs import metric_spec

Row = Mapping[str, Any]
"""As in `results.json`."""

_WIDTH = 100


def overview(cards: Mapping[str, Mapping[str, Any]]) -> str:
    """A line for each model, beside its twin and the network that the twin is to be held to."""
    header = ["pretrained model", "metric", "score", "matched", "NTK", "NNGP", "twin limited to"]
    lines = []
    for name, card in cards.items():
        rows = card["rows"]
        own, matched = rows[0], {row["predictor"]: row for row in rows if row["matched"]}
        scores = [_score(matched.get(kind), "test") for kind in ("network", "ntk", "nngp")]
        twin = matched.get("ntk") or matched.get("nngp")
        lines.append([name, _label(own["metric"]), _score(own, "test"), *scores, _how(card, twin)])
    return _table([header, *lines])


def text(name: str, card: Mapping[str, Any], level: int = 1) -> str:
    rows, own = card["rows"], card["rows"][0]
    packages = ", ".join(f"{package} {version}" for package, version in card["packages"].items())
    facts = {
        "Recipe": f"`{card['recipe']}`, with seed {card['seed']}, on {packages}.",
        "Network": f"`{own['model']}`, with {own['parameters']:,} parameters.",
        "Data": card["data"],
        "Terms": card["terms"],
        "Limits": card["limits"],
    }
    parts = [
        f"{'#' * level} {name}",
        _wrapped(card["summary"]),
        "\n".join(_wrapped(f"- **{key}.** {value}", "  ") for key, value in facts.items()),
        _scores(rows),
        _wrapped(" ".join([*card["notes"], *_changes(card["twin_changes"])])),
    ]
    return "\n\n".join(filter(None, parts))


def test_sets(row: Row) -> list[str]:
    """Its own, and any at other resolutions."""
    return [key for key in row if key == "test" or key.removeprefix("test_").isdigit()]


def _scores(rows: Sequence[Row]) -> str:
    tests, metric = test_sets(rows[0]), rows[0]["metric"]
    names = [_label(metric), *(f"at {key.removeprefix('test_')}" for key in tests[1:])]
    lines = [["predictor", "train samples", "test samples", *names]]
    for row in rows:
        label = "this network" if row is rows[0] else row["label"]
        label += f" (`{row['model']}`)" * (row["model"] != rows[0]["model"])
        counts = [f"{row[key]:,}" for key in ("train_samples", "test_samples")]
        lines.append([label, *counts, *(_score(row, key, with_error=True) for key in tests)])
        for name, scores in row.get("baselines", {}).items():
            lines.append([name, "", counts[1], *(_score(scores, key, metric) for key in tests)])
    return _table(lines)


def _score(row: Row | None, key: str, metric: str = "", with_error: bool = False) -> str:
    if row is None or key not in row:
        return ""
    error = row.get(f"{key}_stderr") if with_error else None
    return metric_spec(metric or row["metric"]).format(row[key], error)


def _label(metric: str) -> str:
    spec = metric_spec(metric)
    return spec.short_label or spec.label


def _how(card: Mapping[str, Any], twin: Row | None) -> str:
    own = card["rows"][0]
    if twin is None:
        return "no twin"
    counts = twin["train_samples"], own["train_samples"]
    caps = ["a simpler net"] * any(key.startswith("model.") for key in card["twin_changes"])
    caps += ["{:,} of {:,} samples".format(*counts)] * (counts[0] != counts[1])
    caps += [f"{points:,} points"] if (points := card["twin_points"]) else []
    caps += [f"rank {twin['rank']}"] if "rank" in twin else []
    return ", ".join(caps) or "nothing"


def _changes(changes: Mapping[str, Any]) -> list[str]:
    listed = ", ".join(f"`{key}={value!r}`".replace(" ", "") for key, value in changes.items())
    return [f"The twin and its matched network differ from the recipe by {listed}."] * bool(listed)


def _wrapped(paragraph: str, indent: str = "") -> str:
    options: dict[str, Any] = {"break_on_hyphens": False, "break_long_words": False}
    return textwrap.fill(paragraph, _WIDTH, subsequent_indent=indent, **options)


def _table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    header, *rest = (f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
    return "\n".join([header, f"|{'|'.join('-' * (width + 2) for width in widths)}|", *rest])
