"""Does the twin rank architectures as training does? See docs/figures-twins.md.

The data is CIFAR-10, averaged down to 8x8: 1,000 training, 667 validation and 2,000 test images,
without augmentation. Convolutions have 32 channels, and MLPs a width of 256.

Training takes 32 epochs of AdamW on the cross-entropy, in one cycle. The rate climbs from 0.005 by
factors of 3 until neither neighbour validates better. "Untuned" and "one epoch" keep 0.005. A twin
is at the model's own widths, with the ridge from leave-one-out. All ways share the test images, so
a correlation between two includes some shared noise. A second run continues the first.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from scipy import stats
from studying import Data, Ledger, Split, parse, print_table, small_cifar10, tensors_of
from torch import Tensor, nn
from torch.nn import functional as F

import zoo
from datamodules import Digits
from zoo.report.pictures.canvas import STYLE, colour_of, panels
from zoo.tasks.classification import centred_one_hot

CLASSES, CHANNELS, BATCH, FIRST_RATE = 10, 32, 64, 0.005
Build = Callable[[tuple[int, ...]], nn.Module]


@dataclass(frozen=True)
class Size:
    train: int = 1000
    test: int = 2000
    epochs: int = 32
    seeds: int = 3


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def dense(model: type[nn.Module], shape: tuple[int, ...], **options: Any) -> nn.Module:
    return nn.Sequential(nn.Flatten(), model(math.prod(shape), CLASSES, **options))


def convnet(shape: Any, **options: Any) -> nn.Module:
    return zoo.models.ConvNet(shape, CLASSES, CHANNELS, **options)


def stock(
    shape: tuple[int, ...], pooled: bool, activation: type[nn.Module], residual: bool
) -> nn.Module:
    """Three convolutions, as in `ConvNet`, with what it has no option for."""
    conv = partial(nn.Conv2d, out_channels=CHANNELS, kernel_size=3, padding=1)
    block = Residual if residual else nn.Sequential
    model = nn.Sequential(
        conv(shape[0]),
        *(block(activation(), conv(CHANNELS)) for _ in range(2)),
        activation(),
        nn.AdaptiveAvgPool2d(1) if pooled else nn.Identity(),
        nn.Flatten(),
        nn.Linear(CHANNELS * (1 if pooled else math.prod(shape[1:])), CLASSES),
    )
    model = zoo.parameterize(model, "standard", w_std=2**0.5, b_std=0.1)
    return model.to(memory_format=torch.channels_last)


ARCHITECTURES: dict[str, Build] = {
    "MLP, depth 1": partial(dense, zoo.models.MLP, depth=1),
    "MLP, depth 3": partial(dense, zoo.models.MLP, depth=3),
    "MLP, depth 3, tanh": partial(dense, zoo.models.MLP, depth=3, activation="tanh"),
    "continuous MLP, depth 1": partial(dense, zoo.models.ContinuousMLP, activation="relu"),
    "flatten, depth 1": partial(convnet, readout="flatten", depth=1),
    "flatten, depth 3": partial(convnet, readout="flatten", depth=3),
    "flatten, depth 6": partial(convnet, readout="flatten", depth=6),
    "flatten, depth 3, 1x1": partial(convnet, readout="flatten", depth=3, kernel_size=1),
    "flatten, depth 2, 5x5": partial(convnet, readout="flatten", depth=2, kernel_size=5),
    "flatten, depth 3, GELU": partial(stock, pooled=False, activation=nn.GELU, residual=False),
    "pooled, depth 1": partial(convnet, depth=1),
    "pooled, depth 3": partial(convnet, depth=3),
    "pooled, depth 2, 1x1": partial(convnet, depth=2, kernel_size=1),
    "pooled, depth 1, 5x5": partial(convnet, depth=1, kernel_size=5),
    "pooled, depth 3, residual": partial(stock, pooled=True, activation=nn.ReLU, residual=True),
    "pooled, depth 4, two stages": partial(convnet, depth=4, pool_every=2),
}
QUICK = ("MLP, depth 1", "flatten, depth 1", "pooled, depth 1", "pooled, depth 3, residual")


def accuracy(outputs: Tensor, split: Split) -> float:
    return (outputs.argmax(1) == split.y).double().mean().item()


def solve_twin(build: Build, data: Data) -> dict[str, float]:
    """One pass gives both kernels. The ridge is chosen by leave-one-out on the training images."""
    model = build(data.train.x.shape[1:])
    kernel = zoo.infinite_width(model, progress=False)
    kernel(data.train.x[:2])  # Numba's compiling is not the twin's cost
    start = time.process_time()
    gram, cross = kernel(data.train.x), kernel(data.test.x, data.train.x)
    targets, scores = centred_one_hot(data.train.y, CLASSES), {}
    for kind in ("ntk", "nngp"):
        regressor = zoo.KernelRegressor("precomputed", kind, fit_intercept=False).fit(gram, targets)
        scores[kind] = accuracy(regressor.predict(cross), data.test)
    size = sum(weight.numel() for weight in model.parameters())
    return scores | {"parameters": size, "seconds": time.process_time() - start}


def train(build: Build, data: Data, epochs: int, rate: float, seed: int) -> dict[str, float]:
    """AdamW on the cross-entropy, in one cycle. The weights kept are the best in validation."""
    torch.manual_seed(seed)
    start, (x, y) = time.process_time(), data.train
    model = build(x.shape[1:])
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.05, fused=True)
    steps = epochs * math.ceil(len(x) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)

    @torch.no_grad()
    def score(split: Split) -> float:
        return accuracy(torch.cat([model(part) for part in split.x.split(250)]), split)

    best, kept = -1.0, {}
    for epochs_left in reversed(range(epochs)):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
        if epochs_left % 2 == 0 and (val := score(data.val)) > best:
            best, kept = val, {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(kept)
    return {"val": best, "test": score(data.test), "seconds": time.process_time() - start}


def best_power(score: Callable[[int], float], limit: int = 4) -> int:
    """Climbs from 0 until both neighbours are no better, so no grid's edge holds a network back."""
    best = 0
    while abs(best) < limit and (better := max((best, best - 1, best + 1), key=score)) != best:
        best = better
    return best


def measure(name: str, data: Data, size: Size, ledger: Ledger) -> dict[str, Any]:
    build, tuning = ARCHITECTURES[name], {}

    def run(power: int, seed: int = 0, epochs: int = size.epochs) -> dict[str, float]:
        rate = FIRST_RATE * 3.0**power
        key = f"{name}: {epochs} epochs at {rate:.2g}, seed {seed}"
        return ledger.get(key, train, build, data, epochs, rate, seed)

    twin = ledger.get(f"{name}: twin", solve_twin, build, data)
    power = best_power(lambda power: tuning.setdefault(power, run(power))["val"])
    runs, brief = [run(power, seed) for seed in range(size.seeds)], run(0, epochs=1)
    return {
        "rate": FIRST_RATE * 3.0**power,
        "seeds": [one["test"] for one in runs],
        "scores": {
            "NTK": twin["ntk"],
            "NNGP": twin["nngp"],
            "one epoch": brief["test"],
            "parameter count": twin["parameters"],
            "one untuned run": tuning[0]["test"],
        },
        "seconds": {
            "NTK": twin["seconds"],
            "NNGP": twin["seconds"],
            "one epoch": brief["seconds"],
            "parameter count": 0.0,
            "one untuned run": tuning[0]["seconds"],
            "tuning": sum(one["seconds"] for one in tuning.values()),
        },
    }


def spearman(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Along the last axis. Scores that are all equal rank nothing, and get 0."""
    a, b = (stats.rankdata(v, axis=-1) - (v.shape[-1] + 1) / 2 for v in (a, b))
    return _cosine(a, b)


def kendall(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Tau-b, likewise."""
    first, second = np.triu_indices(a.shape[-1], 1)
    return _cosine(*(np.sign(v[..., first] - v[..., second]) for v in (a, b)))


def _cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1)).clip(min=1e-12)


def with_interval(correlation: Callable, pairs: list[tuple[np.ndarray, np.ndarray]]) -> str:
    """The pairs' mean correlation, and its 95% bootstrap interval over the architectures."""
    count = len(pairs[0][0])
    draws = np.random.default_rng(0).integers(count, size=(4000, count))
    value, resampled = (
        np.mean([correlation(a[rows], b[rows]) for a, b in pairs], axis=0)
        for rows in (np.arange(count), draws)
    )
    return "{:.2f} ({:.2f} to {:.2f})".format(value, *np.quantile(resampled, [0.025, 0.975]))


def print_rankings(results: list[dict[str, Any]], title: str) -> None:
    """Each way is set against single runs, so that a second seed is a like-for-like yardstick."""
    seeds = np.array([result["seeds"] for result in results]).T
    ways = {
        way: [(np.array([result["scores"][way] for result in results]), seed) for seed in seeds]
        for way in results[0]["scores"]
    }
    del ways["one untuned run"][0]  # it has seed 0, and may be that very run
    ways["another tuned run"] = list(itertools.permutations(seeds, 2))
    cost = {way: sum(r["seconds"][way] for r in results) for way in results[0]["seconds"]}
    cost["another tuned run"] = cost["tuning"]
    print_table(
        [title, "Spearman", "Kendall", "CPU seconds"],
        (
            [
                way,
                with_interval(spearman, pairs),
                with_interval(kendall, pairs),
                f"{cost[way]:.0f}",
            ]
            for way, pairs in ways.items()
        ),
    )


def print_architectures(results: dict[str, dict[str, Any]]) -> None:
    print_table(
        ["architecture", "network", "NTK", "NNGP", "one epoch", "rate", "tuning, s", "twin, s"],
        (
            [
                name,
                f"{100 * np.mean(r['seeds']):.1f} ± {100 * stats.sem(r['seeds']):.1f}",
                *(f"{100 * r['scores'][way]:.1f}" for way in ("NTK", "NNGP", "one epoch")),
                f"{r['rate']:.2g}",
                *(f"{r['seconds'][way]:.1f}" for way in ("tuning", "NTK")),
            ]
            for name, r in sorted(results.items(), key=lambda item: -np.mean(item[1]["seeds"]))
        ),
    )


@mpl.rc_context(STYLE)
def draw(results: dict[str, dict[str, Any]], file: Path) -> None:
    figure, (axes,) = panels(1, 3, 2.5, 2.7, sharey=True)
    for ax, way in zip(axes, ("NTK", "NNGP", "one epoch"), strict=True):
        colour = colour_of("network" if way == "one epoch" else way)
        for family, marker in (("MLP", "^"), ("flatten", "s"), ("pooled", "o")):
            chosen = [result for name, result in results.items() if family in name]
            trained = 100 * np.array([result["seeds"] for result in chosen])
            scores = [100 * result["scores"][way] for result in chosen]
            errors = stats.sem(trained, axis=1)
            style = {"color": colour, "mfc": "white" if family == "flatten" else colour, "ms": 4}
            ax.errorbar(scores, trained.mean(1), errors, fmt=marker, label=family, **style)
        ax.set_xlabel(f"{way}: test accuracy, %")
    axes[0].set_ylabel("tuned network: test accuracy, %")
    axes[0].legend()
    figure.savefig(file)


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, Any]]:
    out, quick = parse(__doc__, "study-ranking", argv)
    size = Size(train=128, test=64, epochs=3, seeds=2) if quick else Size()
    ledger = Ledger(out / "measurements.json", asdict(size))
    source = Digits if quick else small_cifar10
    data = tensors_of(
        source(max_train_samples=size.train, max_test_samples=size.test, val_fraction=0.4)
    )
    names = QUICK if quick else ARCHITECTURES
    results = {name: measure(name, data, size, ledger) for name in names}
    print("{:,} training, {:,} validation and {:,} test images".format(*(len(s.y) for s in data)))
    print_architectures(results)
    print_rankings(list(results.values()), f"all {len(results)}")
    convolutional = [result for name, result in results.items() if "MLP" not in name]
    print_rankings(convolutional, f"the {len(convolutional)} convolutional")
    draw(results, out / "study-ranking.png")
    return results


if __name__ == "__main__":
    main()
