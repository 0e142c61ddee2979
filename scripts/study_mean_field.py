"""Does training depend on the pieces, and how fast do more of them converge? On kin8nm.

See docs/figures-continuous.md.
"""

import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
import torch
from study_mup import OPTIMIZERS, around_the_best, best_powers
from studying import Ledger, Split, parse, print_table
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR

import zoo
from zoo.models import ContinuousMLP
from zoo.report.pictures.canvas import STYLE, label_log_axis, panels

BATCH, LENGTH, MARKS = 64, 0.05, 6
POWERS = {"SGD": range(-12, 8), "Adam": range(-11, 4)}
KINDS = "mean-field", "correlated", "muP from 64", "standard"

Case = tuple[str, str]
"""One of the kinds, and an optimiser's name."""


class Sweep(NamedTuple):
    """For each number of pieces: the last loss by rate, its best, and the curve at the first's."""

    rates: list[list[list[float]]]
    best: list[int]
    curves: np.ndarray


@dataclass(frozen=True)
class Size:
    pieces: tuple[int, ...] = (64, 256, 1024, 4096)
    steps: int = 300
    seeds: int = 3


def kin8nm() -> Split:
    """The first published split's training rows, standardised."""
    folder = Path(os.environ.get("ZOO_DATA", "data"), "uci-regression/kin8nm/data")
    rows = np.loadtxt(folder / "data.txt")[np.loadtxt(folder / "index_train_0.txt").astype(int)]
    values = torch.tensor((rows - rows.mean(0)) / rows.std(0)).float()
    return Split(values[:, :-1], values[:, -1:])


def build(kind: str, pieces: int, seed: int, **options: object) -> ContinuousMLP:
    torch.manual_seed(seed)
    if kind == "correlated":
        options["correlation_length"] = LENGTH
    elif kind == "mean-field":
        options["parameterization"] = kind
    model = zoo.create_model(
        "continuous-mlp", in_features=8, out_features=1, width=pieces, activation="relu", **options
    )
    return zoo.parameterize(model, "mup", base=64) if kind == "muP from 64" else model  # type: ignore[return-value]


def train(
    model: ContinuousMLP, optimizer_name: str, power: int, data: Split, steps: int, seed: int
) -> list[float]:
    """Return the mean training loss in each sixth of the steps, under our tasks' schedule."""
    optimizer = OPTIMIZERS[optimizer_name](model.parameters(), 2.0**power)
    rise = max(steps // 20, 1)
    fall = (1 + np.cos(np.linspace(0, np.pi, steps - rise + 1))) / 2
    shares = [*np.arange(1, rise + 1) / rise, *fall]
    schedule = LambdaLR(zoo.with_mup_rates(optimizer, model), lambda step: float(shares[step]))
    generator, losses = torch.Generator().manual_seed(seed), np.full(steps, 1e3)
    for step, rows in enumerate(torch.randint(len(data.y), (steps, BATCH), generator=generator)):
        if not (loss := F.mse_loss(model(data.x[rows]), data.y[rows])) < 1e9:  # NaN too
            break
        losses[step] = loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return losses.reshape(MARKS, -1).mean(1).tolist()


def curve(case: Case, pieces: int, data: Split, size: Size, power: int) -> list[float]:
    """Return the loss curve at the rate 2^power, as a mean over the seeds."""
    runs = [
        train(build(case[0], pieces, seed), case[1], power, data, size.steps, seed)
        for seed in range(size.seeds)
    ]
    return np.mean(runs, 0).tolist()


def sweep(case: Case, data: Split, size: Size, ledger: Ledger) -> Sweep:
    def at(pieces: int, power: int) -> list[float]:
        name = f"{', '.join(case)}, {pieces} pieces, 2^{power}"
        return ledger.get(name, curve, case, pieces, data, size, power)

    rates = [
        around_the_best(lambda power, n=n: at(n, power)[-1], POWERS[case[1]])  # type: ignore[misc]
        for n in size.pieces
    ]
    best = best_powers({"losses": rates})
    return Sweep(rates, best, np.array([at(n, best[0]) for n in size.pieces]))


def errors(weight: str, data: Split, size: Size) -> list[float]:
    """Train a smooth layer, and return its error at more and more pieces, against far more."""
    squares = []
    for seed in range(size.seeds):
        model = build("correlated", 64, seed, weight=weight)
        train(model, "Adam", -4, data, size.steps, seed)
        model, x = model.double().eval().requires_grad_(False), data.x[:100].double()
        limit = model.with_width(8 * size.pieces[-1])(x)
        squares.append([F.mse_loss(model.with_width(n)(x), limit).item() for n in size.pieces])
    return np.sqrt(np.mean(squares, 0)).tolist()


@mpl.rc_context(STYLE)
def draw(results: dict[Case, Sweep], size: Size, file: Path) -> None:
    figure, axes = panels(2 * len(OPTIMIZERS), len(KINDS), 2.5, 1.9, sharey=True)
    colours = mpl.colormaps["viridis"](np.linspace(0.85, 0, len(size.pieces)))
    steps = (np.arange(MARKS) + 0.5) * size.steps / MARKS
    for (kind, optimizer), found in results.items():
        at = 2 * list(OPTIMIZERS).index(optimizer)
        above, below = axes[at : at + 2, KINDS.index(kind)]
        for pieces, colour, rates, best, losses in zip(size.pieces, colours, *found, strict=True):
            above.plot(*zip(*rates, strict=True), color=colour)
            above.plot(best, dict(rates)[best], "o", color=colour, ms=4)
            below.plot(steps, losses, color=colour, label=f"{pieces:,} pieces")
        above.set(title=f"{kind}, {optimizer}", xlabel="log₂ of the learning rate")
        above.locator_params("x", integer=True)
        label = f"step, at the rate {2.0 ** found.best[0]:.3g}"
        below.set(xlabel=label, yscale="log", ylim=(0.07, 1.5))
    label_log_axis(axes[0, 0].yaxis)
    figure.supylabel("training loss", fontsize="medium")
    figure.legend(*axes[1, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(file)


def main(argv: Sequence[str] | None = None) -> None:
    out, quick = parse(__doc__, "study-mean-field", argv)
    size = Size((64, 128), steps=MARKS, seeds=1) if quick else Size()
    ledger, data = Ledger(out / "measurements.json", asdict(size)), kin8nm()
    results = {c: sweep(c, data, size, ledger) for c in itertools.product(KINDS, OPTIMIZERS)}
    print_table(
        ["kind", "optimiser", "log₂ of the best rate", "last loss at the first's", "largest ratio"],
        (
            [
                *case,
                ", ".join(map(str, found.best)),
                ", ".join(f"{loss:.3f}" for loss in found.curves[:, -1]),
                f"{(found.curves.max(0) / found.curves.min(0)).max():.4g}",
            ]
            for case, found in results.items()
        ),
    )
    falls = {w: ledger.get(f"{w}: errors", errors, w, data, size) for w in ("affine", "mlp")}
    print_table(
        ["weight", *(f"{n:,} pieces" for n in size.pieces), "slope"],
        (
            [w, *(f"{e:.1e}" for e in own), f"{np.polyfit(*np.log([size.pieces, own]), 1)[0]:.2f}"]
            for w, own in falls.items()
        ),
    )
    draw(results, size, out / "mean-field.png")


if __name__ == "__main__":
    main()
