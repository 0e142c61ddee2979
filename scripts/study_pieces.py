"""Train once, and take any width: `zoo.resample` against its rivals.

See docs/figures-continuous.md.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from studying import Data, Ledger, Split, mean_and_error, parse, print_table, tensors_of
from torch import Tensor, nn
from torch.nn import functional as F

import zoo
from datamodules import CIFAR10, Digits, Table
from zoo.cli import main as command
from zoo.layers.continuous_hidden import continuous_layers
from zoo.layers.perceptron import Affine
from zoo.layers.reading import read_perceptron
from zoo.models import MLP, ContinuousMLP
from zoo.report.pictures.canvas import STYLE, panels
from zoo.resampling import STEPS, resampled
from zoo.resampling.moving import BATCH
from zoo.resampling.samples import enlarged, in_chunks

OURS, FITTED, TRAINED, WIDE = "resampled", "fitted quadrature", "MLP of that width", "full width"
DISTILLED, UNIFORM, LARGEST = "distillation", "uniform quadrature", "largest units"
COLOURS = {
    OURS: "#1f5fae",
    FITTED: "#6aa5dd",
    TRAINED: "black",
    DISTILLED: "#d9641e",
    UNIFORM: "#2c8c5a",
    LARGEST: "#9467bd",
}
RATES = [1e-3 * 2.0**power for power in range(-4, 9)]
DECAYS = [0.1 * 3.0**power for power in range(-4, 4)]
Setting = dict[str, Any]
Scores = dict[str, float]


@dataclass
class Case:
    """A data set with its wide network. Errors are RMSEs, or percentages of wrong labels."""

    name: str
    width: int
    depth: int
    steps: int
    batch: int = 128
    seeds: int = 3
    moving_steps: int = STEPS
    shares: tuple[int, ...] = (16, 8, 4)

    grids = {"activation": ["relu", "gelu", "tanh"], "rate": RATES, "decay": DECAYS}  # noqa: RUF012
    start = {"activation": "gelu", "rate": RATES[8], "decay": DECAYS[4]}  # noqa: RUF012
    in_bfloat16, unit = False, 1.0
    trainings = "plain", "random", "random, slower"
    """Of the network to which uniform quadrature is applied: without or with random quadratures."""

    @cached_property
    def data(self) -> Data:
        if self.name == "digits":
            return tensors_of(Digits(view="vector"))
        data = tensors_of(Table("uci-regression/kin8nm/data/data.txt", val_fraction=0.15))
        std, mean = torch.std_mean(data.train.y)
        self.unit = float(std)
        return Data(*(Split(x, ((y - mean) / std).float()) for x, y in data))

    @property
    def sizes(self) -> tuple[int, int]:
        x, y = self.data.val
        return x.shape[1], y.shape[1] if y.is_floating_point() else 10

    @cached_property
    def unlabelled(self) -> Tensor:
        torch.manual_seed(0)
        return self.data.train.x[torch.randperm(len(self.data.train.x))]

    def batches(self) -> Iterator[Split]:
        return shuffled(self.data.train, self.batch)

    def wide(self, seed: int, **setting: Any) -> nn.Module:
        return self.trained(ContinuousMLP, seed, self.width, features=64, **setting)

    def trained(
        self, kind: Callable, seed: int, width: int, rate: float, decay: float, **options: Any
    ) -> nn.Module:
        torch.manual_seed(seed)
        model = kind(*self.sizes, width, self.depth, w_std=1.0, **options)
        is_real = self.data.val.y.is_floating_point()
        loss = F.mse_loss if is_real else partial(F.cross_entropy, label_smoothing=0.1)
        return self.descend(model, self.batches(), loss, self.steps, rate, decay)

    def descend(
        self,
        model: nn.Module,
        batches: Iterator[Split],
        loss: Callable,
        steps: int,
        rate: float,
        decay: float,
    ) -> nn.Module:
        """Train as a recipe does: AdamW, with a warm-up and then a cosine."""
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)
        for step, (x, y) in zip(range(steps), batches, strict=False):
            share = min(20 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)
            optimizer.param_groups[0]["lr"] = rate * share
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=self.in_bfloat16):
                value = loss(model(x), y)
            value.backward()
            optimizer.step()
        return model.eval()

    @torch.no_grad()
    def scores(self, model: Callable[[Tensor], Tensor]) -> Scores:
        def error(x: Tensor, y: Tensor) -> float:
            if y.is_floating_point():
                return self.unit * float(F.mse_loss(model(x), y).sqrt().nan_to_num(math.inf))
            return 100 * float((model(x).argmax(1) != y).float().mean())

        return {"val": error(*self.data.val), "test": error(*self.data.test)}


@dataclass
class Images(Case):
    """CIFAR-10, whose wide networks are runs of the shipped recipe in `runs`."""

    runs: str = ""

    grids = {"activation": ["relu", "gelu"], "rate": RATES, "decay": DECAYS}  # noqa: RUF012
    start = {"activation": "relu", "rate": RATES[5], "decay": DECAYS[5]}  # noqa: RUF012
    in_bfloat16, trainings = True, Case.trainings[:2]

    @cached_property
    def data(self) -> Data:
        """The training images are padded by reflection, as the recipe's are before their crops."""
        (x, y), *others = tensors_of(CIFAR10())
        train = Split(F.pad(x.bfloat16(), [2] * 4, "reflect"), y)
        return Data(train, *(Split(x.flatten(1), y) for x, y in others))

    @cached_property
    def unlabelled(self) -> Tensor:
        """As many augmented images as `zoo export --width` takes."""
        torch.manual_seed(0)
        x = torch.empty(2**28 // 3072 // self.batch, self.batch, 3072)
        for part, batch in zip(x, self.batches(), strict=False):
            part.copy_(batch.x)
        return x.flatten(0, 1)

    def batches(self) -> Iterator[Split]:
        x, y = self.data.train
        crops = x.unfold(2, 32, 1).unfold(3, 32, 1)
        for rows, labels in shuffled(Split(torch.arange(len(y)), y), self.batch):
            down, across = torch.randint(5, (2, self.batch))
            images, half = crops[rows, :, down, across], self.batch // 2
            images[:half] = images[:half].flip(-1)
            yield Split(images.flatten(1), labels)

    def wide(self, seed: int, **setting: Any) -> nn.Module:
        if "min_nodes" in setting:
            return self.trained(ContinuousMLP, seed, self.width, **setting)
        if not (folder := Path(self.runs, f"seed-{seed}")).joinpath("final.ckpt").exists():
            words = ["fit", "cifar10/continuous-mlp", f"--seed_everything={seed}"]
            if command([*words, "--out", str(folder)]):
                raise SystemExit(f"The run in {folder} has failed")
        return zoo.load(folder).model


def shuffled(split: Split, batch: int) -> Iterator[Split]:
    while True:
        for rows in torch.randperm(len(split.x)).split(batch):
            if len(rows) == batch:
                yield Split(split.x[rows], split.y[rows])


def search(error: Callable[[Setting], float], start: Setting, grids: dict[str, list]) -> Setting:
    """Return a setting that no single change improves: another name, or a number's neighbour."""
    best, is_moving = start, True
    while is_moving:
        is_moving = False
        for name, grid in grids.items():
            at = grid.index(best[name])
            near = grid if isinstance(grid[0], str) else grid[max(at - 1, 0) : at + 2]
            found = min((best | {name: value} for value in near), key=error)
            if error(found) < error(best):
                best, is_moving = found, True
    return best


def distilled(
    case: Case, wide: nn.Module, samples: Split, seed: int, width: int, rate: float, decay: float
) -> nn.Module:
    """Train a new MLP on the samples, steps, batches and loss with which ours moves its nodes."""
    torch.manual_seed(seed)
    activation, std = continuous_layers(wide)[0].activation, samples.y.std(0)
    model = MLP(*case.sizes, width, case.depth, activation, w_std=1.0)

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return ((outputs - targets) / std).square().mean()

    return case.descend(model, shuffled(samples, BATCH), loss, case.moving_steps, rate, decay)


@torch.no_grad()
def largest_units(wide: nn.Module, x: Tensor, width: int, size: str) -> Callable[[Tensor], Tensor]:
    """Keep the units with the largest weights or contributions, and the others' mean as a bias."""
    network = read_perceptron(wide)
    network = network.finite([layer.size for layer in network.hidden])
    affines, x = network.affines, x[:4096]
    for at, layer in enumerate(network.hidden):
        x, out = layer(x), affines[at + 1]
        own = x.std(0) if size == "contribution" else layer.affine.weight.norm(dim=1)
        order = (own * out.weight.norm(dim=0)).argsort(descending=True)
        kept, rest = order[:width], order[width:]
        affines[at] = affines[at].rows(kept)
        bias = out.bias + out.weight[:, rest] @ x[:, rest].mean(0)
        affines[at + 1] = Affine(out.weight[:, kept], bias)
    return network.with_affines(affines)


class Study:
    """One case's measurements. Each method's setting is chosen on seed 0's validation error."""

    def __init__(self, case: Case, ledger: Ledger) -> None:
        self.case, self.ledger, self.wide = case, ledger, cache(case.wide)
        self.labelled = cache(self._labelled)
        self.settings: dict[str, Setting] = {}

    def tuned(
        self, name: str, build: Callable[..., Any], start: Setting, grids: dict[str, list]
    ) -> list[Scores]:
        """Return each seed's scores of `build(seed, **setting)`, at the best setting."""

        def scores(seed: int, setting: Setting) -> Scores:
            key = (
                f"{self.case.name}, depth {self.case.depth}, {name}, {seed}, {json.dumps(setting)}"
            )
            return self.ledger.get(key, lambda: self.case.scores(build(seed, **setting)))

        best = self.settings[name] = search(lambda own: scores(0, own)["val"], start, grids)
        return [scores(seed, best) for seed in range(self.case.seeds)]

    def measure(self) -> dict[str, Any]:
        case = self.case
        fixed = isinstance(case, Images)
        wide = self.tuned(WIDE, self.wide, *(({}, {}) if fixed else (case.start, case.grids)))
        widths = [case.width // share for share in case.shares]
        return {WIDE: wide, "widths": {width: self.at(width) for width in widths}}

    def at(self, width: int) -> dict[str, list[Scores]]:
        case, setting = self.case, self.settings[WIDE]

        def wide(seed: int) -> nn.Module:
            return self.wide(seed, **setting)

        def ours(steps: int, seed: int) -> nn.Module:
            x = case.unlabelled if steps else case.unlabelled[:8192]  # the fit takes no more
            return resampled(wide(seed), width, x, case.data.val.x[:500], steps=steps)

        def distil(seed: int, **own: Any) -> nn.Module:
            return distilled(case, wide(seed), self.labelled(wide(seed)), seed, width, **own)

        def uniform(seed: int, training: str) -> nn.Module:
            if training == "plain":
                return zoo.resample(wide(seed), width)
            own = (setting or case.start) | {"min_nodes": case.width // max(case.shares)}
            own["rate"] /= 8 if training == "random, slower" else 1
            return zoo.resample(self.wide(seed, **own), width)

        def largest(seed: int, size: str) -> Callable[[Tensor], Tensor]:
            return largest_units(wide(seed), case.unlabelled, width, size)

        numbers = {name: case.grids[name] for name in ("rate", "decay")}
        rivals = {
            OURS: (partial(ours, case.moving_steps), {}, {}),
            FITTED: (partial(ours, 0), {}, {}),
            TRAINED: (partial(case.trained, MLP, width=width), case.start, case.grids),
            DISTILLED: (distil, {"rate": case.start["rate"], "decay": DECAYS[2]}, numbers),
            UNIFORM: (uniform, {"training": "plain"}, {"training": list(case.trainings)}),
            LARGEST: (largest, {"size": "weights"}, {"size": ["weights", "contribution"]}),
        }
        return {
            name: self.tuned(f"{name}, {width}", build, self.last(name, width) or start, grids)
            for name, (build, start, grids) in rivals.items()
        }

    def last(self, name: str, width: int) -> Setting | None:
        """A search starts where that at half the width has ended."""
        return self.settings.get(f"{name}, {width // 2}")

    @torch.no_grad()
    def _labelled(self, wide: nn.Module) -> Split:
        torch.manual_seed(0)
        x = enlarged(self.case.unlabelled, 8192, read_perceptron(wide))
        return Split(x, in_chunks(wide, x))


def print_results(results: dict[str, dict]) -> None:
    rows = []
    for name, result in results.items():
        scale = 1000 if name.startswith("kin8nm") else 1
        for width, cell in {"all": {OURS: result[WIDE]}, **result["widths"]}.items():
            errors = ([scale * s["test"] for s in cell.get(method, ())] for method in COLOURS)
            rows.append([name, str(width), *(mean_and_error(e) if e else "" for e in errors)])
    print_table(["1000 RMSE, or % wrong", "width", *COLOURS], rows)


@mpl.rc_context(STYLE)
def draw(results: dict[str, dict], file: Path) -> None:
    """The lower row enlarges the upper one's best methods."""
    figure, axes = panels(2, len(results), 2.9, 2.2, sharex="col")
    for column, (name, result) in zip(axes.T, results.items(), strict=True):
        widths = list(result["widths"])
        for ax, methods in zip(column, (COLOURS, (OURS, TRAINED, DISTILLED)), strict=True):
            full = np.mean([scores["test"] for scores in result[WIDE]])
            ax.axhline(full, color="grey", linewidth=0.8, linestyle=":", label=WIDE)
            for method in methods:
                errors = np.array(
                    [[s["test"] for s in result["widths"][w][method]] for w in widths]
                )
                mean, bars = errors.mean(1), errors.std(1, ddof=1) / errors.shape[1] ** 0.5
                style = {"fmt": "o-", "ms": 3, "capsize": 2, "color": COLOURS[method]}
                ax.errorbar(widths, mean, bars, label=method, **style)
            ax.set(xscale="log", ylabel="test RMSE" if "kin8nm" in name else "test error, %")
            ax.set_xticks(widths, map(str, widths))
            ax.set_xticks([], minor=True)
        column[0].set_title(name)
        column[1].set_xlabel("units in each layer")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(file)


def main(argv: Sequence[str] | None = None) -> dict[str, dict]:
    out, quick = parse(__doc__, "study-pieces", argv)
    cases = [
        Case("kin8nm", 512, 1, steps=6000),
        Case("kin8nm", 256, 2, steps=6000),
        Images(
            "CIFAR-10", 512, 2, steps=20 * 87, batch=512, shares=(8, 4), runs=str(out / "cifar10")
        ),
    ]
    if quick:
        cases = [Case("digits", 32, 1, steps=20, seeds=2, moving_steps=20, shares=(4,))]
    results = {}
    for case in cases:
        name = f"{case.name}, depth {case.depth}"
        ledger = Ledger(out / f"{case.name}-{case.depth}.json", asdict(case))
        results[name] = (study := Study(case, ledger)).measure()
        print(name, json.dumps(study.settings, indent=1))
    print_results(results)
    draw(results, out / "study-pieces.png")
    return results


if __name__ == "__main__":
    main()
