"""Test accuracy against CPU time on CIFAR-10, for features and for three other ways to a twin.

A point of `features` is one whole `zoo compare cifar10/blurred-convnet`, from the start of Python
to the saved twin. A rival's is only its fit and its predictions. Each rival first chooses its
network on validation images, among candidates that are given the same work.

A second run measures only what is missing. The largest rank takes 13 GB.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import torch
from studying import Data, Ledger, Split, print_table, tensors_of
from torch import Tensor, nn
from torch.nn import functional as F

import zoo
from datamodules import CIFAR10
from zoo.layers import fit_layers
from zoo.layers.simd import HAS_BFLOAT16
from zoo.report.pictures.canvas import STYLE, label_log_axis, panels
from zoo.tasks.classification import centred_one_hot

RECIPE = "cifar10/blurred-convnet"
RANKS = 1152, 9216, 73728
Point = dict[str, Any]


def features(out: Path, kind: str, activation: str, rank: int) -> Point:
    """Fit one kernel on all 50,000 images, some of which choose the ridge first."""
    folder = out / f"{activation}-{kind}-{rank}"
    shutil.rmtree(folder, ignore_errors=True)  # a run that continued would leave out some time
    settings = {"predictors": kind, "model.activation": activation, "data.val_fraction": 0}
    settings |= {"twin.solver": "features", "twin.n_components": rank, "out": folder}
    words = [f"--{key}={value}" for key, value in settings.items()]
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "zoo", "compare", RECIPE, *words])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run in {folder} failed")
    (row,) = json.loads((folder / "results.json").read_text())["rows"]
    return {
        "size": f"{activation} {kind.upper()}, {rank:,} features",
        "accuracy": row["test"],
        "seconds": usage.ru_utime + usage.ru_stime,
        "wall": time.monotonic() - start,
        "bytes": 1024 * usage.ru_maxrss,
        "row": row,
    }


@cache
def images(zca: float | None) -> Data:
    return tensors_of(CIFAR10(zca=zca, val_fraction=0.02))


def accuracy(outputs: Tensor, split: Split) -> float:
    return (outputs.argmax(1) == split.y).double().mean().item()


class ConvKernel(NamedTuple):
    """The NTK of a `ConvNet` on whitened images, which are averaged down to `side` pixels.

    The recipe's own exact kernel is no rival: a minute gives less than one row of its test matrix.
    """

    side: int
    depth: int
    readout: str

    def scored(self, nystrom: bool, seconds: float, is_test: bool) -> Point:
        """With as many samples or landmarks as the final run's entries take `seconds` for."""
        data = images(1e-4)
        train, val, test = (Split(F.adaptive_avg_pool2d(x, self.side), y) for x, y in data)
        kernel = zoo.infinite_width(
            zoo.models.ConvNet(train.x.shape[1:], 10, 64, self.depth, 3, self.readout)
        )
        kernel(train.x[:16], val.x[:16])  # compiles the loops
        start = time.process_time()
        kernel(train.x[:256], val.x[:256])
        entries = seconds * 256**2 / (time.process_time() - start)
        if nystrom:  # choosing takes a fifth of the samples, at as many landmarks
            size = round(entries / (len(train.x) + len(test.x)))
            count, options = len(train.x) // (1 if is_test else 5), {"landmarks": size}
        else:  # size^2 / 2 + size * tests = entries
            size = count = round((len(test.x) ** 2 + 2 * entries) ** 0.5 - len(test.x))
            options = {}
        split, start = test if is_test else val, time.process_time()
        regressor = zoo.KernelRegressor(
            kernel, solver="nystrom" if nystrom else "cholesky", **options
        )
        regressor.fit(train.x[:count], centred_one_hot(train.y[:count], 10))
        return {
            "size": f"{size:,} {'landmarks' if nystrom else 'images'}",
            "accuracy": accuracy(regressor.predict(split.x), split),
            "seconds": time.process_time() - start,
        }


class RandomNetwork(NamedTuple):
    """The recipe's network with random weights, whose last hidden layer is regressed on."""

    activation: str
    gamma: float
    width: int

    @torch.no_grad()
    def scored(self, channels: int, is_test: bool) -> Point:
        train, val, test = images(None)
        train = train if is_test else Split(train.x[:5000], train.y[:5000])
        torch.manual_seed(0)
        split, start = test if is_test else val, time.process_time()
        options = self._asdict() | {"growth": channels / self.width}
        network = fit_layers(zoo.models.BlurredConvNet((3, 32, 32), 10, **options), train.x[:2048])
        network.eval().readout = nn.Identity()
        with torch.autocast("cpu", enabled=HAS_BFLOAT16):
            x, new = (torch.cat([network(x).float() for x in s.x.split(8)]) for s in (train, split))
        linear = zoo.infinite_width(nn.Linear(x.shape[1], 10, bias=False))
        regressor = zoo.KernelRegressor(linear, "nngp", solver="features", n_components=x.shape[1])
        regressor.fit(x, centred_one_hot(train.y, 10))
        return {
            "size": f"{x.shape[1]:,} features",
            "accuracy": accuracy(regressor.predict(new), split),
            "seconds": time.process_time() - start,
        }


KERNELS = [
    ConvKernel(32, 3, "flatten"),
    ConvKernel(16, 5, "flatten"),
    ConvKernel(8, 2, "gap"),
    ConvKernel(8, 4, "gap"),
]
NETWORKS = [
    RandomNetwork("gaussian", 2.5, 64),
    RandomNetwork("gaussian", 1.0, 64),
    RandomNetwork("gaussian", 1.0, 32),
    RandomNetwork("relu", 1.0, 64),
]


def rival(
    ledger: Ledger, name: str, candidates: Sequence, scored: Callable[..., Point], sizes: Sequence
) -> list[Point]:
    """Choose a candidate at the first size, and test it at each."""

    def validated(candidate: object) -> float:
        return ledger.get(f"{name}: {candidate}", scored, candidate, sizes[0], False)["accuracy"]

    best = max(candidates, key=validated)
    points = (ledger.get(f"{name}: {best} at {size}", scored, best, size, True) for size in sizes)
    return [point | {"size": f"{point['size']} of {best}"} for point in points]


def rivals(ledger: Ledger) -> dict[str, list[Point]]:
    def of_kernel(nystrom: bool, kernel: ConvKernel, seconds: float, is_test: bool) -> Point:
        return kernel.scored(nystrom, seconds, is_test)

    plans = {
        "random features": (NETWORKS, RandomNetwork.scored, (128, 512)),
        "Nystrom on samples": (KERNELS, partial(of_kernel, True), (20, 60)),
        "exact kernel": (KERNELS, partial(of_kernel, False), (20, 60)),
    }
    return {name: rival(ledger, name, *plan) for name, plan in plans.items()}


@mpl.rc_context(STYLE)
def draw(curves: dict[str, list[Point]], file: Path) -> None:
    figure, ((ax,),) = panels(1, 1, 6, 3.4)
    for (name, points), marker in zip(curves.items(), "os^D", strict=False):
        minutes = [point["seconds"] / 60 for point in points]
        ax.plot(minutes, [100 * point["accuracy"] for point in points], marker=marker, label=name)
    ax.set(xscale="log", xlabel="CPU minutes", ylabel="CIFAR-10 test accuracy, %")
    label_log_axis(ax.xaxis, (1, 2, 5))
    ax.grid(alpha=0.3)
    ax.legend(loc="lower right")
    figure.savefig(file)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-features"), metavar="DIR")
    parser.add_argument("--ranks", type=int, nargs="*", default=RANKS)
    parser.add_argument("--kind", choices=("nngp", "ntk"), default="nngp")
    parser.add_argument("--activation", choices=("gaussian", "relu"), default="gaussian")
    parser.add_argument("--rivals", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(argv)
    out, twin = options.out, (options.kind, options.activation)
    out.mkdir(parents=True, exist_ok=True)
    # A file for each rank, so that several processes may measure at once.
    names = {rank: f"{options.activation}-{options.kind}-{rank}" for rank in options.ranks}
    curves = {
        "features": [
            Ledger(out / f"{name}.json", {}).get(name, features, out, *twin, rank)
            for rank, name in names.items()
        ]
    }
    if options.rivals:
        curves |= rivals(Ledger(out / "rivals.json", {}))
        draw(curves, out / "benchmark-features.png")
    print_table(
        ["method", "size", "test accuracy, %", "CPU seconds"],
        (
            [name, point["size"], f"{100 * point['accuracy']:.2f}", f"{point['seconds']:.0f}"]
            for name, points in curves.items()
            for point in points
        ),
    )


if __name__ == "__main__":
    main()
