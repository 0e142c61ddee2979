"""Peak memory of each large call, against the estimate that it checks before it starts.

It needs Linux, and exits with 1 if a peak is not between 0.5 and 1.5 times its estimate.

    python scripts/measure_memory.py
    python scripts/measure_memory.py --only covariance dynamics
"""

import argparse
import ctypes
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

import zoo
from datamodules import Table
from zoo.inference import KernelRegressor, TrainingDynamics, log_marginal_likelihood
from zoo.runtime import memory

Call = Callable[[], Any]
"""What is measured. A case prepares one, at a share of its full number of samples."""

CASES: dict[str, Callable[[float], Call]] = {}
WARM_UP = 0.02  # loads the libraries' code, and their buffers


def case(prepare: Callable[[float], Call]) -> Callable[[float], Call]:
    CASES[prepare.__name__] = prepare
    return prepare


def mlp(width: int = 64, outputs: int = 1) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, outputs),
    )


def convnet(*norm: nn.Module) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 3), *norm, nn.ReLU(), nn.Conv2d(64, 128, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 1)),
    )


def twin() -> Any:
    return zoo.infinite_width(mlp(), progress=False)


def sampled(build: Callable[[], nn.Module]) -> Any:
    return zoo.infinite_width(build, method="monte_carlo", samples=3, progress=False)


def samples(count: float, *shape: int) -> torch.Tensor:
    return torch.randn(round(count), *shape or [8])


def fitted(count: float, *outputs: int) -> KernelRegressor:
    x = samples(count)
    return KernelRegressor(twin(), ridge=1e-3).fit(x, torch.randn(len(x), *outputs))


@case
def covariance(share: float) -> Call:
    """`KernelRegressor.predict(return_cov=True)`, 6,000 samples after a fit on 500"""
    gp, x = fitted(500 * share), samples(6000 * share)
    return lambda: gp.predict(x, return_cov=True)


@case
def covariances(share: float) -> Call:
    """the same, 3,000 samples after a fit on 3,000, 4 outputs"""
    gp, x = fitted(3000 * share, 4), samples(3000 * share)
    return lambda: gp.predict(x, return_cov=True)


@case
def std(share: float) -> Call:
    """`predict(return_std=True)`, 12,000 samples after a fit on 2,000"""
    gp, x = fitted(2000 * share), samples(12_000 * share)
    return lambda: gp.predict(x, return_std=True)


@case
def calibration(share: float) -> Call:
    """`calibration()` after a fit on 4,000"""
    return fitted(4000 * share).calibration


@case
def fit(share: float) -> Call:
    """`KernelRegressor.fit` with a ridge, 4,000 samples"""
    return lambda: fitted(4000 * share)


@case
def leave_one_out(share: float) -> Call:
    """the same by leave-one-out, 2,500 samples"""
    x = samples(2500 * share)
    return lambda: KernelRegressor(twin()).fit(x, x[:, 0])


@case
def precomputed(share: float) -> Call:
    """the same with a ridge and a precomputed kernel, 4,000 samples"""
    gram = twin()(x := samples(4000 * share)).ntk
    return lambda: KernelRegressor("precomputed", ridge=1e-3).fit(gram, x[:, 0])


@case
def nystrom(share: float) -> Call:
    """the same on 1,000 landmarks, 20,000 samples"""
    x = samples(20_000 * share)
    gp = KernelRegressor(twin(), solver="nystrom", landmarks=round(1000 * share))
    return lambda: gp.fit(x, x[:, 0])


@case
def cg(share: float) -> Call:
    """the same by conjugate gradients, 4,000 samples"""
    x = samples(4000 * share)
    return lambda: KernelRegressor(twin(), ridge=1e-2, solver="cg").fit(x, x[:, 0])


@case
def features(share: float) -> Call:
    """the same on features of rank 2,048, 20,000 samples"""
    x = samples(20_000 * share)
    gp = KernelRegressor(twin(), "nngp", solver="features", n_components=round(2048 * share))
    return lambda: gp.fit(x, x[:, 0])


@case
def dynamics_fit(share: float) -> Call:
    """`TrainingDynamics.fit`, 2,500 samples"""
    x = samples(2500 * share)
    return lambda: TrainingDynamics(twin()).fit(x, x[:, 0])


@case
def dynamics(share: float) -> Call:
    """`TrainingDynamics.predict(return_cov=True)`, 3,000 samples and 10 steps after a fit on 500"""
    x, new = samples(500 * share), samples(3000 * share)
    found = TrainingDynamics(twin()).fit(x, x[:, 0])
    return lambda: found.predict(new, range(10), found.max_learning_rate / 2, return_cov=True)


@case
def likelihood(share: float) -> Call:
    """`log_marginal_likelihood`, 4,000 samples"""
    gram = twin()(x := samples(4000 * share)).nngp
    return lambda: log_marginal_likelihood(gram, x[:, 0], 0.1)


@case
def likelihood_gradient(share: float) -> Call:
    """the same with its gradient in the matrix, 2,500 samples"""
    gram = twin()(x := samples(2500 * share)).nngp.clone().requires_grad_()
    return lambda: log_marginal_likelihood(gram, x[:, 0], 0.1).backward()


@case
def monte_carlo(share: float) -> Call:
    """Monte Carlo, an MLP, 3,000 samples"""
    kernel, x = sampled(mlp), samples(3000 * share)
    return lambda: kernel(x)


@case
def monte_carlo_convnet(share: float) -> Call:
    """the same, a ConvNet, 400 samples"""
    kernel, x = sampled(convnet), samples(400 * share, 3, 8, 8)
    return lambda: kernel(x)


@case
def empirical(share: float) -> Call:
    """`empirical_ntk`, an MLP, 8,000 samples"""
    x = samples(8000 * share)
    return lambda: zoo.empirical_ntk(mlp(), x)


@case
def empirical_block(share: float) -> Call:
    """the same with `block=True`, 800 samples and 10 outputs"""
    x = samples(800 * share)
    return lambda: zoo.empirical_ntk(mlp(outputs=10), x, block=True)


@case
def empirical_convnet(share: float) -> Call:
    """the same, a ConvNet, 1,200 samples"""
    x = samples(1200 * share, 3, 12, 12)
    return lambda: zoo.empirical_ntk(convnet(), x)


@case
def table(share: float) -> Call:
    """a CSV of 4 MB with 20 text columns of 100 labels"""
    folder = tempfile.TemporaryDirectory()
    codes = torch.randint(100, (round(25_000 * max(share, 0.1)), 20))
    frame = "label" + pd.DataFrame(codes.numpy()).add_prefix("column_").astype(str)
    frame["target"] = torch.randn(len(frame)).double().numpy().round(4)
    frame.to_csv(Path(folder.name, "table.csv"), index=False)
    return lambda: Table(Path(folder.name, "table.csv")).splits


def status(name: str) -> int:
    """Return a size of this process, in bytes."""
    (kilobytes,) = re.findall(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def measured(name: str) -> tuple[float, int]:
    """Return the largest size that the call checks, and its peak above what was held before."""
    torch.manual_seed(0)
    CASES[name](WARM_UP)()
    call, sizes = CASES[name](1), [0.0]

    class Unlimited:
        """Notes each size that `require_memory` compares with it."""

        def __lt__(self, size: Any) -> bool:
            if sys._getframe(1).f_code is memory.require_memory.__code__:
                sizes.append(size)
            return False

    memory.free_bytes = lambda device: Unlimited()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would hide in what was freed before it
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    call()
    return max(sizes), status("VmHWM") - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options, failed = parser.parse_args(), False
    torch.set_num_threads(1)
    print("| call | estimate, MB | peak, MB | ratio |\n|---|---|---|---|")
    for name in options.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            estimate, peak = pool.submit(measured, name).result()
        ratio = peak / max(estimate, 1)
        failed |= not 0.5 <= ratio <= 1.5
        cells = CASES[name].__doc__, f"{estimate / 1e6:,.0f}", f"{peak / 1e6:,.0f}", f"{ratio:.2f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
