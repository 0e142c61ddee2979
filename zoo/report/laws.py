"""Learning curves: the power law of each, and where a network overtakes its twin."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zoo.metric_specs import MetricSpec
from zoo.report.answer import predictor_name
from zoo.report.figures import digits, measured
from zoo.report.noise import Estimate
from zoo.report.results import Columns

Curve = list[Columns]
"""A predictor's rows, from the fewest training samples to the most."""
Differ = Callable[[Columns, Columns], bool]
"""Tells whether two rows' scores differ beyond noise."""

_FEWEST_SIZES = 3
_FARTHEST = 100
"""Times the most samples, beyond which two laws' crossing is not stated."""


class PowerLaw(NamedTuple):
    """error = scale * samples^(-exponent), with the exponent's standard error."""

    scale: float
    exponent: float
    stderr: float

    def at(self, samples: float) -> float:
        return self.scale * samples**-self.exponent

    def __str__(self) -> str:
        return measured(self.exponent, max(self.stderr, 1e-3), "")


class Overtaking(NamedTuple):
    """How the curves of a network and its twin lie to each other.

    Attributes:
        samples: Where they last cross within the measured sizes, or None.
        remarks: On noise, and on a crossing beyond those sizes.
    """

    text: str
    samples: float | None
    remarks: str


def curves_of(rows: Iterable[Columns]) -> dict[str, Curve]:
    """Return each predictor's, by its label without a method, which may change with the size."""
    curves: dict[str, Curve] = {}
    for row in rows:
        curves.setdefault(row["label"].partition(" (")[0], []).append(row)
    return {name: sorted(own, key=lambda r: r["train_samples"]) for name, own in curves.items()}


def split_of(row: Columns) -> str:
    """Return the split whose score a curve shows. `zoo fit` has no test score."""
    return "test" if "test" in row else "val"


def error_of(row: Columns, metric: MetricSpec) -> float | None:
    """Return what falls to zero as a predictor learns, if the metric tells."""
    score = row[split_of(row)]
    if metric.higher_is_better:
        return 1 - score if metric.is_share else None
    return None if metric.higher_is_better is None else score


def error_label(metric: MetricSpec) -> str:
    """Return the name of what `error_of` gives."""
    if not metric.higher_is_better:
        return metric.label
    return "error rate" if metric.name == "accuracy" else f"100% less the {metric.label}"


def power_law(curve: Curve, metric: MetricSpec) -> PowerLaw | None:
    """Fit log error = log scale - exponent * log samples, by least squares.

    The exponent's standard error is that from the residuals, but no less than the scores' own
    errors give. It takes three sizes, and errors above zero.
    """
    errors = np.array([error_of(row, metric) or 0 for row in curve])
    x = np.log([row["train_samples"] for row in curve])
    if len(set(x)) < _FEWEST_SIZES or errors.min() <= 0:
        return None
    y, centred = np.log(errors), x - x.mean()
    weights = centred / (centred @ centred)
    slope = weights @ y
    residuals = y - y.mean() - slope * centred
    own = np.array([row.get(f"{split_of(row)}_stderr", 0) for row in curve]) / errors
    variance = max(residuals @ residuals / (len(x) - 2) * (weights @ weights), weights**2 @ own**2)
    return PowerLaw(math.exp(y.mean() - slope * x.mean()), float(-slope), math.sqrt(variance))


def differ_unpaired(first: Columns, second: Columns) -> bool:
    """Return whether two scores differ beyond noise, as far as their standard errors tell."""
    split = split_of(first)
    variance = sum(row.get(f"{split}_stderr", 0) ** 2 for row in (first, second))
    return Estimate(first[split] - second[split], variance, math.inf).columns()["beyond_noise"]


def overtaking(
    curves: dict[str, Curve], metric: MetricSpec, differ: Differ = differ_unpaired
) -> Overtaking | None:
    """Set the network beside the kernel that validates best on the most samples, or the NTK."""
    twins = [curves[name] for name in ("NTK", "NNGP") if name in curves]
    network = curves.get("matched network") or curves.get("network")
    if not (twins and network) or metric.higher_is_better is None:
        return None
    sign = 1 if metric.higher_is_better else -1
    twin = max(twins, key=lambda own: sign * own[-1].get("val", -sign * math.inf))
    by_size = {row["train_samples"]: row for row in twin}
    pairs = [(own, by_size[n]) for own in network if (n := own["train_samples"]) in by_size]
    if len(pairs) < 2 or len({split_of(row) for pair in pairs for row in pair}) > 1:
        return None
    split, sizes = split_of(twin[0]), [own["train_samples"] for own, _ in pairs]
    gaps = [sign * (own[split] - theirs[split]) for own, theirs in pairs]
    errors = np.array([[error_of(row, metric) or 0 for row in pair] for pair in pairs])
    if errors.min() > 0:  # between two sizes each follows a power law
        gaps = np.log(errors[:, 1] / errors[:, 0]).tolist()

    names = predictor_name(network[-1]), predictor_name(twin[-1])
    span = f"from {sizes[0]:,} to {sizes[-1]:,} training samples"
    if not (clear := [at for at, pair in enumerate(pairs) if gaps[at] and differ(*pair)]):
        return Overtaking(f"T{names[0][1:]} is within noise of {names[1]}, {span}.", None, "")
    near = [f"{size:,}" for at, size in enumerate(sizes) if at not in clear]
    noise = f"Their gap is within noise at {' and '.join(near)} samples."
    noise = noise if near else "Their gap is beyond noise at every size."
    last = next(gap for gap in reversed(gaps) if gap)
    ahead, behind = names if last > 0 else names[::-1]
    # A lead counts as lost only if it has been beyond noise.
    if any(gaps[at] * last < 0 for at in clear):
        at = max(index for index, gap in enumerate(gaps) if gap * last < 0)
        samples = sizes[at] * (sizes[at + 1] / sizes[at]) ** (gaps[at] / (gaps[at] - gaps[at + 1]))
        verb = "overtakes" if clear[-1] > at else "catches up with"
        text = f"T{ahead[1:]} {verb} {behind} at about {_about(samples)} training samples"
        return Overtaking(f"{text}, between {sizes[at]:,} and {sizes[at + 1]:,}.", samples, noise)
    text = f"T{ahead[1:]} is ahead of {behind}{', or within noise of it' * bool(near)}, {span}."
    laws = [power_law(list(curve), metric) for curve in zip(*pairs, strict=True)]
    if last < 0 and laws[0] and laws[1] and (steeper := laws[0].exponent - laws[1].exponent) > 0:
        place = math.log(laws[0].scale / laws[1].scale) / steeper
        if 0 < place - math.log(sizes[-1]) < math.log(_FARTHEST):
            noise += f" If the power laws hold on, they cross at {_about(math.exp(place))} samples."
    return Overtaking(text, None, noise)


def law_rows(curves: dict[str, Curve], metric: MetricSpec) -> Iterator[Columns]:
    """Yield a row for each curve that has a power law."""
    for name, curve in curves.items():
        if law := power_law(curve, metric):
            sizes = {"fewest": curve[0]["train_samples"], "most": curve[-1]["train_samples"]}
            yield {"label": name, **law._asdict(), **sizes, "sizes": len(curve)}


def law_lines(rows: Sequence[Columns]) -> list[list[str]]:
    """Return such rows as text, after a header."""
    return [["predictor", "exponent", "scale", "sizes", "from", "to"]] + [
        [
            row["label"],
            str(PowerLaw(row["scale"], row["exponent"], row["stderr"])),
            digits(row["scale"], 3),
            *(f"{row[key]:,}" for key in ("sizes", "fewest", "most")),
        ]
        for row in rows
    ]


def _about(samples: float) -> str:
    return f"{float(f'{samples:.2g}'):,.0f}"
