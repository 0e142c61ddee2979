"""The time of `zoo.resample` and of `from_finite`, for a plain MLP of 4,096 units."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import zoo


def timed(function: Callable[[], Any]) -> tuple[Any, str]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    return result, f"{time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU"


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads, 10,000 Gaussian samples, 4,096 units to 256")
    mlp, x = zoo.models.MLP(784, 10, 4096, depth=1).requires_grad_(False), torch.randn(10_000, 784)
    print("resample:", timed(partial(zoo.resample, mlp, 256, x))[1], flush=True)
    x = x[:500]
    continuous, seconds = timed(partial(zoo.models.ContinuousMLP.from_finite, mlp))
    change = max(
        (own(x) - mlp(x)).abs().max() for own in (continuous, zoo.resample(continuous, 4096))
    )
    print(
        f"from_finite: {seconds}; outputs within {change / mlp(x).abs().max():.0e} of the largest"
    )


if __name__ == "__main__":
    main()
