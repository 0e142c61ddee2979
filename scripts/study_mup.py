"""Do sizes and the best learning rate stay put as a network widens? See docs/mup.md."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.ticker import NullLocator
from studying import Ledger, Split, parse, print_table, small_cifar10, tensors_of
from torch import Tensor, nn
from torch.nn import functional as F

import zoo
from datamodules import Digits
from zoo.layers.gaussian import Gaussian
from zoo.report.pictures.canvas import STYLE, label_log_axis, panels

BATCH, CLASSES = 64, 10
BASES = {"MLP": 32, "ConvNet": 8, "ContinuousMLP": 64}
OPTIMIZERS = {"SGD": torch.optim.SGD, "Adam": torch.optim.Adam}
POWERS = {"SGD": range(-9, 4), "Adam": range(-12, 0)}
"""The learning rates are two to these."""
CHECK_RATES = {"SGD": 2**-5, "Adam": 2**-9}
PARAMETERIZATIONS = {"standard": "standard", "mup": "muP"}

Case = tuple[str, str, str]
"""The names of a network, an optimiser and a parameterization."""


@dataclass(frozen=True)
class Size:
    networks: tuple[str, ...] = tuple(BASES)
    multiples: tuple[int, ...] = (1, 2, 4, 8, 16)
    steps: int = 100
    seeds: int = 2

    def widths(self, network: str) -> list[int]:
        """Continuous layers go from 64 to 4,096 pieces."""
        multiples = (1, 4, 16, 64) if network == "ContinuousMLP" else self.multiples
        return [BASES[network] * multiple for multiple in multiples]


def build(case: Case, width: int, x: Tensor, seed: int) -> nn.Module:
    network, _, parameterization = case
    torch.manual_seed(seed)
    if network == "ConvNet":
        model = zoo.models.ConvNet(tuple(x.shape[1:]), CLASSES, width, depth=2, pool_every=1)
    else:
        model = getattr(zoo.models, network)(x[0].numel(), CLASSES, width)
    if parameterization == "mup":
        model = zoo.parameterize(model, "mup", base=BASES[network])
    return model if network == "ConvNet" else nn.Sequential(nn.Flatten(), model)


def train(model: nn.Module, case: Case, rate: float, data: Split, steps: int, seed: int) -> None:
    """The rate falls linearly to zero."""
    optimizer = zoo.with_mup_rates(OPTIMIZERS[case[1]](model.parameters(), rate), model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    generator = torch.Generator().manual_seed(seed)
    for rows in torch.randint(len(data.y), (steps, BATCH), generator=generator):
        optimizer.zero_grad()
        F.cross_entropy(model(data.x[rows]), data.y[rows]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def preactivations(model: nn.Module, x: Tensor) -> list[Tensor]:
    """Return the output of each layer of weights, the readout's last."""
    found: list[Tensor] = []
    layers = (layer for layer in model.modules() if isinstance(layer, Gaussian))
    hooks = [layer.register_forward_hook(lambda *call: found.append(call[2])) for layer in layers]
    model(x)
    for hook in hooks:
        hook.remove()
    return found


def coordinates(case: Case, width: int, data: Split, is_centred: bool = False) -> list[list[float]]:
    """Return each layer's root mean square at first, and that of its change in three steps.

    With `is_centred`, the loss sees the output less that at initialisation.
    """
    squares = []
    for seed in range(10):
        model = build(case, width, data.x, seed)
        before = preactivations(model, data.x[:BATCH])
        if is_centred:
            start = copy.deepcopy(model).requires_grad_(False)
            model.register_forward_hook(lambda _, x, output, start=start: output - start(*x))
        train(model, case, CHECK_RATES[case[1]], data, 3, seed)
        after = preactivations(model, data.x[:BATCH])
        changes = [new - old for new, old in zip(after, before, strict=True)]
        squares.append([[z.square().mean().item() for z in each] for each in (before, changes)])
    return np.sqrt(np.mean(squares, 0)).tolist()


def losses(case: Case, width: int, data: Split, size: Size) -> list[list[float]]:
    """Return powers of two and the training loss at each such rate, around the best one."""

    def loss(power: int, seed: int) -> float:
        model = build(case, width, data.x, seed)
        train(model, case, 2.0**power, data, size.steps, seed)
        with torch.no_grad():
            value = F.cross_entropy(model(data.x[:1000]), data.y[:1000]).item()
        return value if value < 1e3 else 1e3  # NaN too

    seeds = range(size.seeds)
    return around_the_best(lambda power: fmean(loss(power, s) for s in seeds), POWERS[case[1]])


def around_the_best(loss: Callable[[int], float], powers: range) -> list[list[float]]:
    """From the middle of the range go each way, until the loss has risen twice."""
    found, middle = dict[int, float](), len(powers) // 2
    for way in powers[middle:], powers[middle::-1]:
        for power in way:
            if power not in found:
                found[power] = loss(power)
            best = min(sorted(found), key=found.__getitem__)  # where all diverge, the lowest
            if (power - best) * way.step >= 2:
                break
    return [[power, found[power]] for power in sorted(found)]


def best_powers(result: dict) -> list[int]:
    return [min(curve, key=lambda point: point[1])[0] for curve in result["losses"]]


def spreads(result: dict, key: str = "coordinates") -> list[float]:
    """Return the largest ratio between two widths: of hidden sizes, their changes, the output's."""
    sizes, changes = np.swapaxes(result[key], 0, 1)
    measured = sizes[:, :-1], changes[:, :-1], changes[:, -1:]
    return [float((one.max(0) / one.min(0)).max()) for one in measured]


def rows(results: dict[Case, dict]) -> Iterator[list[str]]:
    for (network, optimizer, parameterization), result in results.items():
        least = (min(loss for _, loss in curve) for curve in result["losses"])
        yield [
            *(network, optimizer, PARAMETERIZATIONS[parameterization]),
            *(f"{spread:.2f}" for spread in spreads(result)),
            f"{max(spreads(result, 'centred')[1:]):.2f}",
            ", ".join(map(str, best_powers(result))),
            ", ".join(f"{loss:.2f}" for loss in least),
        ]


@mpl.rc_context(STYLE)
def draw_losses(results: dict[Case, dict], size: Size, file: Path) -> None:
    figure, axes = panels(len(size.networks), 4, 2.6, 2.3, sharey="row")
    for ax, (case, result) in zip(axes.flat, results.items(), strict=True):
        widths = size.widths(case[0])
        colours = mpl.colormaps["viridis"](np.linspace(0.85, 0, len(widths)))
        for width, curve, colour in zip(widths, result["losses"], colours, strict=True):
            ax.plot(*zip(*curve, strict=True), "-", color=colour, label=f"{width:,}")
            ax.plot(*min(curve, key=lambda point: point[1]), "o", color=colour, ms=5)
        ax.set_title(f"{case[0]}, {case[1]}, {PARAMETERIZATIONS[case[2]]}", fontsize="medium")
        ax.locator_params("x", integer=True)
    for row in axes:
        least = min(ax.dataLim.ymin for ax in row)
        row[0].set(ylabel="training loss", ylim=(least - 0.05, math.log(CLASSES)))
        row[-1].legend(title="width", loc="center left", bbox_to_anchor=(1, 0.5))
    figure.supxlabel("log₂ of the learning rate", fontsize="medium")
    figure.savefig(file)


@mpl.rc_context(STYLE)
def draw_changes(results: dict[Case, dict], size: Size, file: Path) -> None:
    figure, axes = panels(len(OPTIMIZERS), len(size.networks), 3.3, 2.3, sharex="col")
    for (network, optimizer, parameterization), result in results.items():
        ax = axes[list(OPTIMIZERS).index(optimizer), size.networks.index(network)]
        widths, changes = size.widths(network), np.array(result["coordinates"])[:, 1]
        name, colour = (
            PARAMETERIZATIONS[parameterization],
            "C0" if parameterization == "mup" else "C1",
        )
        ax.loglog(widths, changes[:, :-1], ".-", color=colour)[0].set_label(f"{name}, hidden")
        ax.loglog(widths, changes[:, -1], ".--", color=colour, label=f"{name}, output")
        ax.set_title(f"{network}, {optimizer}", fontsize="medium")
        ax.set_xticks(widths, map(str, widths))
        ax.xaxis.set_minor_locator(NullLocator())
        label_log_axis(ax.yaxis)
    figure.supxlabel("width", fontsize="medium")
    figure.supylabel("root mean square change in three steps", fontsize="medium")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(file)


def main(argv: Sequence[str] | None = None) -> dict[Case, dict]:
    out, quick = parse(__doc__, "study-mup", argv)
    size = Size(("MLP",), (1, 16), steps=8, seeds=1) if quick else Size()
    source = Digits(view="grid") if quick else small_cifar10(view="grid", max_train_samples=10_000)
    ledger, data = Ledger(out / "measurements.json", asdict(size)), tensors_of(source).train
    results = {}
    for case in itertools.product(size.networks, OPTIMIZERS, PARAMETERIZATIONS):
        names = {f"{', '.join(case)}, {width}": width for width in size.widths(case[0])}.items()
        results[case] = {
            "coordinates": [
                ledger.get(f"{n}: sizes", coordinates, case, w, data) for n, w in names
            ],
            "centred": [
                ledger.get(f"{n}: centred", coordinates, case, w, data, True) for n, w in names
            ],
            "losses": [ledger.get(f"{n}: losses", losses, case, w, data, size) for n, w in names],
        }
    header = "network", "optimiser", "parameterization", "hidden", "its change", "output's change"
    print_table(
        [*header, "any change, centred", "log₂ of the best rate, by width", "its loss"],
        rows(results),
    )
    draw_changes(results, size, out / "mup-changes.png")
    draw_losses(results, size, out / "mup-rates.png")
    return results


if __name__ == "__main__":
    main()
