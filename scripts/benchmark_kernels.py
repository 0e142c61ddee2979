"""The fused CNTK against dense PyTorch, our plain back end and neural-tangents, in one run.

Convolutions of 3x3 with ReLU on 3x32x32 images, NNGP and NTK together, float32, all cores.
Each side's best time of several rounds counts, and the peers' results are checked against ours.
On one thread (OMP_NUM_THREADS=1) the times are CPU times.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from dense_cntk import dense_cntk
from torch import nn

import zoo
from zoo.kernels import Kernel
from zoo.layers.normalised_gaussian import NormalisedGaussian

DEPTH, W_STD, B_STD, ROUNDS = 5, 2**0.5, 0.1, 5
SIDES = {"flatten": 768, "residual": 32, "Myrtle": 48}  # of the Gram matrices that are timed
# The dense baseline is up to eight times as slow when glibc returns its temporaries to the system.
ALLOCATOR = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], "2000000000")


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class ChannelNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(x.movedim(1, -1)).movedim(-1, 1)


# What follows each convolution in the networks of --steps, if it is not a ReLU.
AFTER: dict[str, Callable[[], list[nn.Module]]] = {
    "LayerNorm, ReLU": lambda: [ChannelNorm(), nn.ReLU()],
    "ReLU, LayerNorm": lambda: [nn.ReLU(), ChannelNorm()],
    "GroupNorm, ReLU": lambda: [nn.GroupNorm(1, 4), nn.ReLU()],
    "tanh": lambda: [nn.Tanh()],
    "sigmoid": lambda: [nn.Sigmoid()],
    "normalised Gaussian": lambda: [NormalisedGaussian()],
}
STEPS = "ReLU", *AFTER, "two strides", "one overlapping pooling", "uniform first 1x1 filter"


def network_with(step: str, x: torch.Tensor, pooled: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for index in range(DEPTH):
        size = 1 if step.startswith("uniform") and index == 0 else 3
        stride = 2 if step == "two strides" and index % 2 else 1
        layers.append(nn.Conv2d(4 if index else 3, 4, size, stride, size // 2))
        layers += AFTER[step]() if step in AFTER else [nn.ReLU()]
        layers += [nn.AvgPool2d(3, 1, 1)] * (step == "one overlapping pooling" and index == 1)
    body = nn.Sequential(*layers, *[nn.AdaptiveAvgPool2d(1)] * pooled, nn.Flatten())
    return nn.Sequential(body, nn.Linear(body(x[:1]).shape[1], 1))


def twin(name: str, backend: str = "fused") -> Kernel:
    def layers(count: int, inputs: int = 4) -> list[nn.Module]:
        convolutions = (nn.Conv2d(4 if i else inputs, 4, 3, padding=1) for i in range(count))
        return [part for conv in convolutions for part in (conv, nn.ReLU())]

    blocks = [Residual(nn.ReLU(), *layers(2)[:-1]) for _ in range(2)]
    hidden = {
        "flatten": layers(DEPTH, 3),
        "pooled": layers(DEPTH, 3),
        "residual": [layers(1, 3)[0], *blocks, nn.ReLU()],
        "Myrtle": [*layers(2, 3), nn.AvgPool2d(2), *layers(1), nn.AvgPool2d(2), *layers(1)],
    }[name]
    pool, features = (
        (nn.Identity(), 4 * 32**2) if name == "flatten" else (nn.AdaptiveAvgPool2d(1), 4)
    )
    model = nn.Sequential(*hidden, pool, nn.Flatten(), nn.Linear(features, 1))
    return zoo.infinite_width(model, "ntk", W_STD, B_STD, backend=backend, progress=False)


def seconds(work: Callable[[], object]) -> float:
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    work()
    return clock() - start


def report(name: str, ours: float, theirs: float, result: torch.Tensor, peer: torch.Tensor) -> None:
    difference = ((result - peer).abs().max() / peer.abs().max()).item()
    print(
        f"{name}: {theirs * 1e6:,.2f} us an entry against our {ours * 1e6:,.2f}: "
        f"{theirs / ours:.1f} times as fast. The results differ by {difference:.0e}."
    )


def against_dense(x1: torch.Tensor, x2: torch.Tensor) -> None:
    kernel, ours, theirs = twin("pooled"), [], []
    result = torch.stack(kernel(x1[:4], x2[:4]))
    peer = dense_cntk(x1[:4], x2[:4], DEPTH, W_STD, B_STD)
    for _ in range(ROUNDS):
        ours.append(seconds(lambda: kernel(x1[:32], x2[:32])) / 32**2)
        theirs.append(seconds(lambda: dense_cntk(x1[:5], x2[:5], DEPTH, W_STD, B_STD)) / 5**2)
    report("pooled, dense PyTorch", min(ours), min(theirs), result, peer)


def neural_tangents(x1: torch.Tensor, x2: torch.Tensor, python: str) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(inputs, x1=x1[:64], x2=x2[:64], networks=list(SIDES), w_std=W_STD, b_std=B_STD)
        script = Path(__file__).with_name("neural_tangents_peer.py")
        subprocess.run([python, script, inputs, outputs], check=True, stderr=subprocess.DEVNULL)
        return dict(np.load(outputs))


def against_others(
    name: str, x1: torch.Tensor, x2: torch.Tensor, peer: dict[str, np.ndarray]
) -> None:
    def best(kernel: Kernel, side: int) -> float:
        return min(seconds(lambda: kernel(x1[:side], x2[:side])) for _ in range(3)) / side**2

    def result(kernel: Kernel, side: int) -> torch.Tensor:
        return torch.stack(kernel(x1[:side], x2[:side]))

    fused, plain = twin(name), twin(name, "plain")
    ours, theirs = best(fused, SIDES[name]), best(plain, SIDES[name] // 16)
    report(f"{name}, our plain back end", ours, theirs, result(fused, 2), result(plain, 2))
    if peer:
        kernels, theirs = torch.from_numpy(peer[name]), float(peer[f"{name} seconds"])
        report(f"{name}, neural-tangents", ours, theirs, result(fused, len(kernels[0])), kernels)


def against_plain(step: str, x1: torch.Tensor, x2: torch.Tensor, pooled: bool) -> None:
    model = network_with(step, x1, pooled)
    priors = () if step.startswith("uniform") else ("ntk", W_STD, B_STD)
    kernels = [
        zoo.infinite_width(model, *priors, backend=backend, progress=False)
        for backend in ("fused", "plain")
    ]

    def time_of(kernel: Kernel) -> float:
        """Of an entry, on a matrix so large that tracing and probing hardly count."""
        for side in (2, 4, 8, 16, 32, 64, 128, 256, 512):
            taken = seconds(partial(kernel, x1[:side], x2[:side], dtype=torch.float64))
            if taken > (0.3 if step in STEPS[:-2] else 1.5):
                break
        return taken / side**2

    ours, truth = (torch.stack(kernel(x1[:2], x2[:1], dtype=torch.float64)) for kernel in kernels)
    report(
        f"{step}, {'pooled' if pooled else 'flatten'}",
        time_of(kernels[0]),
        time_of(kernels[1]),
        ours,
        truth,
    )


def memory(name: str, kernel: Kernel, count: int) -> None:
    x, process, done = torch.randn(count, 3, 32, 32), psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    result = sum(k.nbytes for k in kernel(x))
    done.set()
    extra = (max(sizes) - sizes[0] - result) / 1e6
    print(f"{name}, {count:,} images: {extra:,.0f} MB above the inputs and the result")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a Python with neural-tangents: see neural_tangents_peer.py")
    parser.add_argument("--memory", action="store_true", help="measure memory instead of speed")
    parser.add_argument("--steps", nargs="*", choices=STEPS, help="time other layers than ReLU")
    options = parser.parse_args()
    if options.memory:
        for count in (1_000, 4_000):
            memory("fused, flatten", twin("flatten"), count)
        memory("fused, pooled", twin("pooled"), 64)
        mlp = nn.Sequential(nn.Flatten(), zoo.models.MLP(3072, 1))
        memory("plain, MLP", zoo.infinite_width(mlp, progress=False), 10_000)
        return
    x1, x2 = torch.randn(2, 768, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    if options.steps is not None:
        for step in options.steps or STEPS:
            against_plain(step, x1, x2, pooled=False)
            against_plain(step, x1[..., :16, :16], x2[..., :16, :16], pooled=True)
        return
    if not ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ALLOCATOR)
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    against_dense(x1, x2)
    peer = neural_tangents(x1, x2, options.peer) if options.peer else {}
    for name in SIDES:
        against_others(name, x1, x2, peer)


if __name__ == "__main__":
    main()
