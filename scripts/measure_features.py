"""The error of features against exact entries on CIFAR-10, by rank, and their time by samples.

The networks have ReLU, no biases and the NTK parameterization. Times are this process's CPU time.
"""

import argparse
import time

import torch
from torch import Tensor, nn

import zoo
from datamodules import CIFAR10
from zoo.kernels.feature_error import centred_error

KINDS = "nngp", "ntk"
NETWORKS = {"two convolutions": "CPC", "Myrtle-5": "CCPCPC"}  # C convolves and P pools
HELD_OUT = 32


def twin(layout: str) -> zoo.kernels.Kernel:
    layers: list[nn.Module] = []
    for letter in layout:
        convolution = nn.Conv2d(64 if layers else 3, 64, 3, padding=1)
        layers += [convolution, nn.ReLU()] if letter == "C" else [nn.AvgPool2d(2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return zoo.infinite_width(model, "ntk", w_std=2**0.5, b_std=0.0, progress=False)


def images(zca: float | None, count: int) -> Tensor:
    data = CIFAR10(zca=zca, uncapped_statistics=True, max_train_samples=count)
    return torch.cat([x for x, _ in data.loader(data.splits.train)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--samples", type=int, default=3000, help="of the longer timing")
    args = parser.parse_args()
    print("| images | network |", " | ".join(f"rank {rank:,}" for rank in args.ranks), "|")
    for name, zca in ("standardised", None), ("whitened", 1e-5):
        x = images(zca, args.samples + HELD_OUT)
        train, new = x[:-HELD_OUT], x[-HELD_OUT:]
        for network, layout in NETWORKS.items():
            kernel, cells = twin(layout), []
            exact = kernel(new, dtype=torch.float64)
            for rank in args.ranks:
                found = kernel.features(KINDS, rank).fit(train).gram(new)
                errors = (centred_error(found[kind], getattr(exact, kind)) for kind in KINDS)
                cells.append(", ".join(f"{error:.1%}" for error in errors))
            print(f"| {name} | {network} |", " | ".join(cells), "|", flush=True)

    features = zoo.KernelFeatures(twin(NETWORKS["two convolutions"]), "ntk", 2048).fit(train)
    seconds = []
    for count in len(train) // 10, len(train):
        start = time.process_time()
        features.transform(train[:count])
        seconds.append(time.process_time() - start)
    ratio, each = seconds[1] / seconds[0], 1000 * seconds[1] / len(train)
    print(f"Ten times the images take {ratio:.1f} times as long, at {each:.1f} ms each.")


if __name__ == "__main__":
    main()
