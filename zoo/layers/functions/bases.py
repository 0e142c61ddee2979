"""Sets of functions on a box, and the maps between samples and coefficients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Literal, TypedDict

import torch
from torch import Tensor, nn

from zoo.errors import require_positive, suggest
from zoo.layers.functions.families import FAMILIES, Family, fourier
from zoo.layers.functions.quadrature import interpolant_moments, mean_terms, require_degree, weigh
from zoo.layers.functions.remembering import remembered
from zoo.layers.functions.sampling import (
    Box,
    Points,
    Sampling,
    Weights,
    batch_first,
    positions_first,
    shared_if_one,
)
from zoo.layers.gaussian import GaussianLinear, Prior
from zoo.layers.precision import full_precision, widened
from zoo.runtime.memory import reuse_freed_blocks

BasisName = Literal["cosine", "sine", "fourier", "legendre", "mlp"]
Modes = int | Sequence[int]
"""The number of basis functions along every axis, or along each."""
MAX_MODES, MAX_MODES_AN_AXIS = 2**22, 2**12
_MANY_VALUES = 2**18  # in an activation, from which its page faults are worth sparing


class BasisOptions(TypedDict):
    """The arguments by which the function layers of one model choose their bases."""

    basis: BasisName
    modes: Modes
    kernel_width: int
    prior: Prior


class Basis(nn.Module, ABC):
    """Functions phi_j on a box. Both maps follow their argument's dtype and channel count.

    Under autocast they work in float32.
    """

    size: int
    """The number of functions."""
    analysis_gain: int
    """The coefficients' sum of squares, roughly, for a function of size 1."""
    synthesis_gain: int
    """A function's mean square, roughly, for independent coefficients of size 1."""

    def __init__(self, box: Box, degree: int) -> None:
        super().__init__()
        require_degree(degree)
        self.box, self.degree = box, degree

    def analyze(
        self, values: Tensor, points: Points | None = None, weights: Weights | None = None
    ) -> Tensor:
        """The means of phi_j f over the box: [batch, channels, size]."""
        values, sampling = self.box.read(widened(values), points, weights)
        with full_precision(values):
            return self._analyze(values, sampling, weights)

    def synthesize(self, coefficients: Tensor, queries: Points) -> Tensor:
        """sum_j c_j phi_j at the queries: [batch, channels, *positions]."""
        sampling = self.box.locate(queries)
        sampling.require_batch(coefficients.shape[0])
        coefficients = widened(coefficients)
        with full_precision(coefficients):
            values = self._synthesize(coefficients, sampling)
        is_trained = not torch.compiler.is_compiling() and values.requires_grad
        if is_trained and values.is_cpu and values.numel() >= _MANY_VALUES:
            reuse_freed_blocks()
        return values

    @abstractmethod
    def _at(self, sampling: Sampling, dtype: torch.dtype) -> Tensor:
        """Every function at every point: [1 or batch, points, size]."""

    def _analyze(self, values: Tensor, sampling: Sampling, weights: Weights | None) -> Tensor:
        terms = mean_terms(values, sampling, weights, self.box, self.degree)
        return terms @ shared_if_one(self._at(sampling, values.dtype))

    def _synthesize(self, coefficients: Tensor, sampling: Sampling) -> Tensor:
        values = coefficients @ shared_if_one(self._at(sampling, coefficients.dtype)).mT
        return values.unflatten(-1, sampling.shape)


class Expansion(Basis):
    """Products of orthonormal functions, one factor an axis, with the last axis running fastest.

    Synthesis damps the factor number k = 0, 1, ... by (1 + k)^-smoothness. A Fourier cosine is
    damped as its sine is.
    """

    def __init__(self, box: Box, name: str, modes: Modes, degree: int, smoothness: float) -> None:
        super().__init__(box, degree)
        self.name, self.family = name, FAMILIES[name]
        self.modes = tuple(modes) if isinstance(modes, Sequence) else (modes,) * box.dim
        if len(self.modes) != box.dim:
            raise ValueError(
                f"modes {modes!r} must be one count, or one for each of {box.dim} axes"
            )
        for count in self.modes:
            require_positive(modes=count)
        if not 0 <= smoothness < math.inf:
            raise ValueError(f"smoothness must be finite and not negative, not {smoothness}")
        self.size, self.smoothness = math.prod(self.modes), smoothness
        if self.size > MAX_MODES or max(self.modes) > MAX_MODES_AN_AXIS:
            raise ValueError(
                f"modes {modes!r} make {self.size:,} basis functions, and the limit is "
                f"{MAX_MODES:,}, or {MAX_MODES_AN_AXIS:,} along one axis. Use fewer modes."
            )
        damping = self._damping(torch.empty(0, dtype=torch.float64))
        self.analysis_gain, self.synthesis_gain = 1, round(damping.square().sum().item())

    def is_resolved_by(self, grid: Sequence[Tensor]) -> bool:
        """Whether every combination of the functions shows at the grid's points."""
        factors = self._factors(self.box.locate(grid), torch.float64)
        # A unit combination's mean square is 1 over the box. This is its least on the points.
        least = (torch.linalg.eigvalsh(factor.T @ factor / len(factor))[0] for factor in factors)
        return all(mean_square > 1e-3 for mean_square in least)

    def extra_repr(self) -> str:
        return f"{self.name}, modes={self.modes}, domain={self.box.bounds}"

    def _damping(self, like: Tensor) -> Tensor:
        orders = [torch.arange(count, dtype=like.dtype, device=like.device) for count in self.modes]
        if self.family is fourier:
            orders = [order + order % 2 for order in orders]
        return _products([1 + order for order in orders]) ** -self.smoothness

    def _factors(self, sampling: Sampling, dtype: torch.dtype) -> list[Tensor]:
        return [
            remembered(_factor, axis, self.family, count, dtype)
            for axis, count in zip(sampling.axes, self.modes, strict=True)
        ]

    def _at(self, sampling: Sampling, dtype: torch.dtype) -> Tensor:
        return _products(self._factors(sampling, dtype)).reshape(
            sampling.samples, *sampling.shape, self.size
        )

    def _analyze(self, values: Tensor, sampling: Sampling, weights: Weights | None) -> Tensor:
        if not sampling.is_grid:
            return super()._analyze(values, sampling, weights)
        if weights is None:
            matrices = [
                interpolant_moments(axis, self.family, count, self.degree, values)
                for axis, count in zip(sampling.axes, self.modes, strict=True)
            ]
        else:
            values = weigh(values, sampling, weights, self.box)
            matrices = [factor.T for factor in self._factors(sampling, values.dtype)]
        return _transform_axes(values, matrices).flatten(2)

    def _synthesize(self, coefficients: Tensor, sampling: Sampling) -> Tensor:
        if self.smoothness:
            coefficients = coefficients * self._damping(coefficients)
        if not sampling.is_grid:
            return super()._synthesize(coefficients, sampling)
        matrices = self._factors(sampling, coefficients.dtype)
        return _transform_axes(coefficients.unflatten(2, self.modes), matrices)


class CoordinateMLP(nn.Module):
    """The hidden features of a weight function: coordinates in [-1, 1] to [..., width]."""

    SCALE = 3.0
    """Stretches the coordinates, so that the first features already bend within the domain."""

    def __init__(self, dim: int, width: int, prior: Prior) -> None:
        super().__init__()
        require_positive(kernel_width=width)
        self.hidden = nn.Sequential(
            GaussianLinear(dim + 1, width, prior=prior),
            nn.Tanh(),
            GaussianLinear(width, width, prior=prior),
            nn.Tanh(),
        )

    def inputs(self, coordinates: Tensor) -> Tensor:
        """What `hidden` is given. The constant spreads the bends, whatever the prior's biases."""
        return self.SCALE * nn.functional.pad(coordinates, (0, 1), value=0.5)

    def forward(self, coordinates: Tensor) -> Tensor:
        return self.hidden(self.inputs(coordinates).to(next(self.parameters()).dtype))


class LearnedBasis(Basis):
    """The last hidden layer of an MLP of the coordinates."""

    def __init__(self, box: Box, width: int, degree: int, prior: Prior) -> None:
        super().__init__(box, degree)
        self.features = CoordinateMLP(box.dim, width, prior)
        self.size = self.analysis_gain = self.synthesis_gain = width

    def _at(self, sampling: Sampling, dtype: torch.dtype) -> Tensor:
        return self.features(sampling.centred()).to(dtype)


def modes_held(name: str, points: int) -> int:
    """The most modes that training on so many points of an axis determines between them too.

    With 48 Legendre modes on 128 points, an antiderivative was right to 0.002 on its own grid, and
    to 0.4 at 512 points.
    """
    return max(1, min(points * 3 // 4, math.isqrt(4 * points) if name == "legendre" else points))


def make_basis(
    name: str,
    box: Box,
    modes: Modes,
    kernel_width: int,
    prior: Prior,
    degree: int = 1,
    smoothness: float = 0.0,
) -> Basis:
    if name == "mlp":
        return LearnedBasis(box, kernel_width, degree, prior)
    if name not in FAMILIES:
        raise ValueError(f"There is no basis {name!r}. {suggest(name, [*FAMILIES, 'mlp'])}")
    return Expansion(box, name, modes, degree, smoothness)


def _factor(axis: Tensor, family: Family, count: int, dtype: torch.dtype) -> Tensor:
    return family(axis.to(torch.promote_types(axis.dtype, dtype)), count).to(dtype)


def _products(factors: list[Tensor]) -> Tensor:
    """All products of one entry from each factor's last axis."""
    return reduce(lambda left, right: (left[..., None] * right[..., None, :]).flatten(-2), factors)


def _transform_axes(values: Tensor, matrices: list[Tensor]) -> Tensor:
    """Apply one matrix [new, old] along each axis of [batch, channels, *grid]."""
    values = positions_first(values)
    shape = list(values.shape)

    def rank(i: int) -> int:  # `torch.compile` can compare symbolic sizes, but not sort by them
        new, old = matrices[i].shape
        return len([m for m in matrices if m.shape[0] * old < new * m.shape[1]])

    # The axes that shrink most go first, which keeps the intermediate results small.
    axes = range(len(matrices))
    for axis in axes if torch.compiler.is_exporting() else sorted(axes, key=rank):
        slabs = values.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
        values = torch.bmm(matrices[axis].expand(slabs.shape[0], -1, -1), slabs)
        shape[axis] = matrices[axis].shape[0]
    return batch_first(values.view(shape))
