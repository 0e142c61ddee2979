"""Derivatives of sampled functions, by differences. So they hold for any model, and for inputs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from zoo.data.functions.manifolds import intrinsic_dimension
from zoo.data.functions.quadrature import TOLERANCE
from zoo.layers.functions.sampling import Points
from zoo.layers.points.search import find_neighbours

_LETTERS = "xyz"


class Mesh:
    """The points of a batch of functions: a grid, or scattered ones.

    Args:
        points: A grid's axes, or scattered points as `[points, dim]` or `[n, points, dim]`.
        weights: The quadrature weights, `[n or 1, 1, *shape]`, which are 0 at points to leave out.
    """

    def __init__(self, points: Points, weights: Tensor) -> None:
        self.points, self.weights, self.shape = points, weights, weights.shape[2:]
        self.dim = points.shape[-1] if isinstance(points, Tensor) else len(points)
        self._fits: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def positions(self) -> Tensor:
        """Every point's coordinates in float64, `[n or 1, points, dim]`."""
        points = self.points
        if not isinstance(points, Tensor):
            points = torch.stack(torch.meshgrid(*points, indexing="ij"), -1).view(-1, self.dim)
        return points.double().expand(len(self.weights), -1, -1)

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The lowest corner and the sides of the box around each sample, `[n or 1, 1, dim]`."""
        used = self.weights.flatten(1)[..., None] > 0
        low = self.positions.where(used, math.inf).amin(1, keepdim=True)
        sides = self.positions.where(used, -math.inf).amax(1, keepdim=True) - low
        return low, sides.where(sides > 0, 1)

    def first(self) -> "Mesh":
        """That of the first sample alone."""
        points = self.points
        is_own = isinstance(points, Tensor) and points.ndim == 3
        return Mesh(points[:1] if is_own else points, self.weights[:1])

    def slopes(self, values: Tensor, periods: Sequence[float] = ()) -> tuple[Tensor, Tensor]:
        """Differences d, `[n, channels, count]`, and weights w, with sum w d^2 = int |grad f|^2.

        Lengths are shares of the box around the points, so no axis's unit matters. Differences
        are taken between neighbours, since central ones would not see a checkerboard. With a
        period for each axis, the ends of a grid that stops one step short of it are neighbours.
        """
        if isinstance(self.points, Tensor):
            rows, offsets = self._neighbours(4 * self.dim + 1)
            spread = offsets.square().sum((2, 3))[:, None, :, None] / self.dim
            slopes = _differences(values, rows) * spread.rsqrt().nan_to_num(posinf=0).to(values)
            return slopes.flatten(2), self.weights.repeat_interleave(rows.shape[2], 2)
        parts, weights = [], []
        for index, axis in enumerate(self.points, 2):
            steps = _steps(axis, periods[index - 2] if len(periods) == self.dim else 0.0)
            steps = steps.to(values).view(-1, *[1] * (values.ndim - index - 1))
            before, after = self.weights, self.weights.roll(-1, index)
            are_neighbours = (before.minimum(after) > 0) & (steps > 0)
            parts.append((values.roll(-1, index) - values) / steps.where(steps > 0, math.inf))
            weights.append(before.maximum(after).where(are_neighbours, 0))
        return _joined(parts), _joined(weights)

    def derivative(
        self, values: Tensor, orders: tuple[int, ...], periods: Mapping[int, float]
    ) -> Tensor:
        """Differentiate `[n, ..., *shape]` so many times along each axis. Some have a period."""
        if values.shape[-len(self.shape) :] != self.shape:
            raise ValueError(
                f"A derivative is of values on the points {list(self.shape)}, and not of "
                f"{list(values.shape)}"
            )
        if isinstance(self.points, Tensor) or not self.is_whole_grid:
            rows, factors = self._fit(max(3, sum(orders) + 1))
            factors = factors[:, None, :, _powers(self.dim, sum(orders)).index(orders)]
            flat = values.reshape(len(values), -1, math.prod(self.shape))
            return (_differences(flat, rows) * factors.to(values)).sum(-1).view(values.shape)
        for index, (axis, order) in enumerate(zip(self.points, orders, strict=True), -self.dim):
            if order:
                rows, factors = _stencils(axis.double(), order, periods.get(index + self.dim))
                lines = values.movedim(index, -1)
                differences = lines[..., rows] - lines[..., None]
                values = (differences * factors.to(values)).sum(-1).movedim(-1, index)
        return values

    @cached_property
    def is_whole_grid(self) -> bool:
        return not isinstance(self.points, Tensor) and bool(self.weights.all())

    def _neighbours(self, count: int, sides: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each point's nearest, `[n or 1, points, count]`, and their offsets in units of `sides`.

        A point that is left out has only itself, as has one for each neighbour that it lacks.
        """
        pos = (self.positions - self.box[0]) / (self.box[1] if sides is None else sides)
        samples, own = (self.weights.flatten(1) > 0).nonzero(as_tuple=True)
        found = find_neighbours(pos[samples, own], samples, k=count)
        rows = torch.arange(pos.shape[1], device=pos.device)[:, None].repeat(len(pos), 1, count)
        rows[samples, own] = own[found].where(found >= 0, own[:, None])
        return rows, _differences(pos.mT, rows).movedim(1, -1)

    def _fit(self, degree: int) -> tuple[Tensor, Tensor]:
        """Neighbours, and their factors in each derivative of the least-squares polynomial."""
        if degree in self._fits:
            return self._fits[degree]
        sides, powers = self.box[1], _powers(self.dim, degree)
        if isinstance(self.points, Tensor):
            nodes = (self.positions / sides)[0, self.weights[0, 0] > 0]
            if intrinsic_dimension(nodes.cpu().numpy()) < self.dim:
                raise ValueError("The points lie on a curve or a surface, and have no derivatives")
        else:  # as many neighbours along each axis
            sides = sides / sides.new_tensor(self.shape)
        rows, offsets = self._neighbours(3 * len(powers), sides)
        radius = offsets.norm(dim=-1).amax(-1, keepdim=True)
        radius = radius.where(radius > 0, 1)
        offsets, exponents = offsets / radius[..., None], offsets.new_tensor(powers)
        terms = (offsets[..., None, :] ** exponents).prod(-1)
        weighted = terms.mT * (-4 * offsets.square().sum(-1)).exp()[..., None, :]
        normal = weighted @ terms
        normal.diagonal(dim1=-2, dim2=-1).add_(1e-12)
        lengths = ((radius * sides)[..., None, :] ** exponents).prod(-1)
        factorials = (exponents + 1).lgamma().sum(-1).exp()
        factors = torch.linalg.solve(normal, weighted) * (factorials / lengths)[..., None]
        return self._fits.setdefault(degree, (rows, factors))


@dataclass(frozen=True)
class SampledFunction:
    """A batch of functions with their derivatives, as a physics residual is given them.

    Values and coordinates are in the data's own units. On a whole grid, even or not, a derivative
    is that of the polynomial through five points of each axis, or seven from the third on. At
    scattered points and with a mask, it is that of a cubic that is fitted to the nearest points.
    Each differentiation magnifies float32's rounding by the number of points along the axis.
    At a grid's ends it is one-sided and less accurate, unless the function is `periodic`.

    Example:
        ```python
        def poisson(f, u):
            return -u.d("xx") - u.d("yy") - f.values, u.values * u.boundary
        ```
    """

    values: Tensor
    """`[n, channels, *points]`. A stepper's are `[n, steps, channels, *points]`."""
    mesh: Mesh
    periods: Mapping[int, float] = field(default_factory=dict)
    """By the numbers of the axes that have one."""

    def periodic(self, **periods: float) -> Self:
        """Return the function with its ends joined along some axes of a whole grid.

        Its derivatives then reach around those ends, which are no part of its `boundary`.

        Args:
            periods: The period of each such axis, by its letter, as in `u.periodic(x=2 * math.pi)`.
        """
        if not self.mesh.is_whole_grid:
            raise ValueError("Only a whole grid can be periodic, and no mesh or masked grid")
        self._require_axes("".join(periods))
        by_number = {_LETTERS.index(letter): period for letter, period in periods.items()}
        for index, period in by_number.items():
            axis = self.mesh.points[index]
            span, step = float(axis[-1] - axis[0]), float(axis.diff().max())
            if not -TOLERANCE * step <= period - span <= 1.5 * step:
                raise ValueError(
                    f"Along {_LETTERS[index]} the points span {span:g} in steps of up to {step:g}, "
                    f"which is not one period of {period:g}"
                )
        return replace(self, periods={**self.periods, **by_number})

    def d(self, axes: str, of: Tensor | None = None) -> Tensor:
        """Return a partial derivative, in the shape of what is differentiated.

        Args:
            axes: A letter for each differentiation, such as "x", "xx" or "xy". The axes are x, y
                and z, in the order of the grid's axes or of the points' coordinates.
            of: What to differentiate in place of `values`, at the same points, such as a flux.
        """
        self._require_axes(axes)
        orders = tuple(map(axes.count, _LETTERS.ljust(self.mesh.dim)[: self.mesh.dim]))
        return self.mesh.derivative(self.values if of is None else of, orders, self.periods)

    def _require_axes(self, axes: str) -> None:
        letters = _LETTERS[: self.mesh.dim]
        if not axes or set(axes) - set(letters):
            raise ValueError(f"The points lie along {', '.join(letters)}, not along {axes!r}")

    @property
    def coordinates(self) -> tuple[Tensor, ...]:
        """The points' x, y, ..., each in a shape that broadcasts against `values`."""
        return tuple(self.broadcast(axis).to(self.values) for axis in self.mesh.positions.unbind(2))

    @property
    def boundary(self) -> Tensor:
        """True on a grid's outermost points and beside its mask. It broadcasts against `values`.

        On a grid of cell centres, those lie half a cell inside the domain.
        """
        if isinstance(self.mesh.points, Tensor):
            raise ValueError("Only a grid has a known boundary. Mark a mesh's in an input channel.")
        inside = used = self.mesh.weights[:, 0] > 0
        for axis in set(range(self.mesh.dim)) - set(self.periods):
            lines = nn.functional.pad(used.movedim(axis + 1, -1), (1, 1))
            inside = inside & (lines[..., :-2] & lines[..., 2:]).movedim(-1, axis + 1)
        return self.broadcast(used & ~inside)

    def broadcast(self, by_point: Tensor) -> Tensor:
        """Give `[n or 1, points]` as many axes as `values` has."""
        ones = [1] * (self.values.ndim - len(self.mesh.shape) - 1)
        return by_point.reshape(len(by_point), *ones, *self.mesh.shape)


def _steps(axis: Tensor, period: float) -> Tensor:
    """From each point to the next, as shares of the length. The last is around the ends, or 0."""
    steps = axis.diff(append=axis[-1:])
    gap = period - (axis[-1] - axis[0])
    steps[-1] = gap.where((gap > TOLERANCE * steps.max()) & (gap <= 1.5 * steps.max()), 0)
    return steps / steps.sum()


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.flatten(2) for part in parts], 2)


def _differences(values: Tensor, rows: Tensor) -> Tensor:
    """From `[n, channels, points]` to each neighbour's value less the point's own."""
    index = rows.flatten(1)[:, None].expand(*values.shape[:2], -1)
    return values.gather(2, index).unflatten(2, rows.shape[1:]) - values[..., None]


def _powers(dim: int, degree: int) -> list[tuple[int, ...]]:
    """The exponents of the monomials without the constant, by rising degree."""
    every = itertools.product(range(degree + 1), repeat=dim)
    return sorted((powers for powers in every if 0 < sum(powers) <= degree), key=sum)


def _stencils(axis: Tensor, order: int, period: float | None) -> tuple[Tensor, Tensor]:
    """The points around each of an axis, and their factors in the interpolant's derivative."""
    count = len(axis)
    if period and period - (axis[-1] - axis[0]) <= TOLERANCE * (axis[-1] - axis[-2]):
        count -= 1  # the last point is the first again
    if (size := min(count, (order + 3) | 1)) <= order:
        raise ValueError(f"An axis of {count} points has no derivative of order {order}")
    slots, own = (torch.arange(n, device=axis.device) for n in (size, len(axis)))
    starts = own - size // 2
    reached = (starts if period else starts.clamp(0, count - size))[:, None] + slots
    rows, laps = reached % count, (reached // count).to(axis)
    offsets = axis[rows] + laps * (period or 0) - axis[:, None]
    radius = offsets.abs().amax(1, keepdim=True)
    inverse = torch.linalg.inv((offsets / radius)[..., None] ** slots)
    return rows, inverse[:, order] * math.factorial(order) / radius**order
