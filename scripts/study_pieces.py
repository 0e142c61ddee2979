"""When do affine pieces beat constant ones? See docs/study-pieces.md."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from scipy import stats
from studying import Data, Ledger, Split, parse, print_table, small_cifar10, tensors_of
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional as F

import zoo
from datamodules import DataModule, Digits, Table
from zoo.report.pictures.canvas import STYLE, panels

BATCH, CLASSES, VALIDATIONS = 64, 10, 10
ACTIVATIONS = ("tanh", "relu")
RIVALS = {"constant": "equal parameters", "constant, longer": "equal time"}
SOURCES: dict[str, Callable[..., DataModule]] = {
    "yacht": partial(Table, "tabular/yacht.csv"),
    "concrete": partial(Table, "tabular/concrete.csv", split="random"),
    "digits": partial(Digits, view="vector"),
    "CIFAR-10": partial(
        small_cifar10, view="vector", max_train_samples=4000, max_test_samples=2000
    ),
}
Build = Callable[..., nn.Module]


@dataclass(frozen=True)
class Size:
    knots: tuple[int, ...] = (4, 16, 64)
    steps: int = 800
    seeds: int = 6
    rates: tuple[float, ...] = (0.003, 0.012, 0.05, 0.2)
    w_stds: tuple[float, ...] = (0.5, 1.5)


def network(inputs: int, outputs: int, knots: int, weight: Any, **options: Any) -> nn.Module:
    """With as many rows of weights, affine pieces are one fewer, and so have fewer parameters."""
    pieces = knots - (weight == "affine")
    return zoo.models.ContinuousMLP(inputs, outputs, pieces, weight=weight, **options)


def load(name: str, seeds: int) -> Data:
    """Each seed's own splits, along a first axis. Real targets get a deviation of 1."""
    parts = [tensors_of(SOURCES[name](seed=seed, val_fraction=0.2)) for seed in range(seeds)]
    splits = zip(*parts, strict=True)
    data = Data(*(Split(*map(torch.stack, zip(*split, strict=True))) for split in splits))
    if not data.train.y.is_floating_point():
        return data
    std, mean = torch.std_mean(data.train.y, dim=1, keepdim=True)
    return Data(*(Split(x, (y - mean) / std) for x, y in data))


def loss_of(outputs: Tensor, y: Tensor) -> Tensor:
    return (outputs - y).square().mean() if y.is_floating_point() else F.cross_entropy(outputs, y)


def error_of(outputs: Tensor, y: Tensor) -> Tensor:
    """The RMSE, or the share of wrong labels."""
    if y.is_floating_point():
        return loss_of(outputs, y).sqrt()
    return (outputs.argmax(1) != y).float().mean()


def step_seconds(build: Build, x: Tensor, y: Tensor, steps: int) -> dict[str, float]:
    """The CPU time of one network's step in a plain loop. The two kinds take turns."""
    rounds: dict[str, list[float]] = {"affine": [], "constant": []}
    for _, (weight, times) in itertools.product(range(7), rounds.items()):
        model = build(weight)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        start = time.process_time()
        for rows in torch.randint(len(x), (steps, BATCH)):
            optimizer.zero_grad()
            loss_of(model(x[rows]), y[rows]).backward()
            optimizer.step()
        times.append((time.process_time() - start) / steps)
    return {weight: statistics.median(times) for weight, times in rounds.items()}


def tune(build: Build, data: Data, size: Size, steps: int) -> dict[str, list[float]]:
    """For each seed, the errors of the setting and the step that are best on its validation split.

    All seeds and settings train side by side under `vmap`. They share nothing but that, because
    Adam treats each weight on its own.
    """
    torch.manual_seed(0)
    settings = list(itertools.product(size.rates, size.w_stds))
    states = [
        stack_module_state([build(w_std=w_std) for _ in range(size.seeds)])[0]
        for _, w_std in settings
    ]
    groups = [
        {"params": list(state.values()), "lr": rate}
        for state, (rate, _) in zip(states, settings, strict=True)
    ]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model, seeds = build(), torch.arange(size.seeds)

    def of_each(measure: Callable, x: Tensor, y: Tensor) -> Tensor:
        """[seeds, settings]."""
        weights = {name: torch.stack([state[name] for state in states], 1) for name in states[0]}
        one = lambda weights, x, y: measure(functional_call(model, weights, x), y)  # noqa: E731
        return vmap(vmap(one, in_dims=(0, None, None)))(weights, x, y)

    def criterion(outputs: Tensor, y: Tensor) -> Tensor:
        """The loss only breaks ties between counts of wrong labels."""
        return (error_of(outputs, y) + 1e-4 * loss_of(outputs, y).tanh()).nan_to_num(math.inf)

    best = {name: torch.full((size.seeds,), math.inf) for name in ("val", "test", "rate")}
    stops = {math.ceil(steps * (part + 1) / VALIDATIONS) for part in range(VALIDATIONS)}
    for step in range(1, steps + 1):
        rows = seeds[:, None], torch.randint(data.train.x.shape[1], (size.seeds, BATCH))
        optimizer.zero_grad()
        of_each(loss_of, data.train.x[rows], data.train.y[rows]).sum().backward()
        optimizer.step()
        schedule.step()
        if step not in stops:
            continue
        with torch.no_grad():
            val, chosen = of_each(criterion, *data.val).min(1)
            for seed in (val < best["val"]).nonzero()[:, 0]:
                weights = {name: value[seed] for name, value in states[chosen[seed]].items()}
                outputs = functional_call(model, weights, data.test.x[seed])
                best["val"][seed], best["rate"][seed] = val[seed], settings[chosen[seed]][0]
                best["test"][seed] = error_of(outputs, data.test.y[seed])
    return {name: values.tolist() for name, values in best.items()}


def measure(name: str, data: Data, activation: str, size: Size, ledger: Ledger) -> dict[Any, Any]:
    """Each contestant at each number of knots, and at the number that validation chooses."""
    (x, y), results = (part[0] for part in data.train), {}
    outputs = y.shape[1] if y.is_floating_point() else CLASSES
    for knots in size.knots:
        build = partial(network, x.shape[1], outputs, knots, activation=activation)
        key = f"{name}, {activation}, {knots} knots"
        seconds = ledger.get(f"{key}: step", step_seconds, build, x, y, size.steps // 20)
        longer = round(size.steps * seconds["affine"] / seconds["constant"])
        contestants = {
            "affine": (partial(build, "affine"), data, size, size.steps),
            "constant": (partial(build, "constant"), data, size, size.steps),
            "constant, longer": (partial(build, "constant"), data, size, longer),
        }
        results[knots] = {"seconds": seconds} | {
            who: ledger.get(f"{key}: {who}", tune, *given) for who, given in contestants.items()
        }
    sizes = list(results.values())
    return results | {"tuned": {who: best_of([s[who] for s in sizes]) for who in contestants}}


def best_of(runs: list[dict[str, list[float]]]) -> dict[str, list[float]]:
    chosen = np.argmin([run["val"] for run in runs], axis=0)
    return {key: [runs[at][key][seed] for seed, at in enumerate(chosen)] for key in runs[0]}


def excess(cell: dict[str, Any], rival: str) -> tuple[float, float, bool]:
    """Affine's mean error over its rival's, less 1; its standard error; whether 0 is ruled out.

    The two share each seed's splits, so the error is the paired one of a ratio of means.
    """
    ours, theirs = np.array(cell["affine"]["test"]), np.array(cell[rival]["test"])
    ratio = ours.mean() / theirs.mean()
    error = stats.sem(ours - ratio * theirs) / theirs.mean()
    return ratio - 1, error, abs(ratio - 1) > stats.t.ppf(0.975, len(ours) - 1) * error


def print_results(results: dict[tuple[str, str], dict], size: Size) -> None:
    def shown(cell: dict[str, Any], rival: str) -> str:
        value, error, is_clear = excess(cell, rival)
        text = f"{100 * value:+.1f} ± {100 * error:.1f}"
        return f"**{text}**" if is_clear else text

    columns = [f"{knots} knots" for knots in size.knots]
    for rival, title in RIVALS.items():
        print_table(
            [f"{title}: affine's excess error, %", *columns, "size tuned too"],
            (
                [", ".join(case), *(shown(cell, rival) for cell in cells.values())]
                for case, cells in results.items()
            ),
        )
    rows = []
    for case, cells in results.items():
        errors = [cells["tuned"][who]["test"] for who in ("affine", *RIVALS)]
        times = [cells[knots]["seconds"] for knots in size.knots]
        ratios = [time["affine"] / time["constant"] for time in times]
        rows.append(
            [
                ", ".join(case),
                *(f"{np.mean(error):.3f} ± {stats.sem(error):.3f}" for error in errors),
                f"{min(ratios):.1f} to {max(ratios):.1f}",
            ]
        )
    print_table(["test error, size tuned", "affine", *RIVALS, "affine's time a step"], rows)
    print("\nHow often validation chose the lowest rate, and the highest:")
    for who in ("affine", *RIVALS):
        rates = [cells[knots][who]["rate"] for cells in results.values() for knots in size.knots]
        shares = (np.isclose(rates, rate).mean() for rate in (min(size.rates), max(size.rates)))
        print("{}: {:.0%}, {:.0%}".format(who, *shares))


@mpl.rc_context(STYLE)
def draw(results: dict[tuple[str, str], dict], size: Size, file: Path) -> None:
    names = list(dict.fromkeys(name for name, _ in results))
    figure, axes = panels(2, len(names), 2.1, 2, sharex=True, sharey="col")
    for (name, activation), cells in results.items():
        ax = axes[ACTIVATIONS.index(activation), names.index(name)]
        ax.axhline(0, color="grey", linewidth=0.8)
        for (rival, title), shift in zip(RIVALS.items(), (0.93, 1.07), strict=True):
            value, error, _ = 100 * np.array([excess(cells[k], rival) for k in size.knots]).T
            ax.errorbar(shift * np.array(size.knots), value, error, fmt="o-", ms=3, label=title)
        ax.set(title=f"{name}, {activation}", xscale="log")
        ax.set_xticks(size.knots, map(str, size.knots))
        ax.minorticks_off()
    for ax in axes[-1]:
        ax.set_xlabel("knots")
    figure.supylabel("affine's excess test error, %", fontsize="medium")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(file)


def main(argv: Sequence[str] | None = None) -> dict[tuple[str, str], dict]:
    out, quick = parse(__doc__, "study-pieces", argv)
    size = Size((4, 16), steps=20, seeds=2, rates=(1e-5, 0.05), w_stds=(1,)) if quick else Size()
    ledger, data = Ledger(out / "measurements.json", asdict(size)), cache(load)
    results = {
        (name, activation): measure(name, data(name, size.seeds), activation, size, ledger)
        for name, activation in itertools.product(["digits"] if quick else SOURCES, ACTIVATIONS)
    }
    print_results(results, size)
    draw(results, size, out / "study-pieces.png")
    return results


if __name__ == "__main__":
    main()
