"""Classical operators on Gaussian processes, with exact targets at every resolution."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from datamodules.functions.process import GaussianProcess
from zoo.data.base import Splits
from zoo.data.functions.module import FunctionData
from zoo.data.functions.quadrature import even_axis
from zoo.data.functions.samples import Pairs, Sampling
from zoo.errors import DataError, require_counts

Operator = Literal["antiderivative", "derivative", "fourier", "laplace", "spectrum"]

# Each gives the target's channels, [draws, channels, queries].
TARGETS: dict[str, Callable[[GaussianProcess, Tensor], Tensor]] = {
    "antiderivative": lambda f, t: f.antiderivative(t)[:, None],
    "derivative": lambda f, t: f.derivative(t)[:, None],
    "fourier": lambda f, frequency: torch.view_as_real(f.fourier(frequency)).mT,
    "laplace": lambda f, p: f.laplace(p).real[:, None],
    "spectrum": lambda f, frequency: f.fourier(frequency).abs().square()[:, None],
}
SHORTEST_LENGTH_SCALE, LONGEST_LENGTH_SCALE = 0.001, 0.05


class GeneratedOperator(FunctionData):
    """Gaussian processes f on [0, 1], and what an operator makes of them, at cell centres.

    Each f is a finite Fourier series of period 2, so it is not periodic on the domain, and its
    transforms have closed forms. Raise the resolution in proportion when you shorten the length
    scale.

    With l the length scale, and F(v) the integral of f(s) exp(-2 pi i v s) over [0, 1]:

        antiderivative  the integral of f from 0 to t                 t in [0, 1]
        derivative      f'(t)                                         t in [0, 1]
        fourier         F(v), as its real and its imaginary part      v in [0, 1 / 2l]
        laplace         the integral of f(s) exp(-p s) over [0, 1]    p in [0, 1 / l]
        spectrum        |F(v)|^2                                      v in [0, 1 / 2l]

    Batches are those of `FunctionPairs`.

    Args:
        operator: The operator to learn.
        resolution: The number of points of each input and of each target.
        train_samples: The number of pairs for training and validation.
        test_samples: The number of pairs for testing.
        length_scale: The l of the inputs' squared-exponential covariance, at most 0.05.
        refinements: The test functions are also served at these multiples of the resolution, as
            the test sets `test_<resolution>`.
        max_points: Lower the resolution to this, if it is higher.

    Example:
        ```python
        data = GeneratedOperator("derivative", resolution=128)
        ```
    """

    def __init__(
        self,
        operator: Operator = "antiderivative",
        resolution: int = 256,
        train_samples: int = 1000,
        test_samples: int = 200,
        length_scale: float = 0.05,
        refinements: Sequence[int] = (2, 4),
        max_points: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if operator not in TARGETS:
            raise DataError(f"operator must be one of {', '.join(TARGETS)}, not {operator!r}")
        if not SHORTEST_LENGTH_SCALE <= length_scale <= LONGEST_LENGTH_SCALE:
            raise DataError(
                f"length_scale must be from {SHORTEST_LENGTH_SCALE} to {LONGEST_LENGTH_SCALE}, "
                f"not {length_scale}"
            )
        require_counts(
            resolution=resolution,
            train_samples=train_samples,
            test_samples=test_samples,
            refinements=min(refinements, default=None),
            max_points=max_points,
        )
        self.operator, self.length_scale = operator, length_scale
        self.resolution, self.refinements, self.max_points = resolution, refinements, max_points
        self.train_samples, self.test_samples = train_samples, test_samples

    @property
    def formula(self) -> str:
        return self.operator

    def load(self) -> Splits:
        # Two streams, so that the test functions do not depend on the number of training ones.
        streams = np.random.default_rng(self.seed).spawn(2)
        train = GaussianProcess(self.train_samples, self.length_scale, streams[0])
        test = GaussianProcess(self.test_samples, self.length_scale, streams[1])
        resolution = min(self.resolution, self.max_points or self.resolution)
        tests = {"test": self.sampled(test, resolution)}
        for factor in self.refinements:
            tests[f"test_{factor * resolution}"] = self.sampled(test, factor * resolution)
        return self.splits_of(self.sampled(train, resolution), tests, self.operator)

    def sampled(self, f: GaussianProcess, resolution: int) -> Pairs:
        band = 1 / self.length_scale
        end = {"fourier": band / 2, "spectrum": band / 2, "laplace": band}.get(self.operator, 1.0)
        s, t = (even_axis(resolution, (0.0, high), "centred") for high in (1.0, end))
        inputs, targets = f(s)[:, None].float(), TARGETS[self.operator](f, t).float().contiguous()
        points, queries = Sampling.grid((s,), ((0.0, 1.0),)), Sampling.grid((t,), ((0.0, end),))
        return Pairs([inputs], targets, points, queries, torch.arange(len(inputs)))
